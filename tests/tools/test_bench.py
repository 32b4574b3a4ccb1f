"""tools/bench.py against the toy, against a mock with faults, and its arithmetic on made-up times."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "tools"))

from benchmarks.ab import Cell  # noqa: E402
from benchmarks.client import Reply  # noqa: E402
from benchmarks.figures import GROUPS  # noqa: E402
from benchmarks.measures import Rates, longest_gap, middle, rates_of  # noqa: E402

BINARY = os.environ.get("LOCKSTEP_BINARY", str(ROOT / "build/lockstep"))
TOY = shlex.join([BINARY, "serve", str(ROOT / "tests/models/flash-next"), "--port", "0", "--threads", "1"])
SMALL = ("--levels", "1,2", "--tokens", 8, "--prompt-tokens", 16)


def mock(fault=""):
    return shlex.join([sys.executable, str(Path(__file__).with_name("bench_mock.py")), fault])


def bench(*arguments):
    # -S: with no installed package in reach.
    command = [sys.executable, "-S", ROOT / "tools/bench.py", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert "Traceback" not in result.stderr
    return result.returncode, result.stdout + result.stderr


def bench_json(folder, *arguments):
    status, output = bench(*arguments, "--json", folder / "out.json")
    assert status == 0, output
    return json.loads((folder / "out.json").read_text())


def test_rates_run_from_the_first_first_token_to_the_last_last():
    early = Reply(sent=0, arrivals=[1, 2, 3], tokens=7, rounds=2)
    late = Reply(sent=0, arrivals=[2, 4, 6], tokens=10, rounds=4)
    assert rates_of([early, late]) == Rates(2, 15 / 5, 15 / 6, 1, 2.5, 1500)
    assert rates_of([early, Reply(0, error="refused")]) == Rates(2)
    assert middle([Rates(1, 9), Rates(1, 1), Rates(1, 4)]).total == 4
    assert middle([Rates(1, 9), Rates(1), Rates(1, 4)]).total is None


def test_a_gap_counts_if_it_touches_the_window():
    assert longest_gap([0, 9, 12, 13, 30], start=10, end=14) == 3
    assert longest_gap([0, 9], start=10, end=14) == 5


@pytest.mark.parametrize(
    ("new", "verdict"), [([97, 96], "SLOWER"), ([99, 50], "ok"), ([98.5, 98.5], "ok"), ([120, None], "FAILED")]
)
def test_a_cell_is_slower_only_if_both_runs_are_past_the_margin(new, verdict):
    assert Cell({"base": [100, 110], "new": new}).verdict(0.02) == verdict


def test_concurrent_finds_the_toy_exact(tmp_path):
    results = bench_json(tmp_path, "concurrent", *SMALL, "--reps", 1, "--alone", "--serial", "--serve", TOY)
    assert len(results["cells"]) == 3 * 2 * 2
    assert all(cell["total"] > 0 and cell["tokens_a_round"] >= 1 for cell in results["cells"])
    assert results["replies"]["equal"] == 3 * 2 * (2 + 3)


def test_cache_resumes_on_the_toy(tmp_path):
    results = bench_json(tmp_path, "cache", "--prompt-tokens", 200, "--tokens", 4, "--require-cold", "--serve", TOY)
    assert [request["cached_tokens"] for request in results["requests"]] == [0, 199, 199, 199, 199]
    assert results["replies"]["equal"] == 4


def test_rewrite_compares_drafted_with_plain(tmp_path):
    (tmp_path / "file.txt").write_text("a = 1\r\n", encoding="utf-8-sig")
    results = bench_json(
        tmp_path, "rewrite", "--file", tmp_path / "file.txt", "--reps", 1, "--tokens", 8, "--serve", TOY
    )
    assert results["plain"]["tokens_a_round"] == 1
    assert results["replies"]["equal"] == 1


def test_every_figure_is_measured_on_the_toy_and_plotted(tmp_path):
    results = bench_json(tmp_path, "figures", "--shrink", 512, "--serve", f"{TOY} --parallel 64")
    for only, shrink, serve in (
        ("small-card", 32, f"{TOY} --context 1100 --parallel 1 --prompt-cache-gib 0.01 --prompt-cache-host-gib 1"),
        ("pictures", 256, TOY.replace("flash-next", "seeing-flash-next")),
    ):
        (tmp_path / only).mkdir()
        group = bench_json(tmp_path / only, "figures", "--only", only, "--shrink", shrink, "--serve", serve)
        results["figures"] |= group["figures"]
    assert results["figures"].keys() == {figure.name for figures in GROUPS.values() for figure in figures}
    assert all(row["value"] > 0 for row in results["figures"].values())
    assert results["replies"]["equal"] > 64

    assert bench("plot", tmp_path / "out.json", "--output", tmp_path / "plot.svg", "--title", "a < b")[0] == 0
    drawing = ElementTree.parse(tmp_path / "plot.svg")
    assert len(drawing.findall(".//{*}circle")) == 8 + 5


@pytest.mark.parametrize(
    ("fault", "status", "counts"),
    [
        ("", 0, "3 equal, 0 unequal, 0 without a fingerprint, 0 failed"),
        ("drafts-differ", 1, "0 equal, 3 unequal, 0 without a fingerprint, 0 failed"),
        ("no-fingerprint", 0, "0 equal, 0 unequal, 5 without a fingerprint, 0 failed"),
        ("refuses", 1, "0 equal, 0 unequal, 0 without a fingerprint, 5 failed"),
        ("cuts", 1, "0 equal, 0 unequal, 0 without a fingerprint, 5 failed"),
    ],
)
def test_nothing_doubtful_counts_as_equal(fault, status, counts):
    cell = ("--reps", 1, "--prompts", "chat", "--temperatures", 0)
    found, output = bench("concurrent", *SMALL, *cell, "--serial", "--serve", mock(fault))
    assert (found, output.splitlines()[-1]) == (status, f"replies: {counts}")


@pytest.mark.parametrize(("fault", "found"), [("warm", "found 8"), ("", "found none")])
def test_require_cold_needs_a_count_of_zero(fault, found):
    status, output = bench("cache", "--require-cold", "--serve", mock(fault))
    assert status == 1
    assert found in output


@pytest.mark.parametrize(
    ("fault", "status", "ending"),
    [("", 0, "agree | ok"), ("other-bits", 1, "differ | UNEQUAL"), ("no-fingerprint", 0, "not shown | ok")],
)
def test_ab_writes_a_receipt_and_stops_its_servers(tmp_path, fault, status, ending):
    files = ("--receipt", tmp_path / "receipt.md", "--server-log", tmp_path / "log")
    found, output = bench("ab", mock(), mock(fault), *SMALL, "--cold", 64, "--margin", 1, *files)
    assert found == status, output
    assert re.findall(r"^(base|new) +cold", output, re.MULTILINE) == ["base", "new", "new", "base"]
    assert (tmp_path / "receipt.md").read_text().count(f"| {ending} |") == 6
    ports = re.findall(r"127.0.0.1:(\d+)", (tmp_path / "log").read_text())
    assert len(ports) == 4
    with socket.socket() as probe:
        assert probe.connect_ex(("127.0.0.1", int(ports[-1]))) != 0


def test_figures_compares_with_an_earlier_run(tmp_path):
    bench_json(tmp_path, "figures", "--only", "greedy-2", "--serve", mock())
    status, output = bench(
        "figures", "--only", "greedy-2", "--against", tmp_path / "out.json", "--serve", mock("other-bits")
    )
    assert status == 1
    assert "2 unequal" in output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("cache", "--serve", mock("dies")), "no such model"),
        (("cache", "--url", "8080"), "expected a URL"),
        (("figures", "--only", "speed", "--serve", mock()), "'speed'"),
        (("plot", __file__, "--output", os.devnull), "figures --json"),
    ],
)
def test_mistakes_are_named(arguments, cause):
    status, output = bench(*arguments)
    assert status == 2
    assert cause in output
