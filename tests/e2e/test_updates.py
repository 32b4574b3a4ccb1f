"""New weights without a restart, pausing and sleeping."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from pictures import SEEING_TOY, image_part, noise, scores
from served import BINARY, TOY, Server, cached, ids, run, wait_until
from training import PROMPT, SAMPLED, essence, rollout, trained

LONG = {"max_tokens": 1500}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("updates")
    trained(root / "one", 1)
    trained(root / "two", 2)
    return root


@pytest.fixture(scope="module")
def restarted(root):
    with Server(model=trained(root / "two whole", 2, settings=True)) as server:
        yield server


@pytest.fixture(scope="module")
def running(root):
    with Server("--allow-updates", root, "--context", 2048, "--parallel", 2, "--drafts", 3) as server:
        yield server


@pytest.fixture
def live(running):
    update(running, "one", weight_version="one")
    with ThreadPoolExecutor(4) as running.pool:
        yield running
        running.json("/abort_request", {"abort_all": True})
        running.json("/wake_up", b"")
        running.json("/resume", b"")


def update(server, folder, status=200, **fields):
    return server.json("/update_weights", {"weight_dir": str(folder), **fields}, status=status)


def begin(server, **fields):
    """A long reply, of which some tokens have been drawn."""
    before = server.metric("lockstep_generated_tokens_total")
    reply = server.pool.submit(rollout, server, **LONG, **fields)
    wait_until(lambda: server.metric("lockstep_generated_tokens_total") > before)
    return reply


def versions(reply):
    return [(span["version"], span["first_token"]) for span in reply["tensorfold"]["weight_versions"]]


@pytest.mark.parametrize("folder", ["two", "two whole"])
def test_updated_equals_restarted(live, restarted, folder):
    before = rollout(live)
    assert cached(rollout(live)) > 0
    assert update(live, folder, weight_version=7)["weight_version"] == "7"
    after = rollout(live)
    assert essence(after) == essence(rollout(restarted))
    assert all(one != other for one, other in zip(essence(after), essence(before), strict=True))
    assert (cached(after), versions(after), after["tensorfold"]["weight_version"]) == (0, [("7", 0)], "7")
    assert live.json("/v1/models")["data"][0]["system_fingerprint"] == after["system_fingerprint"]
    # The folder has no MTP layer, and the loaded one still drafts.
    assert live.chat("Tell me a story about Ada.")["speculative"]["tokens_per_round"] > 1.5


def test_a_bad_folder_changes_nothing(live, root):
    name = "model.language_model.layers.2.self_attn.o_proj.weight"

    def with_file(folder, file, text):
        (trained(root / folder, 2, settings=True) / file).write_text(text)

    trained(root / "missing", 2, change=lambda tensors: tensors.pop(name))
    trained(root / "narrow", 2, change=lambda tensors: tensors.update({name: np.zeros((128, 64), np.float32)}))
    file = trained(root / "cut", 2) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1000])
    assert run([BINARY, "quantize", TOY, root / "quantized", "--format", "mxfp8", "--no-loss"]).returncode == 0
    with_file("template", "chat_template.jinja", "{{ messages }}")
    with_file("sampling", "generation_config.json", '{"temperature": 0.1}')
    with_file("tokens", "tokenizer.json", (TOY / "tokenizer.json").read_text().replace("<think>", "<ponder>"))
    before = rollout(live)
    for folder, reason in (
        ("missing", name),
        ("narrow", name),
        ("cut", "cut/model.safetensors"),
        ("quantized", "found MXFP8"),
        ("template", "the chat template differs"),
        ("sampling", "generation_config.json differs"),
        ("tokens", "tokenizer.json differs"),
        ("absent", "is no folder"),
    ):
        assert reason in update(live, folder, 400)["error"]["message"]
    answer = live.json("/update_weights_from_disk", {"model_path": "cut"}, status=400)
    assert (answer["success"], "cut/model.safetensors" in answer["message"]) == (False, True)
    after = rollout(live)
    assert (essence(after), cached(after) > 0) == (essence(before), True)


def test_a_file_that_changes_halfway_leaves_the_old_weights(live, root):
    before = essence(rollout(live))
    file = trained(root / "changing", 2) / "model.safetensors"
    reply = begin(live)
    waiting = live.pool.submit(update, live, "changing", 400)
    wait_until(lambda: str(file) in open(f"/proc/{live.process.pid}/maps").read())  # noqa: SIM115
    with file.open("r+b") as written:
        written.seek(-4, 2)
        written.write(b"\0\0\0\0")
    assert "changing/model.safetensors" in waiting.result()["error"]["message"]
    assert (versions(reply.result()), essence(rollout(live))) == ([("one", 0)], before)


def test_only_the_allowed_folder_is_read(live, root, server, tmp_path):
    trained(tmp_path / "outside", 2)
    (root / "link").symlink_to(tmp_path / "outside")
    (root / "inner").mkdir()
    (root / "inner/model.safetensors").symlink_to(tmp_path / "outside/model.safetensors")
    for path in (tmp_path / "outside", f"../{tmp_path.name}/outside", "link", "inner", tmp_path / "absent"):
        assert "--allow-updates" in update(live, path, 403)["error"]["message"]
        live.json("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": str(path)}, status=403)
    for route in ("update_weights", "update_weights_from_disk", "pause", "resume", "sleep", "wake_up", "flush_cache",
                  "reset_prefix_cache", "v1/load_lora_adapter", "pause_generation", "abort_request"):  # fmt: skip
        assert "--allow-updates" in server.json(f"/{route}", {}, status=403)["error"]["message"]
    with Server("--allow-updates", root, "--api-key", "sesame") as keyed:
        keyed.json("/pause", b"", status=401)
        keyed.json("/pause", b"", headers={"Authorization": "Bearer sesame"})
    for route, body in (("/init_weight_transfer_engine", {}), ("/update_weights", {"update_info": {"names": []}})):
        assert "NCCL" in live.json(route, body, status=400)["error"]["message"]


def test_by_default_it_waits_for_open_requests(live):
    # Its later choices have no lane yet, and must get the old weights too.
    reply = begin(live, n=5, max_completion_tokens=300)
    update(live, "two", weight_version="two")
    assert [versions(choice) for choice in reply.result()["choices"]] == [[("one", 0)]] * 5
    assert versions(rollout(live)) == [("two", 0)]


def test_an_aborted_reply_keeps_its_tokens(live):
    whole = ids(rollout(live, **LONG))
    reply = begin(live, n=6)
    update(live, "two", mode="abort")
    choices = reply.result()["choices"]
    assert {choice["finish_reason"] for choice in choices} == {"abort"}
    assert 0 < len(choices[0]["token_ids"]) < len(whole)
    assert choices[0]["token_ids"] == whole[: len(choices[0]["token_ids"])]


def test_a_kept_reply_goes_on_as_if_it_had_been_sent_again(live, restarted):
    old = ids(rollout(live, **LONG))
    reply = begin(live)
    assert live.json("/pause?mode=keep&clear_cache=false", b"") == {"status": "paused"}
    held = live.pool.submit(rollout, live)
    update(live, "two", weight_version="two")
    assert (live.json("/is_paused")["is_paused"], reply.done(), held.done()) == (True, False, False)
    live.json("/resume", b"")
    (first, _), (second, change) = versions(reply.result())
    tokens = ids(reply.result())
    again = rollout(restarted, PROMPT + tokens[:change], max_tokens=len(tokens) - change)
    assert (first, second, tokens) == ("one", "two", old[:change] + ids(again))
    assert reply.result()["system_fingerprint"] == again["system_fingerprint"]
    assert versions(held.result()) == [("two", 0)]


def test_sleep_changes_no_reply(live):
    expected = rollout(live, **LONG)
    reply = begin(live)
    assert live.json("/sleep?level=1&mode=keep", b"") == {"status": "sleeping", "level": 1}
    assert live.json("/wake_up?tags=weights", b"")["status"] == "sleeping"
    assert (live.json("/is_sleeping")["is_sleeping"], live.health()["pages_used"]) == (True, 0)
    assert live.json("/wake_up?tags=kv_cache", b"") == {"status": "awake", "tags": ["kv_cache"]}
    assert (essence(reply.result()), versions(reply.result())) == (essence(expected), [("one", 0)])


def test_weights_that_were_overwritten_in_sleep_are_not_served(live, root, restarted):
    update(live, trained(root / "same", 1))
    live.json("/sleep", b"")
    shutil.copyfile(root / "two/model.safetensors", root / "same/model.safetensors")
    assert "same/model.safetensors" in live.json("/wake_up", b"", status=409)["error"]["message"]
    live.json("/v1/completions", {"prompt": PROMPT}, status=500)
    live.json("/health", status=503)
    update(live, "same")
    assert essence(rollout(live)) == essence(rollout(restarted))


def test_no_tier_of_the_cache_outlives_a_reset_or_an_update(root, tmp_path):
    prompt = PROMPT * 20
    with Server("--allow-updates", root, "--prompt-cache-dir", tmp_path / "cache") as server:
        for clear in (lambda: server.json("/reset_prefix_cache", b""), lambda: update(server, "one")):
            rollout(server, prompt)
            assert cached(rollout(server, prompt)) > 0
            wait_until(lambda: server.metric("lockstep_prompt_cache_disk_bytes") > 0)
            clear()
            assert cached(rollout(server, prompt)) == 0


def test_a_text_models_folder_keeps_the_tower(root):
    folder = trained(root / "text", 0)
    (folder / "config.json").write_text(json.dumps(json.loads((TOY / "config.json").read_text())["text_config"]))
    with Server("--allow-updates", root, model=SEEING_TOY) as server:
        before = scores(server, image_part(noise(64, 64)))
        for _ in range(2):
            update(server, folder)
            assert scores(server, image_part(noise(64, 64))) == before


def test_memory_stays_level(root):
    def resident_kib():
        return int(open(f"/proc/{server.process.pid}/status").read().split("VmRSS:")[1].split()[0])

    with Server("--allow-updates", root, "--context", 512, "--drafts", 3) as server:
        sizes = []
        for count in range(30):
            update(server, ("one", "two")[count % 2])
            server.complete(PROMPT, max_tokens=2, **SAMPLED)
            sizes.append(resident_kib())
    assert sizes[-1] < 1.1 * sizes[1]
