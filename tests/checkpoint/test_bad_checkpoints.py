"""Each kind of damage gets one line that names it, and status 1."""

import json
import shutil
import struct

import pytest
from checkpoint_files import TOYS, assert_refused, info, lockstep, read_tensors, with_header, write_tensors

O_PROJ = "model.layers.1.self_attn.o_proj"  # [96, 384]
NGRAM = "model.layers.0.ple.ple_embedding."
ONE = ("F32", [], struct.pack("<f", 1))
NVFP4 = {f"{O_PROJ}.weight": ("U8", [96, 192], b""), f"{O_PROJ}.weight_scale_2": ONE}
COMPRESSED = NVFP4 | {f"{O_PROJ}.weight_scale.nvfp4_csf_fixed": ("U8", [6, 208], b"")}
EXCEPTIONS = f"{O_PROJ}.weight_scale.nvfp4_csf_exceptions"
FP8 = {f"{O_PROJ}.weight": ("F8_E4M3", [96, 384], b"")}
GROUPS = ("BF16", [96, 6], b"")
AFFINE = {f"{O_PROJ}.weight": ("U32", [96, 36], b""), f"{O_PROJ}.scales": GROUPS, f"{O_PROJ}.biases": GROUPS}
PACKED = {f"{O_PROJ}.weight": None, f"{O_PROJ}.weight_packed": ("I32", [96, 48], b""), f"{O_PROJ}.weight_scale": GROUPS}
GPTQ = {
    f"{O_PROJ}.weight": None,
    f"{O_PROJ}.qweight": ("I32", [48, 96], b""),
    f"{O_PROJ}.scales": ("F16", [3, 96], b""),
    f"{O_PROJ}.qzeros": ("I32", [3, 12], b""),
}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(TOYS / "tiny-flash-next", tmp_path / "model")


def change_tensors(folder, changes):
    tensors = read_tensors(folder / "model.safetensors") | changes
    write_tensors(folder / "model.safetensors", {name: tensor for name, tensor in tensors.items() if tensor})


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_file(folder, name):
    (folder / name).unlink()
    assert_refused(info(folder), name)


def one_tensor(**entry):
    return with_header({"x": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | entry}) + bytes(8)


def index_of(shard):
    return json.dumps({"weight_map": {"x": shard}}).encode()


