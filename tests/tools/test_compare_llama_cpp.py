"""That tools/compare_llama_cpp.py treats both sides alike, with made-up servers and rates."""

import contextlib
import json
import sys
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tools"))

import compare_llama_cpp as tool

from benchmarks.client import Reply


class FakeClient:
    """Takes 1/30 s a token as lockstep, 1/20 s as llama.cpp at its best setting, and 1/10 s otherwise."""

    url = urlsplit("http://127.0.0.1:1")

    def __init__(self, command, log, cached_tokens):
        self.command, self.log, self.cached_tokens = " ".join(command), log, cached_tokens
        self.rate = 30 if "serve" in command else 20 if "--flash-attn off" in self.command else 10

    def together(self, bodies):
        self.log.append((self, bodies))
        return [
            Reply(
                sent=0,
                arrivals=[(index + 1) / self.rate for index in range(body["max_tokens"])],
                text=tool.SAMPLE_FILE,
                tokens=body["max_tokens"],
                prompt_tokens=len(body["prompt"]),
                cached_tokens=self.cached_tokens,
            )
            for body in bodies
        ]


def compare(monkeypatch, *arguments, cached_tokens=0):
    log = []

    def started(command):
        return contextlib.nullcontext(SimpleNamespace(client=FakeClient(command, log, cached_tokens), vocabulary=99))

    monkeypatch.setattr(tool, "started", started)
    monkeypatch.setattr(tool, "chat_ids", lambda _, chat: list(json.dumps(chat).encode()))
    monkeypatch.setattr(tool.signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["compare", "model", "model.gguf", "--threads", "3", *map(str, arguments)])
    return tool.main(), log


@pytest.mark.parametrize("row", tool.ROWS)
def test_both_sides_get_the_same_work_in_turn_and_llama_cpp_its_best_setting(monkeypatch, tmp_path, row):
    status, log = compare(monkeypatch, "--rows", row, "--reps", 2, "--json", tmp_path / "out.json")
    assert status == 0
    timed = log[-4:]
    assert [client.rate for client, _ in timed] == [30, 20, 20, 30]
    assert all("--threads 3" in client.command for client, _ in timed)
    work = [[(body["prompt"], body["max_tokens"], body["temperature"]) for body in bodies] for _, bodies in timed]
    assert work == [work[0]] * 4
    assert len({tuple(prompt) for prompt, _, _ in work[0]}) == (8 if row == "streams" else 1)
    assert ("--spec-type" in timed[1][0].command) == timed[0][1][0].get("draft", True) == (row == "drafted")
    result = json.loads((tmp_path / "out.json").read_text())[row]
    assert result["ours"][0]["rate"] / result["theirs"][0]["rate"] == pytest.approx(1.5)


def test_on_a_gpu_both_sides_use_it_and_have_room_for_the_prompt(monkeypatch):
    status, log = compare(monkeypatch, "--rows", "prompt", "--reps", 1, "--backend", "cuda", "--prompt-tokens", 4096)
    (ours, bodies), (theirs, _) = log[-2:]
    assert (status, len(bodies[0]["prompt"])) == (0, 4096)
    assert all(flag in ours.command for flag in ("--backend cuda", "--context 5120"))
    assert all(flag in theirs.command for flag in ("--n-gpu-layers all", "--ctx-size 5120"))


def test_a_cached_prompt_is_not_timed(monkeypatch, capsys):
    status, _ = compare(monkeypatch, "--rows", "prompt", cached_tokens=511)
    assert status == 2
    assert "with 511 cached" in capsys.readouterr().err
