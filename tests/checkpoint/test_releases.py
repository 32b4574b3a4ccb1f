"""The published releases' tensor lists, as sparse files with full-size headers."""

import json
import os
import shutil
import struct
from pathlib import Path

import pytest
from checkpoint_files import TOYS, assert_refused, info, write_tensors

PUBLISHED = Path(os.environ.get("LOCKSTEP_PUBLISHED", "absent"))
LISTS = PUBLISHED.parent / "spec" / "tensors"
HEAD_ROWS = 20_000_000
CONTENTS = {
    "ngram_heads_vocab_sizes": struct.pack("<16q", *[HEAD_ROWS] * 16),
    "ngram_heads_offsets": struct.pack("<16q", *range(0, 16 * HEAD_ROWS, HEAD_ROWS)),
}
# A list names only the first expert. All 512 make 440,000 tensors, which is slow.
EXPERTS = 512 if os.environ.get("LOCKSTEP_FULL") == "1" else 10


def make_release(folder, release, config_path):
    if not LISTS.is_dir():
        pytest.skip("the releases' tensor lists are not beside LOCKSTEP_PUBLISHED")
    shards = [{} for _ in range(4)]
    for index, line in enumerate((LISTS / f"{release}.tsv").read_text().splitlines()[1:]):
        name, dtype, text = line.split("\t")
        shape = [max(size, 0) for size in json.loads(text)]
        if name.endswith(("mlp.gate.weight", "experts.gate_up_proj", "experts.down_proj")):
            shape[0] = EXPERTS
        for expert in range(EXPERTS if ".experts.0." in name else 1):
            shards[index % 4][name.replace(".experts.0.", f".experts.{expert}.")] = (
                dtype,
                shape,
                CONTENTS.get(name.split(".")[-1]),
            )
    weight_map = {}
    for index, tensors in enumerate(shards):
        write_tensors(folder / "tensors" / f"{index}.safetensors", tensors)
        weight_map |= dict.fromkeys(tensors, f"tensors/{index}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    config = json.loads(config_path.read_text())
    config["text_config"]["num_experts"] = EXPERTS
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(TOYS / "tiny-llama" / "tokenizer.json", folder)
    return folder


def facts(model):
    result = info(model)
    assert result.returncode == 0, result.stderr
    return {line[:14].strip(): line[14:] for line in result.stdout.splitlines()}


def test_fp4_local_is_accounted_for_and_the_synthetic_checkpoint_has_its_sizes(tmp_path):
    release = facts(make_release(tmp_path, "fp4local", LISTS / "fp4local.config.json"))
    assert release["n-gram table"] == "26.8 GiB, on the host"
    synthetic = facts(f"synthetic:flash-next-fp4,experts={EXPERTS}")
    for fact in ["architecture", "vocabulary", "positions", "weights", "NVFP4", "MXFP8", "BF16", "lanes", "pages"]:
        assert synthetic[fact] == release[fact]


def test_bf16_is_accounted_for(tmp_path):
    release = facts(make_release(tmp_path, "bf16", PUBLISHED / "flashnext.config.json"))
    assert release["n-gram table"] == "95.4 GiB, on the host"


def test_nvfp4_is_accounted_for(tmp_path):
    release = facts(make_release(tmp_path, "nvfp4", PUBLISHED / "flashnext.config.json"))
    assert release["n-gram table"] == "47.7 GiB, on the host"


def test_a_trunk_of_block_fp8_is_refused_by_name(tmp_path):
    assert_refused(info(make_release(tmp_path, "fp8", PUBLISHED / "flashnext.config.json")), "block FP8")


def test_the_synthetic_checkpoint_keeps_to_its_memory():
    synthetic = facts("synthetic:flash-next-fp4")
    assert 71 <= float(synthetic["weights"].removesuffix(" GiB")) <= 73
    assert 3 <= float(synthetic["n-gram table"].removesuffix(" GiB, on the host")) <= 4
