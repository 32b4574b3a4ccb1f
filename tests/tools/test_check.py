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


def test_cases_are_counted_over_all_reports(tmp_path):
    files = {
        "unit/a.xml": "<s><testcase/><testcase/><testcase><skipped/></testcase></s>",
        "contract/contract.txt": "rms_norm ok\n5 passed, 0 failed, 2 skipped\n",
    }
    assert run_helper("tally.py", tmp_path, files) == (0, "7 passed, 0 failed, 3 skipped\n")


def test_a_failed_stage_counts_once_if_it_reports_no_case(tmp_path):
    files = {
        "unit/a.xml": "<s><testcase><failure/></testcase><testcase><error/></testcase></s>",
        "unit/failed": "",
        "tidy/failed": "",
    }
    assert run_helper("tally.py", tmp_path, files) == (1, "0 passed, 3 failed, 0 skipped\n")
