"""Keys, foreign pages, limits, logs, metrics and stopping."""

import http.client
import json
import os
import socket

import pytest
from served import DENSE_TOY, SUM, Server, chat_body, ids, parse_events, wait_until

CHAT = "/v1/chat/completions"
ENDLESS = {"prompt": "Once", "ignore_eos": True, "max_tokens": 30000, "stream": True}


def test_a_key_is_asked_of_everything_but_health_and_no_secret_is_logged():
    with Server("--context", 64, LOCKSTEP_API_KEY="sesame") as server:
        assert server.health()["status"] == "ok"
        assert server.json("/v1/models", status=401)["error"]["code"] == "invalid_api_key"
        wrong = server.json("/v1/messages", {}, status=401, headers={"x-api-key": "sesam"})
        assert wrong["error"]["type"] == "authentication_error"
        for headers in ({"Authorization": "Bearer sesame"}, {"x-api-key": "sesame"}):
            server.json(CHAT, chat_body("private words", max_tokens=1), headers=headers)
            server.json(CHAT, chat_body("a", seed="private words"), status=400, headers=headers)
        assert CHAT in server.log()
        assert not any(secret in server.log() + server.welcome for secret in ("sesam", "private"))


def test_a_key_from_a_file(tmp_path):
    (tmp_path / "key").write_bytes(b"\xef\xbb\xbfsesame\r\n")
    with Server("--context", 64, "--api-key-file", tmp_path / "key") as server:
        server.json("/v1/models", status=401)
        server.json("/v1/models", headers={"x-api-key": "sesame"})


def test_a_foreign_page_or_name_is_refused_unless_allowed(server):
    page, name = {"Origin": "https://chat.example"}, {"Host": "box.example:80"}
    assert "--allow-origin" in server.json(CHAT, chat_body(SUM), status=403, headers=page)["error"]["message"]
    assert "--allow-host" in server.json("/v1/models", status=403, headers=name)["error"]["message"]
    server.json("/v1/models", headers={"Host": "LocalHost:1", "Origin": "http://localhost:1"})

    with Server("--context", 64, "--allow-origin", "null,https://chat.example", "--allow-host", "box.example") as other:
        other.json("/v1/models", headers=name)
        other.json("/v1/models", status=403, headers={"Origin": "https://chat.example.org"})
        for method, body in (("OPTIONS", None), ("POST", chat_body("a", max_tokens=1, stream=True))):
            connection = other.send(CHAT, body, method, page)
            response = connection.getresponse()
            assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (200, page["Origin"])
            connection.close()


def test_a_full_queue_says_to_come_back():
    with Server("--context", 32768, "--parallel", 1, "--max-queue", 1) as server:
        held = []
        for counts in ({"running": 1, "waiting": 0}, {"running": 1, "waiting": 1}):
            held.append(server.send("/v1/completions", ENDLESS))
            wait_until(lambda counts=counts: counts.items() <= server.health().items())
        held.append(server.send(CHAT, chat_body(SUM, stream=True)))
        response = held[-1].getresponse()
        assert (response.status, response.headers["Retry-After"]) == (429, "1")
        for connection in held:
            connection.close()


@pytest.mark.skipif(os.environ.get("LOCKSTEP_FULL") != "1", reason="waits 30 s: set LOCKSTEP_FULL=1")
def test_a_sender_that_stalls_is_timed_out(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=120) as connection:
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nContent-Length: 20\r\n\r\n{")
        assert connection.recv(4096).split()[1] == b"408"


def test_logs_and_metrics_count_what_was_done():
    with Server("--context", 256, "--log-format", "json", "--name", 'a "b"') as server:
        reply = server.chat(SUM, draft=False, max_tokens=5)
        server.json(CHAT, chat_body(SUM, top_p=7), status=400)
        wait_until(lambda: server.log().count('{"status"') == 2)
        lines = [json.loads(line) for line in server.log().splitlines() if line.startswith("{")]
        done, refused = sorted(lines, key=lambda line: line["status"])
        assert (done["prompt_tokens"], done["generated_tokens"]) == (reply["usage"]["prompt_tokens"], 5)
        assert (refused["status"], refused["path"], refused["cause"]) == (400, CHAT, "top_p")
        assert server.metric("lockstep_first_token_seconds_sum") == reply["tensorfold"]["time_to_first_token"]
        assert server.metric("lockstep_token_gap_seconds_count") == 4
        assert 'vllm:num_requests_waiting{model_name="a \\"b\\""} 0\n' in server.fetch("/metrics")[1]


def test_sigterm_lets_open_requests_end():
    with Server("--context", 512, "--drain-seconds", 300, model=DENSE_TOY) as server:
        idle = server.send("/health")
        idle.getresponse().read()
        connection = server.send("/v1/completions", {**ENDLESS, "max_tokens": 400, "return_token_ids": True})
        response = connection.getresponse()
        server.process.terminate()
        assert len(ids(parse_events(response.read().decode())[-1])) == 400
        assert server.process.wait(100) == 0
        idle.close()
        connection.close()


def test_a_stream_that_outlasts_the_deadline_is_broken_off():
    with Server("--context", 32768, "--drain-seconds", 0.1) as server:
        connection = server.send("/v1/completions", ENDLESS)
        response = connection.getresponse()
        server.process.terminate()
        with pytest.raises(http.client.IncompleteRead):
            response.read()
        assert server.process.wait(100) == 0
        connection.close()
