"""Helpers for tests that hand the program checkpoints of their own making."""

import json
import math
import os
import struct
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TOYS = ROOT / "tests" / "models"
BINARY = os.environ.get("LOCKSTEP_BINARY", str(ROOT / "build" / "lockstep"))
ELEMENT_BYTES = {"BF16": 2, "F16": 2, "F32": 4, "F8_E4M3": 1, "U8": 1, "U32": 4, "I32": 4, "I64": 8}


def environment_with(variables):
    """It has no hub, unless `variables` name one."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    environment |= {"no_proxy": "*", "HF_HUB_OFFLINE": "0" if "HF_ENDPOINT" in variables else "1"}
    return environment | {name: str(value) for name, value in variables.items()}


def lockstep(*arguments, **variables):
    environment = environment_with(variables)
    return subprocess.run(
        [BINARY, *map(str, arguments)], env=environment, capture_output=True, text=True, timeout=120, check=False
    )


def info(model, *flags, **variables):
    return lockstep("info", model, "--backend", "cpu", *flags, **variables)


def assert_refused(result, *words):
    assert result.returncode == 1, result
    assert len(result.stderr.splitlines()) == 1, result.stderr
    for word in words:
        assert word in result.stderr


def read_tensors(path):
    """By name: the type, the shape and the bytes."""
    data = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", data)[0]
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    return {
        name: (t["dtype"], t["shape"], data[start + t["data_offsets"][0] : start + t["data_offsets"][1]])
        for name, t in header.items()
    }


def with_header(header):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text


def write_tensors(path, tensors):
    """A tensor with no bytes is left as a hole in the file, and reads as zeros."""
    header, end = {}, 0
    for name, (dtype, shape, _) in tensors.items():
        start, end = end, end + math.prod(shape) * ELEMENT_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        base = file.write(with_header(header))
        for name, (_, _, data) in tensors.items():
            if data:
                file.seek(base + header[name]["data_offsets"][0])
                file.write(data)
        file.truncate(base + end)
