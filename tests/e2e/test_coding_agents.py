"""Claude Code and Codex, as their makers ship them, with a home of their own and only the test's server to call."""

import importlib.util
import itertools
import json
import os
import subprocess
from pathlib import Path

import pytest
from dialects import call_text
from endless import roomy_toy
from scripted_relay import LEAD, ScriptedRelay
from served import BINARY, PATIENCE_SECONDS, Server

pytestmark = pytest.mark.skipif(os.environ.get("LOCKSTEP_FULL") != "1", reason="needs LOCKSTEP_FULL=1")

NOTE = "The key is under the golden drum."
CLAUDE_SETTINGS = dict.fromkeys(("DISABLE_AUTOUPDATER", "DISABLE_ERROR_REPORTING", "DISABLE_TELEMETRY"), "1")
CODEX_CONFIG = """
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features.apps = false
features.plugins = false
"""
# Codex searches for tools only with a model that it knows by name, which `launch` does not give it.
CODEX_AS_KNOWN_MODEL = """
model = "gpt-5.5"
model_provider = "lockstep"
model_reasoning_summary = "auto"
model_providers.lockstep = {{name = "Lockstep", base_url = "{url}/v1", wire_api = "responses"}}
"""


@pytest.fixture(scope="module")
def roomy_server(tmp_path_factory):
    with Server(
        "--context", 65536, "--parallel", 2, "--prompt-cache-gib", 1, model=roomy_toy(tmp_path_factory.mktemp("model"))
    ) as running:
        yield running


@pytest.fixture
def home(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/note.txt").write_text(NOTE)
    return tmp_path


def run_agent(package, program, arguments, relay, home, launched=True, **settings):
    path = Path(importlib.util.find_spec(package).origin).parent / program
    proxies = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"), relay.url)
    variables = {
        "HOME": str(home),
        "TMPDIR": str(home),
        "PATH": f"{path.parent}:/usr/bin:/bin",
        "NO_PROXY": "127.0.0.1",
    }
    done = subprocess.run(
        [BINARY, "launch", path.name, relay.url, "--", *arguments] if launched else [path, *arguments],
        env={**variables, **proxies, **settings},
        cwd=home / "project",
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE_SECONDS,
        check=False,
    )
    # An agent hides a refusal by asking again for less.
    assert [turn.text for turn in relay.turns if turn.status != 200] == []
    assert (done.returncode, relay.strays) == (0, []), done.stdout + done.stderr
    assert "metadata" not in done.stdout + done.stderr
    return done.stdout


def assert_each_turn_resumes_the_last(turns):
    counts = [turn.counts for turn in turns]
    print("prompt and cached tokens:", counts)
    for (earlier, _), (prompt, cached) in itertools.pairwise(counts):
        assert earlier - 1 <= cached < prompt, counts


def test_claude_code(roomy_server, home):
    replies = [
        call_text("Read", file_path=home / "project/note.txt"),
        call_text("ToolSearch", query="select:CronList", max_results=1),
        call_text("CronList"),
        "Found it.",
    ]
    with ScriptedRelay(roomy_server, replies) as relay:
        arguments = ["--print", "--output-format", "json", "Where is the key?"]
        output = json.loads(run_agent("claude_agent_sdk", "_bundled/claude", arguments, relay, home, **CLAUDE_SETTINGS))
    assert (output["result"], len(relay.turns)) == (f"{LEAD}Found it.", len(replies))
    assert output["modelUsage"]["flash-next"]["contextWindow"] == 65536
    assert relay.turns[0].body["max_tokens"] == 16384
    last = relay.turns[-1].body
    history = json.dumps(last["messages"])
    assert NOTE in history
    assert '"tool_reference"' in history
    assert '"is_error": true' not in history
    assert any(tool["name"] == "CronList" and tool["defer_loading"] for tool in last["tools"])
    assert_each_turn_resumes_the_last(relay.turns)


@pytest.mark.parametrize("searches", [False, True])
def test_codex(roomy_server, home, searches):
    search = [call_text("tool_search", query="close an agent", limit=1)] if searches else []
    replies = [*search, call_text("exec_command", cmd="cat note.txt"), "Found it."]
    with ScriptedRelay(roomy_server, replies) as relay:
        (home / ".codex").mkdir()
        config = CODEX_CONFIG + (CODEX_AS_KNOWN_MODEL.format(url=relay.url) if searches else "")
        (home / ".codex/config.toml").write_text(config)
        arguments = ["exec", "--json", "--skip-git-repo-check", "Where is the key?"]
        output = run_agent("codex_cli_bin", "bin/codex", arguments, relay, home, launched=not searches)
    assert (home / ".codex/config.toml").read_text().startswith(config)
    shown = {event["item"]["type"]: event["item"] for event in map(json.loads, output.splitlines()) if "item" in event}
    assert (shown["agent_message"]["text"], len(relay.turns)) == (f"{LEAD}Found it.", len(replies))
    assert shown["reasoning"]["text"]
    items = {item["type"]: item for item in relay.turns[-1].body["input"]}
    assert NOTE in json.dumps(items["function_call_output"])
    assert not searches or items["tool_search_output"]["tools"]
    assert_each_turn_resumes_the_last(relay.turns)
