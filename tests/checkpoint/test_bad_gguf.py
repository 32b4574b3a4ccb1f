"""GGUF files that are damaged, hostile or not served."""

import struct

import pytest
from checkpoint_files import TOYS, assert_refused, info, lockstep
from gguf_files import Blocks, converted, text

HUGE = 2**62


@pytest.fixture
def model():
    return converted(TOYS / "tiny-llama")


def start(tensors, keys):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


def one_tensor(sizes, kind=0, offset=0):
    return start(1, 0) + text("t") + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)


HOSTILE = {
    "does not start": b"<html>",
    "version": b"GGUF" + struct.pack(">I", 3),
    "tensors": start(HUGE, 0),
    "keys": start(0, HUGE),
    "bytes in a name": start(0, 1) + struct.pack("<Q", HUGE),
    "over 128 MiB": start(0, 1) + text("k") + struct.pack("<IQ", 8, HUGE),
    "items in k": start(0, 1) + text("k") + struct.pack("<IIQ", 9, 8, HUGE),
    "type 9": start(0, 1) + text("k") + struct.pack("<IIQ", 9, 9, 1),
    "twice": start(0, 2),
    "dimensions": one_tensor([1] * 5),
    "out of range": one_tensor([2**32, 2**32]),
    "past the end": one_tensor([32], offset=2**64 - 64),
    "multiple of 256": one_tensor([32], kind=12),
    "type 34 (TQ1_0)": one_tensor([256], kind=34),
    "tensor t: its type 137": one_tensor([256], kind=137),
    "overlaps": start(2, 0) + one_tensor([64])[24:] + one_tensor([64], offset=32)[24:],
}


@pytest.mark.parametrize("words", HOSTILE)
def test_a_hostile_header_before_a_hole_of_100_gb(tmp_path, words):
    with (tmp_path / "bad.gguf").open("wb") as file:
        file.write(HOSTILE[words])
        file.truncate(100 * 10**9)
    assert_refused(info(tmp_path / "bad.gguf"), "bad.gguf", words)


@pytest.mark.parametrize("kept", [0, 30, 3000, -40])
def test_a_file_that_is_cut_off(tmp_path, model, kept):
    (tmp_path / "cut.gguf").write_bytes(model.file()[:kept])
    assert_refused(info(tmp_path / "cut.gguf"), "cut.gguf", "cut off")


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("general.architecture", "gemma3", '"gemma3"'),
        ("general.architecture", "clip", "--mmproj"),
        ("general.alignment", 24, "power of two"),
        ("tokenizer.ggml.pre", "tekken", '"tekken"'),
        ("tokenizer.ggml.model", "llama", "byte-level"),
        ("tokenizer.ggml.token_type", [1], "one for each token"),
        ("tokenizer.ggml.merges", [b"\xff a"], "UTF-8"),
        ("prism.hadamard.block", 128, "rotated"),
        ("llama.block_count", HUGE, "llama.block_count"),
        ("llama.block_count", 1, "blk.1."),
        ("llama.block_count", 3, "layers.2."),
        ("llama.embedding_length", "wide", "llama.embedding_length"),
        ("llama.attention.head_count", [3, 6], "one integer"),
        ("llama.attention.head_count", 0, "llama.attention.head_count"),
        ("llama.expert_count", 8, "no experts"),
        ("llama.rope.scaling.type", "longrope", '"longrope"'),
        ("split.count", 2, "00001-of"),
    ],
)
def test_a_key(tmp_path, model, key, value, words):
    assert_refused(info(model.only(bool, **{key: value}).write(tmp_path / "bad.gguf")), words)


def test_a_tensor_that_the_model_has_no_use_for(tmp_path, model):
    model.tensors["blk.0.attn_q.bias"] = Blocks(0, (8,), bytes(32))
    assert_refused(info(model.write(tmp_path / "bad.gguf")), "blk.0.attn_q.bias")


def test_a_split_file_that_lacks_a_part(tmp_path, model):
    for name, data in list(model.files("toy", 3).items())[:2]:
        (tmp_path / name).write_bytes(data)
    assert_refused(info(tmp_path), "toy-00003-of-00003.gguf", "No such file")


def test_a_folder_of_several_is_listed(tmp_path, model):
    for name in ("toy-Q8_0.gguf", "toy-Q4_K_M.gguf", "mmproj-F16.gguf"):
        model.write(tmp_path / name)
    assert_refused(info(tmp_path), "several models", "Q4_K_M (", "Q8_0 (")


def test_what_needs_safetensors_says_so(tmp_path, model):
    path = model.write(tmp_path / "toy.gguf")
    assert_refused(lockstep("quantize", path, tmp_path / "out", "--format", "affine4", "--backend", "cpu"), "GGUF")
    assert_refused(info(TOYS / "tiny-llama", "--draft-model", path), "--draft-model", "GGUF")
