"""`lockstep launch`, with a script in the agent's place. test_coding_agents.py runs the real ones."""

import json
import signal
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from endless import roomy_toy
from served import BACKEND, BINARY, TOY, Client, Server, environment, run, wait_until

AGENT = f"""#!{sys.executable}
import json, os, sys
print(json.dumps({{"arguments": sys.argv[1:], "variables": dict(os.environ)}}), flush=True)
sys.stdin.read()
sys.exit(7)
"""
FLAGS = ("--backend", BACKEND, "--threads", "1", "--parallel", "1")


@pytest.fixture
def variables(tmp_path):
    for name in ("claude", "codex", "opencode"):
        (tmp_path / name).write_text(AGENT)
        (tmp_path / name).chmod(0o755)
    return {"PATH": f"{tmp_path}:/usr/bin:/bin", "HF_HOME": str(tmp_path / "hub"), "ANTHROPIC_API_KEY": "the real one"}


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    return roomy_toy(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def keyed(roomy):
    with Server(
        "--context", "64k", "--api-key", "sesame", "--max-tokens-cap", 5000, "--name", "it's {env:HOME}", model=roomy
    ) as server:
        yield server


def is_closed(client):
    try:
        client.health()
    except ConnectionError:
        return True
    return False


@pytest.mark.parametrize("ending", [None, signal.SIGTERM, signal.SIGKILL])
def test_it_serves_for_as_long_as_the_agent_runs(variables, roomy, ending):
    words = [BINARY, "launch", "claude", roomy, *FLAGS, "--", "--print", "a b"]
    with subprocess.Popen(words, env=environment(**variables), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as launch:
        seen = json.loads(launch.stdout.readline())
        settings = seen["variables"]
        assert seen["arguments"] == ["--print", "a b"]
        assert (settings["ANTHROPIC_MODEL"], settings["CLAUDE_CODE_MAX_CONTEXT_TOKENS"]) == ("flash-next", "65536")
        assert "ANTHROPIC_API_KEY" not in settings
        client = Client(urlsplit(settings["ANTHROPIC_BASE_URL"]).port)
        assert client.fetch("/v1/models")[0] == 401
        assert client.fetch("/v1/models", headers={"x-api-key": settings["ANTHROPIC_AUTH_TOKEN"]})[0] == 200
        if ending:
            launch.send_signal(ending)
            launch.wait()
    assert launch.returncode == {None: 7, signal.SIGTERM: 143, signal.SIGKILL: -9}[ending]
    wait_until(lambda: is_closed(client))


def test_codex_and_opencode_get_a_running_servers_limits(keyed, variables):
    def settings_of(agent):
        return json.loads(
            run([BINARY, "launch", agent, keyed.url + "/v1", "--api-key", "sesame"], variables, input="").stdout
        )

    codex = settings_of("codex")
    options = {key: json.loads(value) for key, value in (word.split("=", 1) for word in codex["arguments"][1::2])}
    assert (options["model_context_window"], codex["variables"]["LOCKSTEP_API_KEY"]) == (65536, "sesame")
    assert json.loads(Path(options["model_catalog_json"]).read_text())["models"][0]["slug"] == options["model"]
    config = settings_of("opencode")["variables"]["OPENCODE_CONFIG_CONTENT"]
    (model,) = json.loads(config)["provider"]["lockstep"]["models"].values()
    assert (model["limit"], "{env:HOME}" in config) == ({"context": 65536, "output": 5000}, False)


def test_what_it_prints_is_a_command_without_the_key(keyed, variables):
    variables["LOCKSTEP_API_KEY"] = "sesame"
    printed = run([BINARY, "launch", "claude", keyed.url, "--print"], variables).stdout
    assert "sesame" not in printed
    settings = json.loads(run(["sh", "-c", printed], variables, input="").stdout)["variables"]
    assert (settings["ANTHROPIC_AUTH_TOKEN"], settings["ANTHROPIC_MODEL"]) == ("sesame", "it's {env:HOME}")


def test_refusals(keyed, variables):
    def error(*words, **changes):
        result = run([BINARY, "launch", *map(str, words)], variables | changes, input="")
        assert (result.returncode > 0, result.stdout) == (True, ""), result
        return result.stderr

    assert "needs a context of 65536" in error("claude", TOY, "--context", "8k")
    with Server("--context", 4096) as small:
        assert "--context 16k" in error("codex", small.url)
    assert "API key" in error("claude", keyed.url)
    assert "not for a URL" in error("claude", keyed.url, "--parallel", 2)
    assert "no `codex` on the path" in error("codex", TOY, PATH="/nowhere")
    assert "no such folder" in error("codex", "/absent", *FLAGS)
