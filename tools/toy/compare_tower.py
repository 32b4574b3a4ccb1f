"""Compare a random tower of the published size with transformers on one GPU: its rows, and its time.

Usage: python compare_tower.py TOWER_BENCH

Our rows may lie twice as far from those of float32 as transformers' own do in bfloat16.
"""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from random import Random
from typing import Any

import torch
from safetensors.torch import save_file
from seeing import IMAGE_SETTINGS, drawing, randomize_tower
from transformers import AutoConfig, AutoModel, Qwen2VLImageProcessorPil

TOY = Path(__file__).resolve().parents[2] / "tests/models/seeing-qwen3.5"
PUBLISHED = {
    "depth": 27,
    "hidden_size": 1152,
    "num_heads": 16,
    "intermediate_size": 4304,
    "num_position_embeddings": 2304,
}
SETTINGS = {**IMAGE_SETTINGS, "size": {"shortest_edge": 65536, "longest_edge": 16777216}}


def write_model(folder: Path) -> Any:
    """The toy with a large tower, which is returned in float32."""
    shutil.copytree(TOY, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"] |= PUBLISHED
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(SETTINGS))
    with torch.device("cuda"):
        tower = AutoModel.from_config(AutoConfig.from_pretrained(folder).vision_config, dtype=torch.float32)
        randomize_tower(tower, 1)
    tensors = {f"model.visual.{name}": weight.bfloat16().cpu() for name, weight in tower.state_dict().items()}
    save_file(tensors, folder / "tower.safetensors")
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    index["weight_map"] |= dict.fromkeys(tensors, "tower.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return tower


def main(program: str, folder: Path) -> int:
    tower = write_model(folder)
    image = drawing((1920, 1088), Random(1))
    image.save(folder / "image.png")
    subprocess.run([program, folder, folder / "image.png", folder / "rows"], check=True)
    inputs = Qwen2VLImageProcessorPil(**SETTINGS)(images=[image], return_tensors="pt").to("cuda")
    want = tower(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output
    for weight in tower.parameters():
        weight.data = weight.data.bfloat16()
    seconds = []
    for _ in range(9):
        torch.cuda.synchronize()
        start = time.perf_counter()
        theirs = tower(inputs["pixel_values"].bfloat16(), inputs["image_grid_thw"]).pooler_output
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    print(f"transformers, {tower.config._attn_implementation}: {1000 * statistics.median(seconds):.2f} ms")
    ours = torch.frombuffer(bytearray((folder / "rows").read_bytes()), dtype=torch.bfloat16).cuda().view(want.shape)
    own, allowed = ((rows.float() - want).abs() for rows in (ours, theirs))
    for name, gaps in (("Lockstep", own), ("transformers", allowed)):
        print(f"{name} from float32: mean {gaps.mean():.4f}, worst {gaps.max():.4f}")
    return 0 if own.mean() <= 2 * allowed.mean() and own.max() <= 2 * allowed.max() else 1


if __name__ == "__main__":
    with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(sys.argv[1], Path(scratch)))
