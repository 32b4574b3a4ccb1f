"""A GPU that cannot be used is never passed over in silence, and `lockstep doctor` reports on the machine."""

import os
import re
import shutil
from pathlib import Path

import pytest
from served import BACKEND, BINARY, DENSE_TOY, TOY, run


def with_an_old_driver(*arguments, **variables):
    folder = Path(BINARY).parent / "fake_driver"
    return run([BINARY, *arguments], {"LD_LIBRARY_PATH": str(folder), "CUDA_VISIBLE_DEVICES": "0", **variables})


@pytest.mark.parametrize("flags", [[], ["--backend", "cuda"]])
def test_an_unusable_gpu_stops_the_program_with_a_remedy(flags):
    result = with_an_old_driver("generate", DENSE_TOY, "Hello", "--max-tokens", "1", *flags)
    assert (result.returncode, result.stdout) == (1, "")
    assert "NVIDIA GB10 (sm_121) cannot be used" in result.stderr
    assert "--backend cpu" in result.stderr


def test_the_cpu_can_be_asked_for():
    result = with_an_old_driver("info", DENSE_TOY, "--backend", "cpu")
    assert (result.returncode, result.stderr) == (0, "")


def test_a_hidden_gpu_is_left_alone_and_that_is_said():
    result = with_an_old_driver("info", DENSE_TOY, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0
    assert "CUDA_VISIBLE_DEVICES" in result.stderr


def report(result):
    lines = {}
    for line in result.stdout.splitlines():
        name, value = line.split(maxsplit=1)
        lines.setdefault(name, []).append(value)
    return lines


def test_doctor_describes_a_gpu_that_it_cannot_use():
    result = with_an_old_driver("doctor")
    lines = report(result)
    assert result.returncode == 1
    assert lines["GPU"] == ["NVIDIA GB10 (sm_121)"]
    assert lines["driver"][0].endswith("for CUDA up to 11.4")
    assert "--backend cpu" in lines["backend"][0]
    assert lines["result"][0].startswith("FAILED: backend,")


@pytest.mark.skipif(os.environ.get("LOCKSTEP_FULL") != "1", reason="runs the contract: set LOCKSTEP_FULL=1")
def test_doctor_checks_a_model():
    result = run([BINARY, "doctor", TOY, "--backend", BACKEND], {"LOCKSTEP_API_KEY": "sesame"})
    lines = report(result)
    assert result.returncode == 0, result.stdout
    assert re.fullmatch(r"cases and controls: [1-9]\d+ passed, 0 failed, [01] skipped", *lines["contract"])
    assert [row.split()[-1] for row in lines["verify"]] == ["equal"] * 6
    assert [re.search(r"with (\d) drafts.*floor", row)[1] for row in lines["round"]] == ["0", "3"]
    for private in ("sesame", str(TOY.parent)):
        assert private not in result.stdout + result.stderr


@pytest.mark.skipif(os.environ.get("LOCKSTEP_FULL") != "1", reason="runs the contract: set LOCKSTEP_FULL=1")
def test_doctor_reports_a_broken_model_without_its_path(tmp_path):
    model = tmp_path / "ada" / "model"
    shutil.copytree(DENSE_TOY, model, ignore=shutil.ignore_patterns("*.safetensors*"))
    result = run([BINARY, "doctor", model, "--backend", BACKEND], {"HOME": str(model.parent)})
    assert result.returncode == 1
    assert "MODEL has no weights" in report(result)["model"][0]
    assert str(tmp_path) not in result.stdout + result.stderr
