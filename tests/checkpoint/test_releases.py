"""The published releases' tensor lists, as sparse files with full-size headers."""

import json
import math
import os
import shutil
import struct
from pathlib import Path

import pytest
from checkpoint_files import ELEMENT_BYTES, TOYS, info, write_tensors

PUBLISHED = Path(os.environ.get("LOCKSTEP_PUBLISHED", "absent"))
LISTS = PUBLISHED.parent / "spec" / "tensors"
HEAD_ROWS = 20_000_000
CONTENTS = {
    "ngram_heads_vocab_sizes": struct.pack("<16q", *[HEAD_ROWS] * 16),
    "ngram_heads_offsets": struct.pack("<16q", *range(0, 16 * HEAD_ROWS, HEAD_ROWS)),
}
# A list names only the first expert. All 512 make 440,000 tensors, which is slow.
EXPERTS = 512 if os.environ.get("LOCKSTEP_FULL") == "1" else 10


def listed_tensors(release):
    """By name: the type and the shape. MLX's 2- and 3-bit releases differ from the 4-bit one in their rows' lengths."""
    if not LISTS.is_dir():
        pytest.skip("the releases' tensor lists are not beside LOCKSTEP_PUBLISHED")
    derived = release in ("mlx2", "mlx3")
    tensors = {}
    for line in (LISTS / f"{'mlx4' if derived else release}.tsv").read_text().splitlines()[1:]:
        name, dtype, text = line.split("\t")
        shape = [max(size, 0) for size in json.loads(text)]
        if name.endswith(("mlp.gate.weight", "experts.gate_up_proj", "experts.down_proj")) or "switch_mlp" in name:
            shape[0] = EXPERTS
        if derived and dtype == "U32":
            shape[-1] = shape[-1] * int(release[-1]) // 4
        for expert in range(EXPERTS if ".experts.0." in name else 1):
            tensors[name.replace(".experts.0.", f".experts.{expert}.")] = (dtype, shape)
    return tensors


def make_release(folder, tensors, config):
    shards = [{} for _ in range(4)]
    for index, (name, (dtype, shape)) in enumerate(tensors.items()):
        shards[index % 4][name] = (dtype, shape, CONTENTS.get(name.split(".")[-1]))
    weight_map = {}
    for index, tensors in enumerate(shards):
        write_tensors(folder / "tensors" / f"{index}.safetensors", tensors)
        weight_map |= dict.fromkeys(tensors, f"tensors/{index}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(TOYS / "tiny-llama" / "tokenizer.json", folder)
    return folder


def facts(model):
    result = info(model)
    assert result.returncode == 0, result.stderr
    return {line[:14].strip(): line[14:] for line in result.stdout.splitlines()}


def release_facts(folder, release):
    tensors = listed_tensors(release)
    own = LISTS / ("mlx6.config.json" if release.startswith("mlx") else f"{release}.config.json")
    config = json.loads((own if own.exists() else PUBLISHED / "flashnext.config.json").read_text())
    config["text_config"]["num_experts"] = EXPERTS
    if release.startswith("mlx"):
        config["quantization"]["bits"] = config["quantization_config"]["bits"] = int(release[-1])
    return tensors, facts(make_release(folder, tensors, config))


def held_bytes(name, dtype, shape):
    """What a tensor should take on the device: its stored size, but for the few that are expanded."""
    if "ple_embedding." in name or name.endswith("_exceptions"):
        return 0
    if name.endswith("pos_embed.weight"):
        return math.prod(shape) * 4
    if name.endswith("nvfp4_csf_fixed"):
        return shape[0] * (shape[1] - 16) * 2
    if name.endswith("weight_scale_inv"):
        return math.prod(shape) * 128 * ELEMENT_BYTES[dtype]
    if len(shape) == 2:  # the CPU backend holds whole panels of 32 outputs
        shape = [math.ceil(shape[0] / 32) * 32, shape[1]]
    if name.endswith((".scales", ".biases")):  # and the scales of whole chunks of four groups
        shape = [*shape[:-1], math.ceil(shape[-1] / 4) * 4]
    return math.prod(shape) * (4 if len(shape) == 1 or "conv1d" in name else ELEMENT_BYTES[dtype])


def gibibytes(size):
    return f"{size / 2**30:.1f} GiB"


@pytest.mark.parametrize(
    ("release", "formats"),
    [
        ("bf16", {"BF16"}),
        ("fp8", {"BF16", "block FP8"}),
        ("nvfp4", {"BF16", "NVFP4", "block FP8"}),
        ("fp4local", {"BF16", "NVFP4", "MXFP8"}),
        *[(f"mlx{bits}", {"BF16", "affine"}) for bits in (2, 3, 4, 6)],
    ],
)
def test_a_release_is_accounted_for_and_planned(tmp_path, release, formats):
    tensors, found = release_facts(tmp_path, release)
    assert found["architecture"] == "qwen4_exp, 48 layers, with an MTP head"
    assert found.keys() & {"BF16", "F16", "F32", "NVFP4", "MXFP8", "block FP8", "affine"} == formats
    assert found["weights"] == gibibytes(sum(held_bytes(name, *tensor) for name, tensor in tensors.items()))
    table = sum(math.prod(shape) * ELEMENT_BYTES[dtype] for name, (dtype, shape) in tensors.items() if ".shard" in name)
    assert found["n-gram table"] == f"{gibibytes(table)}, on the host"
    # No format changes what a stream takes, and the synthetic checkpoint is FP4-Local's equal throughout.
    synthetic = facts(f"synthetic:flash-next-fp4,experts={EXPERTS}")
    same = ["vocabulary", "positions", "lanes", "pages"] + (["weights", *formats] if release == "fp4local" else [])
    assert {fact: found[fact] for fact in same} == {fact: synthetic[fact] for fact in same}


@pytest.mark.skipif(os.environ.get("LOCKSTEP_FULL") != "1", reason="it needs PyTorch; set LOCKSTEP_FULL=1")
@pytest.mark.parametrize("model", ["qwen3_5-0.8b", "qwen3_6-35b-a3b", "qwen3_8-27b"])
def test_a_relative_with_the_tensors_that_transformers_gives_it_is_accounted_for(tmp_path, model):
    path = PUBLISHED / f"{model}.config.json"
    if not path.exists():
        pytest.skip("LOCKSTEP_PUBLISHED does not hold its config")
    import torch
    import transformers

    config = json.loads(path.read_text())
    with torch.device("meta"):
        built = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.for_model(**config))
    tensors = {name: ("BF16", list(weight.shape)) for name, weight in built.named_parameters()}
    found = facts(make_release(tmp_path, tensors, config))
    assert found["weights"] == gibibytes(sum(held_bytes(name, *tensor) for name, tensor in tensors.items()))


def test_the_synthetic_checkpoint_keeps_to_its_memory():
    synthetic = facts("synthetic:flash-next-fp4")
    assert 71 <= float(synthetic["weights"].removesuffix(" GiB")) <= 73
    assert 3 <= float(synthetic["n-gram table"].removesuffix(" GiB, on the host")) <= 4
