"""Clients that hang up, stop reading or wait long."""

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


def test_each_dialect_beats_while_it_waits():
    """The lane is held by a reader that has stopped, which must itself lose nothing."""
    held = {"prompt": "Once", "ignore_eos": True, "max_tokens": 2500, "logprobs": 20, "seed": 1, "temperature": 0}
    beats = {
        CHAT: (chat_body(SUM), b": keep-alive\n"),
        "/v1/messages": ({"messages": [user(SUM)]}, b"event: ping\n"),
        "/v1/responses": ({"input": SUM}, b"event: response.in_progress\n"),
    }
    with Server("--context", 4096, "--parallel", 1, model=DENSE_TOY) as server:
        stalled = server.send(
            "/v1/completions", {**held, "stream": True, "return_token_ids": True}, receive_buffer=4096
        )
        wait_for(server, running=1)
        waiting = {path: server.send(path, {**body, "stream": True}) for path, (body, _) in beats.items()}
        for path, connection in waiting.items():
            lines = connection.getresponse()
            for _ in range(2 if path == "/v1/responses" else 1):
                assert beats[path][1] in iter(lines.readline, b"")
            connection.close()
        assert server.metric(GENERATED) < held["max_tokens"]

        chunks = parse_events(stalled.getresponse().read().decode())
        stalled.close()
        streamed = [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]
        assert (len(streamed), streamed) == (held["max_tokens"], ids(chunks[-1]))


def test_stopping_the_server_closes_open_streams():
    with Server("--context", 32768) as server:
        connection = server.send("/v1/completions", {**ENDLESS, "stream": True})
        assert connection.getresponse().readline().startswith(b"data: ")
    connection.close()
