"""Keys, foreign pages, logs, metrics and stopping."""

import json
import signal
import time
from datetime import datetime
from pathlib import Path

import pytest
from served import (
    BACKEND,
    BINARY,
    DENSE_TOY,
    ENDLESS,
    PATIENCE_SECONDS,
    SUM,
    Server,
    chat_body,
    command,
    ids,
    parse_events,
    program,
    run,
    wait_until,
)

CHAT = "/v1/chat/completions"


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


def test_a_body_is_not_waited_for_without_the_key():
    with Server("--context", 64, "--api-key", "sesame", "--receive-seconds", 3000) as server:
        for path in ("/metrics", "/tokenizer_info", "/v1/models/any"):
            server.json(path, status=401)
        headers = {"Content-Length": str(100 << 20)}
        assert server.json(CHAT, b"{", status=401, headers=headers)["error"]["code"] == "invalid_api_key"


@pytest.mark.parametrize(
    ("flags", "variables", "allowed"),
    [
        ([], {}, False),
        ([], {"LOCKSTEP_ALLOW_NO_KEY": "0"}, False),
        ([], {"LOCKSTEP_ALLOW_NO_KEY": ""}, False),
        (["--allow-no-key"], {}, True),
        ([], {"LOCKSTEP_ALLOW_NO_KEY": "1"}, True),
        (["--api-key", "sesame"], {}, True),
        ([], {"LOCKSTEP_API_KEY": "sesame"}, True),
    ],
)
def test_listening_beyond_loopback_needs_a_key_or_a_flag(tmp_path, flags, variables, allowed):
    # There is no model, so a server that gets past the check stops before it listens.
    result = run(command("serve", tmp_path / "nowhere", "--host", "0.0.0.0", "--port", 0, *flags), variables)
    assert result.returncode == 1
    assert ("nowhere" in result.stderr) == allowed
    for way in ("--api-key,", "--api-key-file", "LOCKSTEP_API_KEY", "--allow-no-key", "LOCKSTEP_ALLOW_NO_KEY=1"):
        assert (way in result.stderr) != allowed


def test_promtool_objects_only_to_the_colons_of_vllms_names(server):
    server.chat(SUM)
    text = server.fetch("/metrics")[1]
    check = [program("promtool"), "check", "metrics"]
    names = {line.split()[2] for line in text.splitlines() if line.startswith("# TYPE vllm:")}
    assert {"vllm:num_requests_waiting", "vllm:num_requests_running", "vllm:kv_cache_usage_perc"} <= names
    remarks = run(check, input=text).stderr.splitlines()
    assert sorted(remarks) == sorted(f"{name} metric names should not contain ':'" for name in names)
    result = run(check, input=text.replace("vllm:", "vllm_"))
    assert (result.returncode, result.stderr) == (0, "")


def test_logs_and_metrics_count_what_was_done():
    with Server("--context", 256, "--log-format", "json", "--name", 'a "b"') as server:
        reply = server.chat(SUM, draft=False, max_tokens=5)
        server.json(CHAT, chat_body(SUM, top_p=7), status=400)
        wait_until(lambda: server.log().count('{"status"') == 2)
        lines = [json.loads(line) for line in server.log().splitlines() if line.startswith("{")]
        done, refused = sorted(lines, key=lambda line: line["status"])
        assert (done["prompt_tokens"], done["generated_tokens"]) == (reply["usage"]["prompt_tokens"], 5)
        assert (refused["status"], refused["path"], refused["cause"]) == (
            400,
            CHAT,
            "top_p must be a number from 0 to 1",
        )
        assert server.metric("lockstep_first_token_seconds_sum") == reply["tensorfold"]["time_to_first_token"]
        assert server.metric("lockstep_token_gap_seconds_count") == 4
        assert server.metric("vllm:inter_token_latency_seconds_count") == 4
        assert (server.metric("lockstep_lanes"), server.metric("lockstep_pages")) == (8, server.health()["pages_total"])
        assert 'status="400"} 1\n' in server.fetch("/metrics")[1]
        assert abs(datetime.fromisoformat(done["time"]).timestamp() - time.time()) < PATIENCE_SECONDS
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


def test_requests_that_outlast_the_deadline_end_with_an_error():
    endless = {"ignore_eos": True, "max_tokens": 30000, "stream": True}
    bodies = {
        "/v1/completions": ENDLESS,
        CHAT: chat_body(SUM, **endless),
        "/v1/messages": chat_body(SUM, **endless),
        "/v1/responses": {"input": SUM, "ignore_eos": True, "stream": True},
    }
    with Server("--context", 32768, "--drain-seconds", 0.1) as server:
        connections = [server.send(path, body) for path, body in bodies.items()]
        whole = server.send("/v1/completions", {**ENDLESS, "stream": False})
        wait_until(lambda: server.health()["running"] == 5)
        server.process.terminate()
        for connection in connections:
            last = parse_events(connection.getresponse().read().decode())[-1]
            assert "the server is stopping" in last.get("response", last)["error"]["message"]
        assert whole.getresponse().status == 503
        assert server.process.wait(100) == 0
        for connection in (*connections, whole):
            connection.close()


@pytest.mark.skipif(BACKEND != "cpu", reason="tests/failing spoils the CPU backend")
def test_a_fatal_device_error_fails_open_requests_turns_health_red_and_ends_the_server():
    cause = "the device fell off the bus"
    with Server("--context", 32768, "--parallel", 2, binary=Path(BINARY).with_name("failing_lockstep")) as server:
        server.expected_status = 1
        streamed = server.send("/v1/completions", ENDLESS)
        whole = server.send("/v1/completions", {**ENDLESS, "stream": False})
        wait_until(lambda: server.health()["running"] == 2)
        queued = server.send("/v1/messages", chat_body(SUM))
        wait_until(lambda: server.health()["waiting"] == 1)

        server.process.send_signal(signal.SIGUSR1)
        for connection in (whole, queued):
            response = connection.getresponse()
            assert response.status == 500
            assert cause in json.load(response)["error"]["message"]
        assert cause in server.json("/health", status=503)["error"]
        assert cause in server.json(CHAT, chat_body(SUM), status=500)["error"]["message"]
        assert cause in parse_events(streamed.getresponse().read().decode())[-1]["error"]["message"]
        assert server.process.wait(PATIENCE_SECONDS) == 1
        assert server.log().splitlines()[-1] == f"error: the engine has stopped: {cause}"
        for connection in (streamed, whole, queued):
            connection.close()
