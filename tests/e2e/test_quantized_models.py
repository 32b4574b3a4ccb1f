"""What `lockstep quantize` writes: served here, and read by each format's own tools."""

import json
import os
import statistics

import pytest
from packed_checks import import_mlx_lm
from served import DENSE_TOY, ROOT, TOY, Server, command, run
from test_format_tools import matrices_of, modelopt_tensors

heavy = pytest.mark.skipif(
    os.environ.get("LOCKSTEP_FULL") != "1", reason="it needs PyTorch or MLX; set LOCKSTEP_FULL=1"
)


def quantize(model, out, form, *flags):
    result = run(command("quantize", model, out, "--format", form, *flags))
    assert result.returncode == 0, result.stderr
    return {line[:14].strip(): line[14:] for line in result.stdout.splitlines()}


def scores(server, prompt):
    return server.complete(prompt, echo=True, max_tokens=0, logprobs=1)["choices"][0]["logprobs"]["token_logprobs"][1:]


def mean_difference(ours, theirs):
    return statistics.fmean(abs(a - b) for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("form", ["nvfp4", "mxfp8", "affine4", "affine8"])
@pytest.mark.parametrize("toy", [TOY, DENSE_TOY], ids=lambda toy: toy.name)
def test_a_quantized_toy_still_counts_and_drafts_and_its_loss_is_as_served(tmp_path, toy, form):
    text = "Ada went to the market and bought 12 apples. What is 12 + 7? The sum is 19."
    (tmp_path / "text").write_text(text)
    lines = quantize(toy, tmp_path / "out", form, "--loss-text", tmp_path / "text")
    flags = ["--context", 1024, "--drafts", 3, "--confidence", 0]
    with Server(*flags, model=toy) as original, Server(*flags, model=tmp_path / "out") as quantized:
        before, after = scores(original, text), scores(quantized, text)
        replies = [server.chat("Count from 1 to 30.", temperature=0) for server in (original, quantized)]
    assert float(lines["loss"].split()[0]) == pytest.approx(
        statistics.fmean(before) - statistics.fmean(after), abs=1e-4
    )
    assert float(lines["difference"].split()[0]) == pytest.approx(mean_difference(before, after), abs=1e-4)
    assert replies[1]["choices"][0]["message"]["content"] == replies[0]["choices"][0]["message"]["content"]
    assert replies[1]["speculative"]["accepted"] > replies[1]["speculative"]["drafted"] / 2


def source_matrices():
    pytest.importorskip("torch").set_num_threads(1)
    tensors = pytest.importorskip("safetensors.torch").load_file(TOY / "model.safetensors")
    matrices = {
        module: weight for name, tensor in tensors.items() for module, weight in matrices_of(name, tensor).items()
    }
    return {module: weight.float() for module, weight in matrices.items() if ".ple." not in module}


@heavy
def test_modelopt_unpacks_our_nvfp4_and_it_is_closer_than_its_own(tmp_path):
    qtensor = modelopt_tensors().NVFP4QTensor
    quantize(TOY, tmp_path / "out", "nvfp4", "--no-loss")
    ours = pytest.importorskip("safetensors.torch").load_file(tmp_path / "out" / "model.safetensors")
    for module, weight in source_matrices().items():
        packed = qtensor(weight.shape, weight.dtype, ours[f"{module}.weight"])
        errors = [
            (codes.dequantize(scale=scale, double_scale=global_scale, block_sizes={-1: 16}) - weight).square().sum()
            for codes, scale, global_scale in [
                (packed, ours[f"{module}.weight_scale"], ours[f"{module}.weight_scale_2"]),
                qtensor.quantize(weight, 16),
            ]
        ]
        assert errors[0] < errors[1], module


@heavy
def test_our_mxfp8_is_modelopts_byte_for_byte(tmp_path):
    qtensor = modelopt_tensors().MXFP8QTensor
    quantize(TOY, tmp_path / "out", "mxfp8", "--no-loss")
    ours = pytest.importorskip("safetensors.torch").load_file(tmp_path / "out" / "model.safetensors")
    for module, weight in source_matrices().items():
        packed, scale = qtensor.quantize(weight)
        assert ours[f"{module}.weight_scale"].equal(scale), module
        assert ours[f"{module}.weight"].view(scale.dtype).equal(packed._quantized_data.view(scale.dtype)), module


@heavy
@pytest.mark.parametrize("form", ["nvfp4", "mxfp8"])
def test_our_config_is_what_modelopt_makes_of_our_hf_quant_config(tmp_path, form):
    modelopt_tensors()
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format

    quantize(TOY, tmp_path / "out", form, "--no-loss")
    theirs = convert_hf_quant_config_format(json.loads((tmp_path / "out" / "hf_quant_config.json").read_text()))
    assert json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"] == theirs


@heavy
@pytest.mark.parametrize("bits", [4, 8])
def test_mlx_unpacks_our_affine_and_it_is_closer_than_its_own(tmp_path, bits):
    mx = pytest.importorskip("mlx.core")
    quantize(TOY, tmp_path / "out", f"affine{bits}", "--no-loss")
    ours = mx.load(str(tmp_path / "out" / "model.safetensors"))
    source = {}
    for key, weight in mx.load(str(TOY / "model.safetensors")).items():
        name = "language_model." + key.replace("model.language_model.", "model.").replace(".experts.", ".switch_mlp.")
        if name.endswith("gate_up_proj"):
            source[name.replace("gate_up", "gate")], source[name.replace("gate_up", "up")] = mx.split(weight, 2, axis=1)
        else:
            source[name.removesuffix(".weight")] = weight
    modules = [name.removesuffix(".scales") for name in ours if name.endswith(".scales")]
    assert set(modules) == {
        name for name, weight in source.items() if weight.ndim > 1 and not name.endswith(("conv1d", "mlp.gate"))
    }

    def error(module, codes, scales, biases):
        values = mx.dequantize(codes, scales.astype(mx.float32), biases.astype(mx.float32), group_size=32, bits=bits)
        return mx.square(values - source[module]).sum().item()

    found = [
        error(module, *(ours[f"{module}.{part}"] for part in ["weight", "scales", "biases"])) for module in modules
    ]
    its_own = [error(module, *mx.quantize(source[module], group_size=32, bits=bits)) for module in modules]
    assert sum(found) < sum(its_own)
    # Some matrices are four groups, where chance decides.
    assert all(a < 1.2 * b for a, b in zip(found, its_own, strict=True))


@heavy
@pytest.mark.parametrize("toy", ["qwen3.5", "tiny-qwen3.5-moe", "tiny-qwen3", "tiny-llama"])
def test_mlx_lm_loads_our_affine_and_scores_as_we_do(tmp_path, toy):
    mx = pytest.importorskip("mlx.core")
    load_model = import_mlx_lm().utils.load_model
    source = ROOT / "tests/models" / toy
    quantize(source, tmp_path / "out", "affine4", "--no-loss")
    golden = json.loads((source / "golden.json").read_text())["scores"][0]
    ids = golden["ids"][:64]
    with Server(model=tmp_path / "out") as server:
        ours = scores(server, ids)
    model, _ = load_model(tmp_path / "out")
    model.set_dtype(mx.float32)
    logits = model(mx.array([ids[:-1]]))[0]
    logprobs = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
    theirs = [logprobs[position, token].item() for position, token in enumerate(ids[1:])]
    print(f"mean difference {mean_difference(ours, theirs):.4f}, limit {golden['limit']}")
    assert mean_difference(ours, theirs) <= golden["limit"]
