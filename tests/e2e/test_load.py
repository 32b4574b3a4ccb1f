"""Clients that hang up, stop reading or wait long."""

import signal
import time

import pytest
from served import DENSE_TOY, SUM, Server, chat_body, ids, message, parse_events, user, wait_until

CHAT = "/v1/chat/completions"
ENDLESS = {"prompt": "Once", "ignore_eos": True, "cache": False, "max_tokens": 30000}
GENERATED = "lockstep_generated_tokens_total"


@pytest.fixture(scope="module")
def one_lane():
    with Server("--context", 32768, "--parallel", 1, "--prompt-chunk", 32, "--prompt-cache-gib", 0) as running:
        yield running


def wait_for(server, **counts):
    wait_until(lambda: counts.items() <= server.health().items())


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_while_decoding_or_queued_frees_the_lane_and_its_pages(one_lane, stream):
    before = one_lane.metric(GENERATED)
    decoding = one_lane.send("/v1/completions", {**ENDLESS, "stream": stream})
    wait_until(lambda: one_lane.metric(GENERATED) > before)
    queued = one_lane.send("/v1/completions", {**ENDLESS, "stream": stream})
    wait_for(one_lane, running=1, waiting=1)
    queued.close()
    wait_for(one_lane, running=1, waiting=0)
    decoding.close()
    wait_for(one_lane, running=0, pages_used=0)
    assert one_lane.metric(GENERATED) - before < ENDLESS["max_tokens"]
    assert message(one_lane.chat(SUM))["content"] == "12 + 7 = 19"


def test_hanging_up_while_the_prompt_is_read_stops_the_reading(one_lane):
    before = one_lane.metric(GENERATED)
    reading = one_lane.send("/v1/completions", {"prompt": [7] * 32000, "max_tokens": 1})
    wait_for(one_lane, running=1)
    reading.close()
    wait_for(one_lane, running=0, pages_used=0)
    assert one_lane.metric(GENERATED) == before


def test_each_dialect_beats_while_it_waits(one_lane):
    beats = {
        CHAT: (chat_body(SUM), [b": keep-alive\n"]),
        "/v1/messages": ({"messages": [user(SUM)]}, [b"event: ping\n"]),
        "/v1/responses": ({"input": SUM}, [b"event: response.in_progress\n"] * 2),
    }
    holding = one_lane.send("/v1/completions", ENDLESS)
    wait_for(one_lane, running=1)
    waiting = {path: one_lane.send(path, {**body, "stream": True}) for path, (body, _) in beats.items()}
    streams = {path: connection.getresponse() for path, connection in waiting.items()}
    # Frozen, the server finds the time gone by without having spent it on the stream that holds the lane.
    time.sleep(0.2)
    one_lane.process.send_signal(signal.SIGSTOP)
    time.sleep(10)
    one_lane.process.send_signal(signal.SIGCONT)
    for path, (_, lines) in beats.items():
        assert all(line in iter(streams[path].readline, b"") for line in lines)
    for connection in (holding, *waiting.values()):
        connection.close()


def test_a_reader_that_stops_holds_up_nobody_and_loses_nothing():
    body = {"prompt": "Once", "ignore_eos": True, "max_tokens": 2600, "logprobs": 20, "return_token_ids": True}
    with Server("--context", 4096, "--parallel", 1, model=DENSE_TOY) as server:
        stalled = server.send("/v1/completions", {**body, "stream": True}, receive_buffer=4096)
        wait_for(server, running=1)
        assert message(server.chat(SUM))["content"] == "12 + 7 = 19"
        assert server.metric(GENERATED) < body["max_tokens"]

        chunks = parse_events(stalled.getresponse().read().decode())
        stalled.close()
        streamed = [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]
        assert (len(streamed), streamed) == (body["max_tokens"], ids(chunks[-1]))
