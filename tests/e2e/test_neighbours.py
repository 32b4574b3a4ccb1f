"""No request within the limits harms another: not by its memory, its work or its lanes."""

import contextlib
import http.client
import json
import re
import shutil
import socket
from pathlib import Path

import pytest
from served import DENSE_TOY, ENDLESS, PATIENCE_SECONDS, SUM, Server, chat_body, ids, user, wait_until

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
MIB = 1 << 20


@pytest.fixture(scope="module")
def roomy():
    with Server("--context", 2048, "--parallel", 2, "--max-queue", 600, model=DENSE_TOY) as server:
        yield server


def memory_mib(server, name):
    return int(re.search(rf"{name}:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) >> 10


@contextlib.contextmanager
def growing_at_most(server, mib):
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # forgets the peak
    before = memory_mib(server, "VmRSS")
    yield
    if "/libtsan." in Path(f"/proc/{server.process.pid}/maps").read_text():
        pytest.skip("ThreadSanitizer's shadow memory counts as the server's")
    assert memory_mib(server, "VmHWM") - before <= mib


def error_of(server, path, body, status=400):
    return server.json(path, body, status=status)["error"]["message"]


def test_replies_do_not_multiply_their_stop_strings(roomy):
    with growing_at_most(roomy, 32):
        reply = roomy.complete([1], n=128, max_tokens=1, stop=[f"{i:4}" * 1024 for i in range(256)])
    assert len(reply["choices"]) == 128


def test_replies_that_are_held_back_equal_lone_ones(roomy):
    choices = roomy.complete(["Once", "1, 2,"], n=6, seed=5, temperature=2, max_tokens=6)["choices"]
    alone = [
        ids(roomy.complete(prompt, seed=5 + i, temperature=2, max_tokens=6))
        for prompt in ("Once", "1, 2,")
        for i in range(6)
    ]
    assert [choice["token_ids"] for choice in choices] == alone


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_for_many_replies_does_not_hold_every_lane(stream):
    with Server("--context", 32768, "--parallel", 2, model=DENSE_TOY) as server:
        expected = ids(server.chat(SUM, max_tokens=4))
        with contextlib.closing(server.send(COMPLETIONS, {**ENDLESS, "n": 16, "stream": stream})):
            wait_until(lambda: server.health()["running"] == 2)
            assert ids(server.chat(SUM, max_tokens=4)) == expected
            assert server.health()["running"] + server.health()["waiting"] >= 15
            assert server.metric("lockstep_generated_tokens_total") < ENDLESS["max_tokens"]


def huge_prompts(text):
    tool = {"name": "f", "description": text}
    call = {"id": "a", "function": {"name": "f", "arguments": json.dumps({"a": text})}}
    return [
        (COMPLETIONS, {"prompt": text}),
        (CHAT, chat_body(text)),
        (CHAT, chat_body(SUM, tools=[{"function": tool}])),
        (CHAT, chat_body([user(SUM), {"role": "assistant", "tool_calls": [call]}])),
        ("/v1/messages", chat_body(SUM, system=text)),
        ("/v1/responses", {"input": text}),
    ]


@pytest.mark.parametrize("unit", ["a", "red fox "])
def test_a_prompt_that_is_far_too_long_is_not_tokenized_whole(roomy, unit):
    text = unit * (MIB // 2 // len(unit))
    for path, body in huge_prompts(text):
        assert re.match(r"prompt is too long: \d+ tokens > 2048 maximum.* estimate", error_of(roomy, path, body))
    failed = roomy.events("/v1/responses", {"input": text})[-1]
    assert failed["response"]["error"]["code"] == "context_length_exceeded"


def test_a_long_history_is_served_if_the_template_leaves_most_of_it_out(tmp_path):
    def history(reasoning):
        return [user("Hi"), {"role": "assistant", "content": "Hi", "reasoning_content": reasoning}, user(SUM)]

    model = shutil.copytree(DENSE_TOY, tmp_path / "model")
    template = model / "chat_template.jinja"
    template.write_text(template.read_text().replace("text_of(turn.reasoning_content)", "''"))
    with Server("--context", 2048, model=model) as server:
        assert ids(server.chat(history("hm " * 200000), max_tokens=4)) == ids(server.chat(history("hm"), max_tokens=4))


def test_look_ups_count_past_the_context_but_not_without_limit(roomy):
    assert roomy.json("/v1/messages/count_tokens", chat_body("a b " * 70000))["input_tokens"] > 70000
    text = "a" * (8 * MIB + 1)
    for path, body in (
        ("/tokenize", {"prompt": text}),
        (f"{CHAT}/render", chat_body(text)),
        ("/v1/responses/input_tokens", {"input": [user("")] * 66000}),
        ("/detokenize", {"tokens": roomy.json("/tokenize", {"prompt": "<|endoftext|>"})["tokens"] * 700000}),
    ):
        assert str(8 * MIB) in error_of(roomy, path, body)


def test_what_a_body_may_hold(roomy):
    assert str(1 << 21) in error_of(roomy, CHAT, b'{"messages": [' + b"{}," * (1 << 21) + b"{}]}")
    assert str(1 << 24) in error_of(roomy, COMPLETIONS, b'{"prompt": [' + b"1," * (1 << 24) + b"1]}")
    assert str(1 << 20) in error_of(roomy, CHAT, b'{"messages": [' + b"1," * (1 << 20) + b"1]}")
    assert "4096 tools" in error_of(roomy, CHAT, chat_body(SUM, tools=[{"function": {"name": "f"}}] * 4097))
    for name in ("model", "cache_salt"):
        roomy.complete("a", max_tokens=1, **{name: "a" * 4096})
        assert f"{name} is longer than 4096" in error_of(roomy, COMPLETIONS, {"prompt": "a", name: "a" * 4097})


def test_the_queue_counts_every_reply(roomy):
    def many(prompts):
        return {"prompt": [[1]] * prompts, "ignore_eos": True}

    assert "the queue holds 600" in error_of(roomy, COMPLETIONS, many(603))
    with contextlib.closing(roomy.send(COMPLETIONS, many(500))):
        wait_until(lambda: 400 < roomy.health()["waiting"] <= 500)
        assert "the queue is full" in error_of(roomy, COMPLETIONS, many(500), status=429)
        roomy.chat(SUM, max_tokens=1)
        assert roomy.health()["waiting"] > 400
    wait_until(lambda: roomy.health()["running"] + roomy.health()["waiting"] == 0)
    roomy.json(COMPLETIONS, {**many(602), "max_tokens": 0})


@pytest.fixture(scope="module")
def cramped():
    flags = ["--max-body-mib", 2, "--request-memory-mib", 8, "--receive-seconds", 1]
    with Server("--context", 2048, *flags, model=DENSE_TOY) as server:
        yield server


def test_an_answer_that_outgrows_its_share_is_refused_but_can_be_streamed(cramped):
    echoed = {"prompt": [1] * 500, "n": 16, "echo": True, "logprobs": 20, "max_tokens": 0}
    drawn = {**ENDLESS, "stream": False, "n": 16, "logprobs": 20, "max_tokens": 100}
    for body in (echoed, drawn):
        assert "4 MiB that one request may hold: stream it" in error_of(cramped, COMPLETIONS, body)
    events = cramped.events(COMPLETIONS, drawn)
    assert sum(event["choices"][0]["finish_reason"] == "length" for event in events) == 16


def unread_bytes(server, connection):
    """What is still on its way between the two."""
    ports = {f"{port:04X}" for port in (server.port, connection.getsockname()[1])}
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    return sum(int(size, 16) for row in rows if {row[1][-4:], row[2][-4:]} == ports for size in row[4].split(":"))


def test_a_stalled_upload_keeps_out_only_large_bodies_and_not_for_long(cramped):
    large = b'{"prompt": "a"}'.ljust(2 * MIB)
    with socket.create_connection(("127.0.0.1", cramped.port), timeout=PATIENCE_SECONDS) as stalled:
        stalled.sendall(b"POST /tokenize HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % len(large) + large[:-1])
        wait_until(lambda: unread_bytes(cramped, stalled) == 0)
        with contextlib.closing(cramped.send("/tokenize", large)) as second:
            refused = second.getresponse()
            assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
        cramped.chat(SUM, max_tokens=1)
        wait_until(lambda: cramped.fetch("/tokenize", large)[0] == 200)
        response = http.client.HTTPResponse(stalled)
        response.begin()
        assert response.status == 408


def test_a_hang_up_ends_the_reading_of_many_prompts(roomy):
    roomy.send(f"{COMPLETIONS}/render", {"prompt": ["a b " * 250] * 4000}).close()
    wait_until(lambda: f" 499 {COMPLETIONS}/render" in roomy.log())
