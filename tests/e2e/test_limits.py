"""Each limit of docs/operating.md: a request at it is served, and one past it is refused."""

import contextlib
import http.client
import json
import shutil
import socket
import time

import pytest
from served import DENSE_TOY, ENDLESS, PATIENCE_SECONDS, SUM, Server, chat_body, user, wait_until

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"


@pytest.fixture(scope="module")
def tight():
    flags = ["--max-body-mib", 1, "--receive-seconds", 1, "--idle-seconds", 2, "--max-queue", 1]
    with Server("--context", 32768, "--parallel", 1, *flags, model=DENSE_TOY) as server:
        yield server


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=PATIENCE_SECONDS)


def status_of(server, request):
    with connect(server) as connection:
        connection.sendall(request)
        return int(connection.recv(4096).split()[1])


def padded(size):
    return b'{"prompt": "a"}'.ljust(size)


def test_the_body(server, tight):
    tight.json("/tokenize", padded(1 << 20))
    assert "1 MiB" in tight.json("/tokenize", padded((1 << 20) + 1), status=413)["error"]["message"]
    chunk = b"100001\r\n" + padded(0x100001)
    assert status_of(tight, b"POST /tokenize HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n" + chunk) == 413
    assert " 413 " in tight.log()

    announced = b"POST /tokenize HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n"
    assert [status_of(server, announced % size) for size in (128 << 20, (128 << 20) + 1)] == [100, 413]


def test_the_headers(server):
    server.json("/health", headers={"Cookie": "a" * (63 << 10)})
    server.json("/health", status=431, headers={"Cookie": "a" * (64 << 10)})


def test_a_slow_sender(tight):
    assert status_of(tight, b"POST /tokenize HTTP/1.1\r\nContent-Length: 20\r\n\r\n{") == 408
    assert status_of(tight, b"POST /tokenize HTTP/1.1\r\nContent-Le") == 408
    with connect(tight) as silent:
        assert silent.recv(1) == b""
    # What it has sent earns it a minute.
    with connect(tight) as steady:
        steady.sendall(b"POST /tokenize HTTP/1.1\r\nContent-Length: 1000001\r\n\r\n" + padded(1000000))
        time.sleep(1.5)
        steady.sendall(b" ")
        assert steady.recv(4096).split()[1] == b"200"


def test_an_idle_connection_and_a_reader_that_takes_nothing(tight):
    with contextlib.closing(tight.send("/health")) as idle:
        idle.getresponse().read()
        stuck = tight.send(COMPLETIONS, {**ENDLESS, "logprobs": 20}, receive_buffer=4096)
        assert idle.sock.recv(1) == b""
    with contextlib.closing(stuck):
        wait_until(lambda: " 499 " in tight.log() and tight.health()["running"] == 0)
        with pytest.raises(http.client.IncompleteRead):
            stuck.getresponse().read()


def test_the_queue(tight):
    with contextlib.ExitStack() as held:
        for counts in ({"running": 1, "waiting": 0}, {"running": 1, "waiting": 1}):
            held.callback(tight.send(COMPLETIONS, {**ENDLESS, "stream": False}).close)
            wait_until(lambda counts=counts: counts.items() <= tight.health().items())
        with contextlib.closing(tight.send(CHAT, chat_body(SUM, stream=True))) as refused:
            response = refused.getresponse()
            assert (response.status, response.headers["Retry-After"]) == (429, "1")
    wait_until(lambda: tight.health()["running"] + tight.health()["waiting"] == 0)


def test_the_connections():
    with Server("--context", 64, "--max-connections", 3, "--receive-seconds", 3000) as server:
        with connect(server), connect(server), contextlib.closing(server.send("/health")) as third:
            assert third.getresponse().status == 200
            # The answer comes before the request is sent, and must not be lost when that arrives.
            with connect(server) as fourth:
                fourth.recv(1, socket.MSG_PEEK)
                for part in (b"POST /tokenize HTTP/1.1\r\nContent-Length: 20\r\n\r\n", padded(20)):
                    fourth.sendall(part)
                    time.sleep(0.05)
                response = http.client.HTTPResponse(fourth)
                response.begin()
                assert (response.status, response.headers["Retry-After"]) == (429, "1")
                assert "3 connections" in json.load(response)["error"]["message"]
        wait_until(lambda: server.fetch("/health")[0] == 200)
        assert " 429 " in server.log()


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@pytest.mark.parametrize(
    ("fields", "limit"),
    [
        pytest.param(lambda size: {"unknown": nested(size - 1)}, 128, id="JSON depth"),
        pytest.param(lambda size: {"n": size}, 128, id="n"),
        pytest.param(lambda size: {"prompt": [[1]] * size, "max_tokens": 0}, 4096, id="replies"),
        pytest.param(lambda size: {"stop": [str(i) for i in range(size)]}, 256, id="stop strings"),
        pytest.param(lambda size: {"stop": "a" * size}, 4096, id="bytes of a stop string"),
        pytest.param(lambda size: {"stop_token_ids": list(range(size))}, 256, id="stop tokens"),
    ],
)
def test_a_count_in_a_request(server, fields, limit):
    body = {"prompt": "a", "max_tokens": 1}
    server.json(COMPLETIONS, {**body, **fields(limit)})
    assert str(limit) in server.json(COMPLETIONS, {**body, **fields(limit + 1)}, status=400)["error"]["message"]


def test_the_tokens_of_all_choices():
    body = {"prompt": [[1] * 16385] * 32, "n": 128}
    with Server("--context", 32768, model=DENSE_TOY) as server:
        assert str(1 << 26) in server.json(COMPLETIONS, body, status=400)["error"]["message"]


def test_the_work_of_a_template(tmp_path):
    model = shutil.copytree(DENSE_TOY, tmp_path / "model")
    (model / "chat_template.jinja").write_text(
        "{% for message in messages %}{{ range(99999) | length }}{{ message.content }}{% endfor %}"
    )
    with Server("--context", 64, model=model) as server:
        server.chat("a", max_tokens=1)
        messages = [user("a"), {"role": "assistant", "content": "b"}] * 5000
        assert "steps" in server.json(CHAT, chat_body(messages), status=400)["error"]["message"]


def test_the_size_of_a_schema(server):
    def body(size):
        return chat_body(SUM, max_tokens=1, guided_json={"type": "null", "description": "a" * size})

    server.json(CHAT, body((4 << 20) - 100))
    assert "at most 4194304 bytes" in server.json(CHAT, body(4 << 20), status=400)["error"]["message"]
