"""How the build chooses its GPU targets and its nvcc."""

import shutil
import subprocess
from pathlib import Path

import pytest

MODULE = Path(__file__).parents[2] / "cmake" / "cuda_toolkit.cmake"


def fake_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\nprintf '%s\\n' '{text}'\n")
    path.chmod(0o755)
    return path


def nvcc(folder, release):
    return fake_program(folder / "nvcc", f"Cuda compilation tools, release {release}, V{release}.1")


def choose(folder, targets="", compiler=""):
    script = folder / "choose.cmake"
    script.write_text(
        f'cmake_minimum_required(VERSION 3.22)\ninclude("{MODULE}")\nlockstep_gpu_targets(targets)\n'
        'lockstep_find_nvcc("${targets}")\nmessage("${targets} by ${CMAKE_CUDA_COMPILER}")\n'
    )
    flags = [f"-DLOCKSTEP_CUDA_ARCHITECTURES={targets}", f"-DCMAKE_CUDA_COMPILER={compiler}"]
    variables = {"PATH": f"{folder}/first:{folder}/second"}
    result = subprocess.run(
        [shutil.which("cmake"), *flags, "-P", script], env=variables, capture_output=True, text=True, check=False
    )
    return result.returncode, " ".join(result.stderr.split())


def test_an_old_nvcc_on_the_path_gives_way_to_one_that_knows_the_local_gpus(tmp_path):
    nvcc(tmp_path / "first", "12.0")
    newer = nvcc(tmp_path / "second", "12.9")
    fake_program(tmp_path / "first" / "nvidia-smi", "12.1\n6.1\n9.0\n12.1")
    assert choose(tmp_path) == (0, f"121;90a by {newer}")


@pytest.mark.parametrize(
    ("targets", "release", "need"),
    [
        ("86", "11.5", "sm_86 needs CUDA 12.0"),
        ("120", "12.6", "sm_120 needs CUDA 12.8"),
        ("all", "12.8", "sm_103 needs CUDA 12.9"),
    ],
)
def test_the_least_cuda_for_a_gpu_is_named(tmp_path, targets, release, need):
    status, text = choose(tmp_path, targets, nvcc(tmp_path, release))
    assert status == 1
    assert need in text
    assert f"is CUDA {release}" in text


def test_a_gpu_without_nvcc_is_warned_of(tmp_path):
    fake_program(tmp_path / "first" / "nvidia-smi", "8.9")
    status, text = choose(tmp_path, compiler=tmp_path / "absent")
    assert status == 0
    assert "no usable nvcc" in text


def test_a_target_that_the_kernels_cannot_have_is_refused(tmp_path):
    status, text = choose(tmp_path, "75")
    assert status == 1
    assert "found 75" in text