BAD_FILES = {
    "empty shard": ("model.safetensors", b"", "cut off"),
    "header past the end": ("model.safetensors", struct.pack("<Q", 500) + b"{}", "cut off"),
    "huge header": ("model.safetensors", b"\xff" * 16, "not a safetensors file"),
    "header of text": ("model.safetensors", struct.pack("<Q", 3) + b"abc", "not valid JSON"),
    "header of a list": ("model.safetensors", with_header([]), "expected a JSON object"),
    "entry of a number": ("model.safetensors", with_header({"x": 3}), "tensor x"),
    "offsets past the end": ("model.safetensors", one_tensor(data_offsets=[8, 16]), "cut off: tensor x"),
    "falling offsets": ("model.safetensors", one_tensor(data_offsets=[8, 0]), "tensor x"),
    "negative size": ("model.safetensors", one_tensor(shape=[-1, -2]), "tensor x"),
    "size that wraps": ("model.safetensors", one_tensor(shape=[2**62 + 2]), "does not match"),
    "unknown type": ("model.safetensors", one_tensor(dtype="F3"), "unknown dtype F3"),
    "lfs pointer": ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "gguf": ("model.safetensors", b"GGUF" + bytes(20), "GGUF"),
    "shard above": ("model.safetensors.index.json", index_of("../model/model.safetensors"), "inside"),
    "absolute shard": ("model.safetensors.index.json", index_of("/model.safetensors"), "inside"),
    "absent shard": ("model.safetensors.index.json", index_of("second.safetensors"), "second.safetensors"),
    "index is wrong": ("model.safetensors.index.json", index_of("model.safetensors"), "tensor x: missing"),
    "shard of a number": ("model.safetensors.index.json", index_of(3), "weight_map.x"),
    "deep index": ("model.safetensors.index.json", b"[" * 200_000 + b"]" * 200_000, "index.json: not valid JSON"),
    "no weight map": ("model.safetensors.index.json", b"{}", "weight_map"),
    "cut config": ("config.json", b'{"model_type": ', "config.json: not valid JSON"),
    "deep config": ("config.json", b'{"model_type":' + b"[" * 200_000 + b"]" * 200_000 + b"}", "model_type"),
    "huge number": ("config.json", b'{"vocab_size": 1e999}', "out of range"),
    "temperature": ("generation_config.json", b'{"temperature": "warm"}', "generation_config.json: temperature"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file(folder, case):
    name, contents, words = BAD_FILES[case]
    (folder / name).write_bytes(contents)
    assert_refused(info(folder), words)


def test_a_cut_off_shard_stops_the_server_too(folder):
    shard = folder / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    assert_refused(lockstep("serve", folder, "--backend", "cpu", "--port", 0), "model.safetensors is cut off")


BAD_TENSORS = {
    "missing": ({f"{O_PROJ}.weight": None}, f"{O_PROJ}.weight: missing"),
    "missing from the head": ({"mtp.fc_hidden.weight": None}, "mtp.fc_hidden.weight: missing"),
    "transposed": ({f"{O_PROJ}.weight": ("BF16", [384, 96], b"")}, "expected the shape [96, 384], found [384, 96]"),
    "integers": ({f"{O_PROJ}.weight": ("I64", [96, 384], b"")}, "found I64"),
    "left over": ({f"{O_PROJ}.bias": ("BF16", [96], b"")}, f"{O_PROJ}.bias: not part of the model"),
    "name with a line break": ({"a\nb": ONE}, "not part of the model"),
    "no scales": (NVFP4, f"{O_PROJ}.weight_scale: missing"),
    "no exceptions": (COMPRESSED, f"{EXCEPTIONS}: missing"),
    "exception past the end": (COMPRESSED | {EXCEPTIONS: ("U32", [1], struct.pack("<I", 96 * 24))}, "names scale 2304"),
    "global scale of nan": (
        COMPRESSED | {EXCEPTIONS: ("U32", [0], b""), f"{O_PROJ}.weight_scale_2": ("F32", [], b"\xff" * 4)},
        "finite",
    ),
    "fp8 blocks of 64": (FP8 | {f"{O_PROJ}.weight_scale_inv": ("F32", [2, 6], b"")}, "[1, 3], found [2, 6]"),
    "fp8 by column": (FP8 | {f"{O_PROJ}.weight_scale": ("F32", [1, 384], b"")}, "one for each row, or a scale"),
    "scales in blocks of 32 x 2": (NVFP4 | {f"{O_PROJ}.weight_scale.csf32_codes": ("U8", [1152], b"")}, "csf_32x2_v1"),
    "mxfp4 groups of 16": (
        PACKED | {f"{O_PROJ}.weight_packed": ("U8", [96, 192], b""), f"{O_PROJ}.weight_scale": ("U8", [96, 24], b"")},
        "expected the shape [96, 12]",
    ),
    "int4 with a short last group": (PACKED | {f"{O_PROJ}.weight_scale": ("BF16", [96, 2], b"")}, "in whole groups"),
    "int4 of another shape": (
        PACKED | {f"{O_PROJ}.weight_shape": ("I64", [2], struct.pack("<2q", 96, 380))},
        "[96, 384]",
    ),
    "int4 in activation order": (PACKED | {f"{O_PROJ}.weight_g_idx": ("I32", [384], b"")}, "activation order"),
    "int4 with loose zero points": (PACKED | {f"{O_PROJ}.weight_zero_point": ("I32", [96, 6], b"")}, "shape [12, 6]"),
    "gptq that the config is silent on": (GPTQ, "config.json must say how it is packed"),
    "fused fp8 with gate and up in one block": (
        {"model.layers.0.mlp.experts.gate_up_proj": ("F8_E4M3", [5, 64, 96], b"")},
        "multiple of 128 rows",
    ),
    "affine of 7 bits": (AFFINE | {f"{O_PROJ}.weight": ("U32", [96, 84], b"")}, "6 or 8 bits a row, found the shape"),
    "affine groups of 16": (AFFINE | {f"{O_PROJ}.scales": ("BF16", [96, 24], b"")}, "each 32, 64 or 128"),
    "affine of too few rows": (AFFINE | {f"{O_PROJ}.weight": ("U32", [95, 36], b"")}, "expected the shape [96, 36]"),
    "no biases": (AFFINE | {f"{O_PROJ}.biases": None}, f"{O_PROJ}.biases: missing"),
    "biases of another type": (AFFINE | {f"{O_PROJ}.biases": ("F32", [96, 6], b"")}, "expected BF16, found F32"),
    "mlx mxfp4": (AFFINE | {f"{O_PROJ}.scales": ("U8", [96, 12], b"")}, "mxfp4"),
    "under two names": ({"language_model.lm_head.weight": ONE}, "lm_head.weight: the checkpoint holds it twice"),
    "short table": ({f"{NGRAM}ngram_embedding.shard_1.weight": None}, "ngram_embedding shards hold"),
    "empty n-gram head": ({f"{NGRAM}ngram_heads_vocab_sizes": ("I64", [4], b"")}, "takes 0 rows"),
}


@pytest.mark.parametrize("case", BAD_TENSORS)
def test_a_bad_tensor(folder, case):
    changes, words = BAD_TENSORS[case]
    change_tensors(folder, changes)
    assert_refused(info(folder), words)


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("model_type", "gpt2", '"gpt2"'),
        ("hidden_size", None, "hidden_size"),
        ("hidden_size", "96", "hidden_size"),
        ("hidden_size", 2**40, "hidden_size"),
        ("hidden_size", 128, "embed_tokens"),
        ("num_attention_heads", 0, "num_attention_heads"),
        ("num_key_value_heads", 2, "a multiple of num_key_value_heads"),
        ("num_experts_per_tok", 6, "num_experts_per_tok"),
        ("num_hidden_layers", 3, "layer_types"),
        ("layer_types", ["linear_attention", "sliding_attention"], "sliding_attention"),
        ("ple_layer_ids", [3], "ple_layer_ids"),
        ("hidden_act", "gelu", "hidden_act"),
        ("rope_parameters", {"rope_type": "longrope"}, "longrope"),
        ("quantization_config", {"quant_method": "exl2"}, "exl2"),
        ("quantization_config", {"quantized_layers": {"a": {"weight_scale_encoding": "csf_32x2_v1"}}}, "csf_32x2_v1"),
        ("quantization_config", {"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ("quantization_config", {"quant_method": "awq", "version": "gemv"}, "gemv"),
        ("quantization_config", {"quant_method": "auto-round", "packing_format": "auto_round:fake"}, "auto_round:fake"),
        ("quantization_config", {"quant_method": "auto-round", "data_type": "mx_int"}, "mx_int"),
        ("quantization_config", {"quant_method": "auto-round", "rotation_config": {"block_size": 32}}, "rotated"),
        ("ple_storage", {"manifest": "table.json"}, "ple_storage"),
    ],
)
def test_a_bad_config(folder, key, value, words):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: value}))
    assert_refused(info(folder), words)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("./nowhere", "no such folder"),
        ("models/model.gguf", "no such file"),
        (TOYS / "tiny-llama" / "config.json", "name the folder"),
        ("synthetic:llama", "unknown synthetic model"),
        ("synthetic:flash-next-fp4,scale=nan", "scale"),
        ("synthetic:flash-next-fp4,layers=49", "layers"),
        ("synthetic:flash-next-fp4,depth=2", '"depth"'),
    ],
)
def test_a_bad_name(name, words):
    assert_refused(info(name), words)


