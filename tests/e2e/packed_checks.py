"""What must hold of a checkpoint that another program has packed."""

import json
import statistics
from unittest import mock

import pytest
from served import TOY, Server, command, run


def import_mlx_lm():
    """Its import would lower the hard limit on open files for good, under what HAProxy's tests need."""
    with mock.patch("resource.setrlimit"):
        return pytest.importorskip("mlx_lm")


def golden_text(toy):
    """Token ids, and twice what transformers loses on them in bfloat16."""
    golden = json.loads((toy / "golden.json").read_text())["scores"]
    case = golden[min(2, len(golden) - 1)]
    return case["ids"], case["limit"]


def served(model):
    return Server("--context", 1024, "--drafts", 3, "--confidence", 0, model=model)


def scores_of(server, ids):
    return server.complete(ids, echo=True, max_tokens=0, logprobs=1)["choices"][0]["logprobs"]["token_logprobs"][1:]


def expect_close(found, wanted, limit):
    difference = statistics.fmean(abs(a - b) for a, b in zip(found, wanted, strict=True))
    print(f"mean difference {difference:.4f}, limit {limit}")
    assert difference <= limit


def expect_equalities(model):
    result = run(command("verify", model))
    assert result.returncode == 0, result
    assert [line[25:37].strip() for line in result.stdout.splitlines()] == ["equal"] * 6, result.stdout


def expect_scores_as_twin(packed, unpacked):
    """For two copies of the Flash Next toy. Most of the head's drafts must be accepted, too."""
    ids, limit = golden_text(TOY)
    with served(unpacked) as server:
        wanted = scores_of(server, ids)
    with served(packed) as server:
        expect_close(scores_of(server, ids), wanted, limit)
        drafts = server.chat("Count from 1 to 30.")["speculative"]
    print(f"{drafts['accepted']} of {drafts['drafted']} drafts accepted")
    assert drafts["accepted"] > drafts["drafted"] / 2
    expect_equalities(packed)
