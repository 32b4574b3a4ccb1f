"""A toy packed by each format's own tool scores as the weights that the tool unpacks again."""

import json
import os
import shutil
import statistics

import pytest
from served import TOY, Server

pytestmark = pytest.mark.skipif(os.environ.get("LOCKSTEP_FULL") != "1", reason="it needs PyTorch; set LOCKSTEP_FULL=1")


def modelopt_tensors():
    torch = pytest.importorskip("torch")
    if not hasattr(torch.jit, "script"):  # PyTorch dropped it, and modelopt still decorates a function with it
        torch.jit.script = lambda function: function
    return pytest.importorskip("modelopt.torch.quantization.qtensor")


# Each returns a matrix's stored tensors, and its values.


def modelopt_nvfp4(weight):
    qtensor = modelopt_tensors()
    packed, scale, global_scale = qtensor.NVFP4QTensor.quantize(weight, 16)
    parts = {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": global_scale}
    return parts, packed.dequantize(scale=scale, double_scale=global_scale, block_sizes={-1: 16})


def modelopt_mxfp8(weight):
    qtensor = modelopt_tensors()
    packed, scale = qtensor.MXFP8QTensor.quantize(weight)
    return {"weight": packed._quantized_data, "weight_scale": scale}, packed.dequantize(scale=scale)


def compressed_tensors_nvfp4(weight):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors.nvfp4.base import NVFP4PackedCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = quantization.preset_name_to_scheme("NVFP4A16", ["Linear"])
    groups = weight.unflatten(-1, (-1, 16))
    global_scale = generate_gparam(weight.min(), weight.max())
    scale, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights, global_scale)
    parts = NVFP4PackedCompressor.compress(
        {"weight": weight, "weight_scale": scale, "weight_global_scale": global_scale}, scheme
    )
    return parts, NVFP4PackedCompressor.decompress(parts, scheme)["weight"]


def matrices_of(name, tensor):
    """The toy's quantizable matrices in one tensor, by module. Fused experts are taken apart."""
    module, _, last = name.rpartition(".")
    if last == "gate_up_proj":
        return {
            f"{module}.{index}.{part}_proj": half
            for index, expert in enumerate(tensor)
            for part, half in zip(["gate", "up"], expert.chunk(2), strict=True)
        }
    if last == "down_proj":
        return {f"{module}.{index}.down_proj": expert for index, expert in enumerate(tensor)}
    return {module: tensor} if "_proj" in module else {}


@pytest.mark.parametrize("pack", [modelopt_nvfp4, modelopt_mxfp8, compressed_tensors_nvfp4])
def test_a_packed_toy_scores_as_the_tool_unpacks_it(tmp_path, pack):
    files = pytest.importorskip("safetensors.torch")
    packed, unpacked = {}, {}
    for name, tensor in files.load_file(TOY / "model.safetensors").items():
        matrices = matrices_of(name, tensor)
        if not matrices:
            packed[name] = unpacked[name] = tensor
        for module, weight in matrices.items():
            parts, unpacked[f"{module}.weight"] = pack(weight.float())
            packed |= {f"{module}.{part}": value for part, value in parts.items()}

    golden = json.loads((TOY / "golden.json").read_text())["scores"][2]
    scores = []
    for label, tensors in {"packed": packed, "unpacked": unpacked}.items():
        folder = shutil.copytree(TOY, tmp_path / label)
        files.save_file(tensors, folder / "model.safetensors")
        with Server("--context", 1024, "--drafts", 3, "--confidence", 0, model=folder) as server:
            reply = server.complete(golden["ids"], echo=True, max_tokens=0, logprobs=1)
            scores.append(reply["choices"][0]["logprobs"]["token_logprobs"][1:])
            drafts = server.chat("Count from 1 to 30.")["speculative"]
            assert drafts["accepted"] > drafts["drafted"] / 2
    difference = statistics.fmean(abs(a - b) for a, b in zip(*scores, strict=True))
    print(f"mean difference {difference:.4f}, limit {golden['limit']}")
    assert difference <= golden["limit"]