def test_weights_that_outgrow_memory_are_refused_before_any_is_loaded(tmp_path):
    folder = shutil.copytree(TOYS / "tiny-llama", tmp_path / "model")
    path = folder / "config.json"
    width, tokens = 2**16, 2**24
    path.write_text(
        json.dumps(
            json.loads(path.read_text()) | {"hidden_size": width, "vocab_size": tokens, "intermediate_size": width}
        )
    )
    grown = {96: width, 300: tokens}
    tensors = read_tensors(folder / "model.safetensors")
    write_tensors(
        folder / "model.safetensors",
        {name: ("BF16", [grown.get(size, size) for size in shape], b"") for name, (_, shape, _) in tensors.items()},
    )
    assert_refused(lockstep("bench", folder, "--backend", "cpu"), "does not fit in memory", "2.0 TiB")


def test_ordinary_oddities_are_accepted(folder):
    path = folder / "config.json"
    config = json.loads(path.read_text()) | {"quantization_config": {"quant_method": "modelopt", "ignore": [O_PROJ]}}
    path.write_bytes(b"\xef\xbb\xbf" + json.dumps(config, indent=1).replace("\n", "\r\n").encode())
    change_tensors(
        folder, COMPRESSED | {EXCEPTIONS: ("U32", [0], b""), f"{O_PROJ}.input_scale": ONE, "model.visual.x": ONE}
    )
    index = {"weight_map": dict.fromkeys(read_tensors(folder / "model.safetensors"), "model.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1), "utf-8-sig", newline="\r\n")
    result = info(f"{folder}/")
    assert result.returncode == 0, result.stderr
    assert result.stdout.split()[:2] == ["model", "model"]
    assert "NVFP4" in result.stdout


@pytest.mark.parametrize("means", [(0, 1), (0.4, 0.4), (0.6, 0.6), (2, 2), (-1, -1)])
def test_mlx_norms_that_fit_neither_reading_are_refused(folder, means):
    norms = {
        f"model.layers.{layer}.attn_hyper_connection.hc_norm.weight": ("F32", [384], struct.pack("<f", mean) * 384)
        for layer, mean in enumerate(means)
    }
    change_tensors(folder, norms)
    assert info(folder).returncode == 0
    change_tensors(folder, {"model.layers.0.linear_attn.conv1d.weight": ("BF16", [512, 4, 1], b"")})
    assert_refused(info(folder), "w or 1 + w")


def test_gptq_is_refused_only_if_its_columns_are_out_of_order(folder):
    path = folder / "config.json"
    quantization = {"quant_method": "gptq", "group_size": 128, "desc_act": True}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": quantization}))
    groups = [column // 128 for column in range(384)]
    change_tensors(folder, GPTQ | {f"{O_PROJ}.g_idx": ("I32", [384], struct.pack("<384i", *groups))})
    assert "affine" in info(folder).stdout
    groups[127], groups[128] = groups[128], groups[127]
    change_tensors(folder, {f"{O_PROJ}.g_idx": ("I32", [384], struct.pack("<384i", *groups))})
    assert_refused(info(folder), f"{O_PROJ}.g_idx", "desc_act")


def test_a_checkpoint_saved_without_its_head_is_accepted(folder):
    assert "with an MTP head" in info(folder).stdout
    change_tensors(
        folder, {name: None for name in read_tensors(folder / "model.safetensors") if name.startswith("mtp.")}
    )
    assert "no MTP head" in info(folder).stdout
