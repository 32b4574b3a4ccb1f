"""The helpers of ./check must fail when they should."""

import subprocess
import sys
from pathlib import Path

import pytest

HELPERS = Path(__file__).parents[2] / "tools" / "check"


def run_helper(name, folder, files):
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    result = subprocess.run([sys.executable, HELPERS / name, folder], capture_output=True, text=True, check=False)
    return result.returncode, result.stdout


@pytest.mark.parametrize(
    ("path", "header", "reason"),
    [
        ("ops/a.h", '"models/model.h"', "ops may not include models"),
        ("ops/a.h", '"../engine/engine.h"', "ops may not include engine"),
        ("backends/cpu/a.cpp", '"backends/cuda/cuda.h"', "backends/cpu may not include backends/cuda"),
        ("engine/a.cpp", '"text/tokenizer/tokenizer.h"', "engine may not include text"),
        ("models/a.cpp", "<cuda_runtime.h>", "only backends/cuda may include it"),
        ("models/a.cpp", "<hwy/highway.h>", "only backends/cpu may include it"),
        ("misc/a.cpp", "<vector>", "not in the list of layers"),
    ],
)
def test_a_wrong_include_is_named(tmp_path, path, header, reason):
    status, output = run_helper("includes.py", tmp_path, {path: f"#include {header}\n"})
    assert status == 1
    assert path in output
    assert reason in output


def test_downward_includes_pass(tmp_path):
    files = {"server/a.cpp": '#include "engine/engine.h"\n', "backends/cuda/a.cu": "#include <cub/cub.cuh>\n"}
    assert run_helper("includes.py", tmp_path, files) == (0, "")


def test_cases_are_counted_over_all_reports_and_skips_are_listed(tmp_path):
    skip = '<testcase><skipped message="a_test.cpp:7&#x0A;it needs a GPU&#x0A;"/></testcase>'
    files = {
        "unit/a.xml": f"<s><testcase/><testcase/>{skip}{skip}</s>",
        "contract/contract.txt": "skip    limits: this build compiled no GPU code\n5 passed, 0 failed, 1 skipped\n",
    }
    lines = [
        "skipped 2: it needs a GPU",
        "skipped 1: limits: this build compiled no GPU code",
        "7 passed, 0 failed, 3 skipped",
    ]
    assert run_helper("tally.py", tmp_path, files) == (0, "\n".join(lines) + "\n")


@pytest.mark.parametrize(
    "case", ['<testcase><skipped message="chromium is not installed"/></testcase>', '<testcase status="notrun"/>']
)
def test_a_skip_that_nobody_expected_fails_the_run(tmp_path, case):
    status, output = run_helper("tally.py", tmp_path, {"pytest/a.xml": f"<s><testcase/>{case}</s>"})
    assert status == 1
    assert "expected_skips.txt does not list" in output
    assert output.endswith("1 passed, 1 failed, 0 skipped\n")


def test_a_failed_stage_counts_once_if_it_reports_no_case(tmp_path):
    files = {
        "unit/a.xml": "<s><testcase><failure/></testcase><testcase><error/></testcase></s>",
        "unit/failed": "",
        "tidy/failed": "",
    }
    assert run_helper("tally.py", tmp_path, files) == (1, "0 passed, 3 failed, 0 skipped\n")
