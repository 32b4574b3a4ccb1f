"""Print what exllamav3 decodes from random matrices of every width and codebook, as tests/e2e/exl3_golden.json.

Usage: python exl3_golden.py WHEEL

It needs a GPU, nvcc and PyTorch. Of the package's extension it builds only the file that decodes.
"""

import hashlib
import importlib
import json
import sys
import tempfile
import zipfile
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock

import numpy as np
import torch
from torch.utils.cpp_extension import load_inline

INPUTS, OUTPUTS = 256, 128
CASES: list[tuple[str, float]] = [(book, bits) for book in ("3inst", "mcg", "mul1") for bits in range(1, 9)]
CASES += [("mul1", bits) for bits in (1.5, 2.5, 3.5)]


def import_linear(package: Path) -> Any:
    """The package's own start would build all of its extension, and import what that needs."""
    sources = package / "exllamav3_ext"
    extension = load_inline(
        "exl3_reconstruct",
        "void reconstruct(at::Tensor, at::Tensor, float, bool, bool);",
        '#include "quant/reconstruct.cu"',
        functions=["reconstruct"],
        extra_include_paths=[str(sources)],
        extra_cuda_cflags=["--split-compile=0"],
        build_directory=str(package.parent),
    )
    for folder in ("", "model", "modules", "modules/quant", "modules/quant/exl3_lib", "util"):
        module = ModuleType(".".join(("exllamav3", *Path(folder).parts)))
        module.__path__ = [str(package / folder)]
        sys.modules[module.__name__] = module
    for name in ("model.config", "util.backend", "util.memory", "util.profile_opt", "util.progress", "util.tensor"):
        sys.modules[f"exllamav3.{name}"] = MagicMock()
    sys.modules["exllamav3.ext"] = MagicMock(exllamav3_ext=MagicMock(reconstruct=extension.reconstruct))
    return importlib.import_module("exllamav3.modules.quant.exl3").LinearEXL3


def decoded(linear: Any, book: str, bits: float) -> list[float]:
    """Every 17th weight of every 67th input. Each of them depends on 64 whole tiles."""
    words = np.frombuffer(hashlib.shake_128(f"{book} {bits}".encode()).digest(1 << 16), np.int16)
    trellis = words[: int(INPUTS * OUTPUTS * bits) // 16].reshape(INPUTS // 16, OUTPUTS // 16, -1)
    scales = torch.tensor((words[-INPUTS - OUTPUTS :] / 32768).astype(np.float16), device="cuda")
    tensors = {"trellis": torch.tensor(trellis, device="cuda"), "suh": scales[:INPUTS], "svh": scales[INPUTS:]}
    marks = {} if book == "3inst" else {book: torch.zeros(1)}
    weights = linear(MagicMock(), INPUTS, OUTPUTS, **tensors, **marks).get_weight_tensor()
    return [round(weight, 4) for weight in weights[::67, ::17].flatten().tolist()]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(sys.argv[1]) as wheel:
        wheel.extractall(folder)
        linear = import_linear(Path(folder) / "exllamav3")
        lines = [f'"{book} {bits}": {json.dumps(decoded(linear, book, bits))}' for book, bits in CASES]
    print("{\n" + ",\n".join(lines) + "\n}")


if __name__ == "__main__":
    main()
