"""`--prompt-cache-dir`, across processes."""

import shutil

from served import DENSE_TOY, Server, cached, command, run, wait_until

PROMPT = [10 + 7 * position % 200 for position in range(1500)]


def answer(server, **fields):
    reply = server.complete(PROMPT, logprobs=1, **fields)
    return reply["choices"], cached(reply)


def test_a_killed_server_leaves_its_prompts_to_the_next(tmp_path):
    with Server("--prompt-cache-dir", tmp_path / "kept") as first:
        fresh, _ = answer(first)
        wait_until(lambda: any((tmp_path / "kept").glob(f"*-{(len(PROMPT) - 1) % 64}-*.prefix")))
        first.expected_status = -9
        first.process.kill()
    with Server("--prompt-cache-dir", tmp_path / "kept") as second:
        assert answer(second) == (fresh, len(PROMPT) - 1)
        assert second.metric("lockstep_restored_tokens_total") == len(PROMPT) - 1


def test_two_servers_share_a_folder_and_other_weights_do_not(tmp_path):
    flags = ("--prompt-cache-dir", tmp_path / "kept")
    retrained = shutil.copytree(DENSE_TOY, tmp_path / "retrained")
    weights = bytearray((retrained / "model.safetensors").read_bytes())
    weights[-2] ^= 1
    (retrained / "model.safetensors").write_bytes(weights)
    with Server(*flags, model=DENSE_TOY) as reader:
        with Server(*flags, model=DENSE_TOY) as writer:
            fresh, _ = answer(writer)
        written = sum(file.stat().st_size for file in (tmp_path / "kept").iterdir())
        wait_until(lambda: reader.metric("lockstep_prompt_cache_disk_bytes") == written)
        assert answer(reader) == (fresh, len(PROMPT) - 1)
    with Server(*flags, model=retrained) as other:
        assert answer(other)[1] == 0


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    result = run(command("serve", DENSE_TOY, "--prompt-cache-dir", tmp_path / "file/kept"))
    assert result.returncode == 1
    assert f"--prompt-cache-dir {tmp_path}/file/kept: Not a directory" in result.stderr
