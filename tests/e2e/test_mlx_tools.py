"""Checkpoints that MLX itself has packed score as MLX unpacks them, and as its own models compute."""

import json
import os
import shutil

import pytest
from packed_checks import (
    expect_close,
    expect_equalities,
    expect_scores_as_twin,
    golden_text,
    import_mlx_lm,
    scores_of,
    served,
)
from served import DENSE_TOY, ROOT, TOY

pytestmark = pytest.mark.skipif(os.environ.get("LOCKSTEP_FULL") != "1", reason="it needs MLX; set LOCKSTEP_FULL=1")


@pytest.fixture
def mx():
    return pytest.importorskip("mlx.core")


def mlx_name(name):
    return "language_model." + name.replace("model.language_model.", "model.")


def pack_flash_next(mx, bits, group, dtype, norms_hold_one):
    """mlx-lm has no Flash Next, so the layout is ours. Returns the packed tensors, their values and the overrides."""
    packed, unpacked, overrides = {}, {}, {}

    def add_matrix(module, weight):
        fitting = max(size for size in (32, 64, 128) if size <= group and weight.shape[-1] % size == 0)
        settings = {"group_size": fitting, "bits": bits}
        # At 2 bits throughout, so small a model loses too much for most of its drafts to be accepted.
        if module.endswith("shared_expert_gate") or (bits == 2 and "mlp." not in module):
            settings["bits"] = 8
        if settings != {"group_size": group, "bits": bits}:
            overrides[mlx_name(module)] = settings
        codes, scales, biases = mx.quantize(weight.astype(dtype), **settings)
        parts = {"weight": codes, "scales": scales, "biases": biases}
        packed.update({mlx_name(f"{module}.{part}"): value for part, value in parts.items()})
        return mx.dequantize(codes, scales.astype(mx.float32), biases.astype(mx.float32), **settings)

    for name, tensor in mx.load(str(TOY / "model.safetensors")).items():
        module = name.rpartition(".")[0]
        stack = module.replace("experts", "switch_mlp")
        stored, unpacked[name] = None, tensor
        if name.endswith("experts.gate_up_proj"):
            gate, up = mx.split(tensor, 2, axis=1)
            halves = [add_matrix(f"{stack}.gate_proj", gate), add_matrix(f"{stack}.up_proj", up)]
            unpacked[name] = mx.concatenate(halves, axis=1)
        elif name.endswith("experts.down_proj"):
            unpacked[name] = add_matrix(f"{stack}.down_proj", tensor)
        elif tensor.ndim == 2 and not module.endswith("mlp.gate"):
            unpacked[name] = add_matrix(module, tensor)
        elif module.endswith("conv1d"):
            stored = tensor.moveaxis(2, 1)
        elif norms_hold_one and "norm" in name and not module.endswith("linear_attn.norm"):
            stored = tensor + 1
            unpacked[name] = stored.astype(mx.float32) - 1
        else:
            stored = tensor
        if stored is not None:
            packed[mlx_name(name)] = stored
    return packed, unpacked, overrides


@pytest.mark.parametrize(
    ("bits", "group", "dtype", "norms_hold_one"),
    [
        (2, 32, "bfloat16", True),
        (3, 32, "float16", False),
        (4, 32, "bfloat16", True),
        (5, 128, "float32", True),
        (6, 32, "bfloat16", False),
        (8, 64, "float16", True),
    ],
)
def test_a_packed_toy_scores_as_mlx_unpacks_it(tmp_path, mx, bits, group, dtype, norms_hold_one):
    packed, unpacked, overrides = pack_flash_next(mx, bits, group, getattr(mx, dtype), norms_hold_one)
    for label, tensors in {"packed": packed, "unpacked": unpacked}.items():
        mx.save_safetensors(str(shutil.copytree(TOY, tmp_path / label) / "model.safetensors"), tensors)
    quantization = {"group_size": group, "bits": bits, "mode": "affine"} | overrides
    config = json.loads((TOY / "config.json").read_text()) | {"quantization": quantization}
    (tmp_path / "packed" / "config.json").write_text(json.dumps(config))
    expect_scores_as_twin(tmp_path / "packed", tmp_path / "unpacked")


def scores_of_mlx(mx, folder, ids):
    """mlx-lm's own forward pass, in float32."""
    tools = import_mlx_lm().utils
    model, _ = tools.load_model(folder)
    model.set_dtype(mx.float32)
    logits = tools.dequantize_model(model)(mx.array([ids]))[0, :-1]
    chosen = mx.take_along_axis(logits, mx.array(ids[1:])[:, None], axis=1)[:, 0]
    return (chosen - mx.logsumexp(logits, axis=1)).tolist()


def convert_and_compare(mx, source, folder, ids, limit, **options):
    import_mlx_lm().convert(str(source), str(folder), quantize=True, **options)
    with served(folder) as server:
        expect_close(scores_of(server, ids), scores_of_mlx(mx, folder, ids), limit)


@pytest.mark.parametrize("options", [{"q_bits": 4}, {"quant_predicate": "mixed_3_6", "q_group_size": 32}], ids=str)
def test_qwen3_5_converted_by_mlx_lm_scores_as_in_mlx_lm(tmp_path, mx, options):
    convert_and_compare(mx, DENSE_TOY, tmp_path / "model", *golden_text(DENSE_TOY), **options)
    expect_equalities(tmp_path / "model")


def test_qwen3_5_moe_converted_by_mlx_lm_scores_as_in_mlx_lm(tmp_path, mx):
    toy = ROOT / "tests/models/tiny-qwen3.5-moe"
    source = shutil.copytree(toy, tmp_path / "source")
    # mlx-lm takes only the layout of the releases, with a text model inside a multimodal one, and no layer_types.
    text_config = json.loads((toy / "config.json").read_text()) | {"full_attention_interval": 2}
    (source / "config.json").write_text(json.dumps({"model_type": "qwen3_5_moe", "text_config": text_config}))
    convert_and_compare(mx, source, tmp_path / "model", *golden_text(toy), q_bits=5, q_group_size=32)


def test_real_weights_converted_by_mlx_lm_score_as_in_mlx_lm(tmp_path, mx):
    golden = json.loads((ROOT / "tests/models/smollm2.golden.json").read_text())
    hub = pytest.importorskip("huggingface_hub")
    for name in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]:
        path = hub.hf_hub_download(golden["model"], name)
    convert_and_compare(mx, os.path.dirname(path), tmp_path / "model", golden["ids"], golden["limit"], q_bits=4)
