"""Several ranks give the bits of one, and fail together."""

import ctypes
import json
import os
import re
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from exl3_files import make_pack
from gguf_files import converted, quantized
from pictures import SEEING_TOY, image_part, noise, scores
from served import BINARY, DENSE_TOY, ROOT, SUM, TOY, Server, cached, command, environment, ids, run, wait_until
from training import PROMPT, adapter, essence, prompt_scores, rollout, trained

TOYS = ROOT / "tests/models"
SMALL = ("--context", 256, "--parallel", 2, "--drafts", 3)
NAMED = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"properties": {"name": {"type": "string"}}}}}


def sample_of(server):
    return prompt_scores(server).tolist(), essence(rollout(server)), essence(rollout(server, temperature=0))


def expect_as_one(model, sample=sample_of, flags=SMALL, counts=(2, 4)):
    samples = []
    for count in (1, *counts):
        with Server(*flags, "--tp", count, model=model) as server:
            assert (f"on {count} ranks of" in server.welcome) == (count > 1)
            samples.append(sample(server))
    assert samples[1:] == samples[:1] * len(counts)


@pytest.mark.parametrize("name", ["flash-next", "qwen3.5", "tiny-qwen3.5-moe", "tiny-qwen3", "tiny-llama"])
def test_every_architecture(name):
    expect_as_one(TOYS / name)


def test_a_tiny_model_in_few_rows():
    """Small enough for the emulator."""
    flags = ("--context", 32, "--parallel", 1, "--drafts", 1, "--prompt-chunk", 16)
    expect_as_one(
        TOYS / "tiny-flash-next", lambda server: essence(rollout(server, PROMPT[:11], max_tokens=3)), flags, counts=(2,)
    )


def test_a_long_prompt_whose_rows_the_ranks_divide(tmp_path):
    prompt = (PROMPT * 601)[:601]

    def sample(server):
        return [essence(rollout(server, prompt, model=name)) for name in ("a", TOY.name)]

    adapter(tmp_path / "a", 1, ("o_proj", "out_proj"))
    expect_as_one(TOY, sample, ("--context", 1024, "--prompt-chunk", 1024, "--drafts", 3, "--lora", tmp_path / "a"))
    alone = ("--tp", 2, "--rank", 1, "--rows", 1, "--context", 8, "--repeats", 1, "--prompt-chunk", 1024)
    result = run(command("bench", TOY, *alone, "--prompt-rows", "511,512"))
    short, long = map(int, re.findall(r"\n(\d+) exchanges, left out", result.stdout)[-2:])
    assert long > short


@pytest.mark.parametrize("kind", ["nvfp4", "mxfp8", "affine4"])
def test_quantized_weights(tmp_path, kind):
    assert run(command("quantize", TOY, tmp_path / kind, "--format", kind, "--no-loss")).returncode == 0
    expect_as_one(tmp_path / kind)


@pytest.mark.parametrize("name", ["flash-next", "tiny-llama"])
def test_gguf_with_its_other_order_of_heads(tmp_path, name):
    model = converted(TOYS / name)
    for key, values in model.tensors.items():
        if values.ndim > 1 and values.shape[-1] % 32 == 0 and not re.search("gate_inp|indexer.q", key):
            model.tensors[key] = quantized(values, "Q5_1")
    expect_as_one(model.write(tmp_path / "model.gguf"))


def test_exl3(tmp_path):
    expect_as_one(make_pack(DENSE_TOY, tmp_path)[0])


def test_drafts_grammars_pictures_and_neighbours():
    def sample(server):
        with ThreadPoolExecutor(4) as pool:
            together = list(pool.map(lambda seed: essence(rollout(server, PROMPT[seed:], seed=seed)), range(4)))
        counting = server.chat("Count from 1 to 30.")
        assert counting["speculative"]["accepted"] > counting["speculative"]["drafted"] * 0.7
        assert cached(rollout(server)) > 0
        seen = scores(server, image_part(noise(96, 64)))
        return together, ids(counting), seen, ids(server.chat(SUM, response_format=NAMED, max_tokens=40))

    expect_as_one(SEEING_TOY, sample, ("--context", 512, "--parallel", 3, "--drafts", 3, "--confidence", 0))


def test_adapters_updates_and_sleep(tmp_path):
    adapter(tmp_path / "tuned", 1, ("q_proj", "v_proj", "out_proj", "up_proj", "down_proj", "_qkv", "_z", "proj_b"))
    trained(tmp_path / "step", 1)

    def sample(server):
        found = [essence(rollout(server, model=name)) for name in ("tuned", TOY.name)]
        server.json("/update_weights", {"weight_dir": "step"})
        server.json("/sleep", b"")
        server.json("/wake_up", b"")
        found += [essence(rollout(server, model=name)) for name in ("tuned", TOY.name)]
        assert len({json.dumps(one[0]) for one in found}) == 4
        return found

    expect_as_one(TOY, sample, (*SMALL, "--allow-updates", tmp_path, "--lora", tmp_path / "tuned"))


def test_verify_has_a_row_for_it():
    result = run(command("verify", TOYS / "tiny-flash-next", "--tensor-parallel-size", 2))
    rows = {line[:25].strip(): line[25:37].strip() for line in result.stdout.splitlines()}
    assert (result.returncode, set(rows.values())) == (0, {"equal"}), result
    assert {"several GPUs = one", "restored = fresh"} <= set(rows)


