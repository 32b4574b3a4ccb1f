"""What `lockstep bench-load` reads and writes. Its times are not judged here."""

import os

import pytest
from served import TOY, command, run


def test_a_folder_is_read_and_loaded_cold_and_warm():
    result = run(command("bench-load", TOY))
    assert result.returncode == 0, result.stderr
    lines = [line.split() for line in result.stdout.splitlines()]
    cold, warm, memory = (words for words in lines if words[0] in ("cold", "warm", "peak"))
    mebibytes = sum(shard.stat().st_size for shard in TOY.rglob("*.safetensors")) / 2**20
    assert cold[:3] == ["cold", f"{mebibytes:.1f}", "MiB"]
    assert warm[:3] == ["warm", *cold[1:3]]
    assert memory[:3] == ["peak", "host", "memory:"]


def test_a_folder_that_holds_anything_is_not_written_to(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    result = run(command("bench-load", tmp_path, "--write", "synthetic:flash-next-fp4,layers=1,experts=10"))
    assert result.returncode == 1
    assert "exists already" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.skipif(os.environ.get("LOCKSTEP_FULL") != "1", reason="writes 3 GiB: set LOCKSTEP_FULL=1")
def test_a_written_synthetic_model_keeps_its_bits(tmp_path):
    result = run(command("bench-load", tmp_path / "files", "--write", "synthetic:flash-next-fp4,layers=2,experts=10"))
    assert result.returncode == 0, result.stderr
    assert result.stdout.endswith("7 scores from the files: equal\n")