def test_a_rank_holds_little_more_than_its_share():
    def weight_bytes(count):
        result = run([BINARY, "info", "synthetic:flash-next-fp4", "--backend=cpu", f"--tp={count}", "--json"])
        return json.loads(result.stdout)["weight_bytes"]

    assert weight_bytes(2) <= 0.55 * weight_bytes(1)


def test_bench_runs_one_rank_alone_and_counts_three_exchanges_a_layer():
    result = run(command("bench", TOY, "--tp", 2, "--rank", 1, "--rows", 1, "--context", 8, "--repeats", 1))
    config = json.loads((TOY / "config.json").read_text())
    layers = config.get("text_config", config)["num_hidden_layers"]
    assert f"\n{3 * layers} exchanges, left out here" in result.stdout, result


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--tp", 3], "--tp takes 1, 2 or 4"),
        (["--tp", 2, "--rank", 2, "--master", "127.0.0.1"], "--rank must be under --tp"),
        (["--tp", 2, "--rank", 1], "--rank needs --master"),
        (["--tp", 2, "--rank", 0], "--rank needs --master"),
        (["--tp", 2, "--master", "127.0.0.1"], "--master needs --tp and --rank"),
    ],
)
def test_flags_that_do_not_go_together(flags, words):
    result = run(command("serve", TOY, *flags))
    assert (result.returncode, words in result.stderr) == (2, True), result


@pytest.fixture
def port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def rank_flags(port, rank):
    return (
        "--context",
        32768,
        "--prompt-chunk",
        16,
        "--tp",
        2,
        "--rank",
        rank,
        "--master",
        "127.0.0.1",
        "--master-port",
        port,
    )


@contextmanager
def started(port, rank, *flags, model=TOY):
    arguments = command("serve", model, *rank_flags(port, rank), *flags)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(arguments, text=True, env=environment(), **pipes) as process:
        try:
            assert "waiting for" in process.stderr.readline()
            yield process
        finally:
            process.kill()


def ending(process):
    return process.wait(60), process.stderr.read()


def test_a_follower_may_start_first_and_ends_with_rank_0(port):
    with Server("--context", 32768) as alone:
        wanted = sample_of(alone)
    with started(port, 1) as follower:
        with Server(*rank_flags(port, 0)) as server:
            assert sample_of(server) == wanted
        assert ending(follower) == (0, "")


def test_rank_0_may_start_first_on_its_address_alone_and_drops_strangers(port):
    with started(port, 0) as leader:
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.2", port))
        with socket.create_connection(("127.0.0.1", port)) as stranger:
            stranger.sendall(b"\x02\x00{}")
        with started(port, 1):
            assert any(line.startswith("listening on") for line in leader.stdout)
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(("127.0.0.1", port))


@pytest.mark.parametrize(
    ("flags", "model", "words"),
    [(["--parallel", 3], TOY, "--parallel is 8 on rank 0, and 3 on rank 1"), ([], DENSE_TOY, "the checkpoint is")],
)
def test_a_mismatch_is_named_on_both_ranks(port, flags, model, words):
    with started(port, 0) as leader, started(port, 1, *flags, model=model) as follower:
        for status, log in (ending(leader), ending(follower)):
            assert (status, words in log) == (1, True), log


@contextmanager
def killed(process):
    process.kill()
    yield "rank 1 has gone"


@contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    yield "rank 1 has been silent"
    process.send_signal(signal.SIGCONT)


@contextmanager
def stuck(process):
    """Only the thread that works is stopped, so its pulse goes on."""
    seize, interrupt, detach = 0x4206, 0x4207, 17
    assert [ctypes.CDLL(None).ptrace(request, process.pid, None, None) for request in (seize, interrupt)] == [0, 0]
    os.waitpid(process.pid, 0)
    yield "25 s"
    ctypes.CDLL(None).ptrace(detach, process.pid, None, None)


SLOW = pytest.mark.skipif(os.environ.get("LOCKSTEP_FULL") != "1", reason="it waits long; set LOCKSTEP_FULL=1")


@pytest.mark.parametrize("fault", [killed, frozen, pytest.param(stuck, marks=SLOW)])
def test_a_lost_follower_fails_open_requests_by_its_name(port, fault):
    with started(port, 1) as follower, Server(*rank_flags(port, 0)) as server, ThreadPoolExecutor(3) as pool:
        body = {"prompt": "Once", "ignore_eos": True, "max_tokens": 30000}
        replies = [pool.submit(server.fetch, "/v1/completions", body) for _ in range(3)]
        wait_until(lambda: server.metric("lockstep_generated_tokens_total") > 9)
        with fault(follower) as words:
            for status, text in (reply.result(30) for reply in replies):
                assert (status >= 500, words in text, "rank 1" in text) == (True, True, True), text
            server.expected_status = server.process.wait(30)
        assert server.expected_status == 1
        assert follower.wait(30) != 0


def test_an_idle_rank_ends_when_the_other_has_gone(port):
    for lost in (0, 1):
        with started(port, 1) as follower, started(port, 0) as leader:
            assert any(line.startswith("listening on") for line in leader.stdout)
            ranks = [leader, follower]
            ranks.pop(lost).kill()
            status, log = ending(ranks[0])
            assert (status, f"rank {lost} has gone" in log) == (1, True), log
