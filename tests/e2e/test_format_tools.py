"""A toy packed by each format's own tool scores as the weights that the tool unpacks again."""

import os
import shutil
from types import SimpleNamespace

import pytest
from packed_checks import expect_scores_as_twin
from served import TOY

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


def modelopt_fp8(weight):
    modelopt_tensors()
    from modelopt.torch.export.quant_utils import QUANTIZATION_FP8, from_quantized_weight, to_quantized_weight

    scale = weight.abs().max() / 448
    codes = to_quantized_weight(weight, scale, QUANTIZATION_FP8)
    return {"weight": codes, "weight_scale": scale}, from_quantized_weight(codes, scale, QUANTIZATION_FP8, weight.dtype)


def with_compressed_tensors(weight, packing, preset, **changes):
    """For the schemes whose scales are each of one row. It packs bfloat16, as the releases were."""
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    compressor = BaseCompressor.get_value_from_registry(packing)
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    weight = weight.bfloat16()
    groups = weight.unflatten(-1, (-1, scheme.weights.group_size or weight.shape[1]))
    scale, zero_point = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
    parts = compressor.compress({"weight": weight, "weight_scale": scale, "weight_zero_point": zero_point}, scheme)
    # It can unpack zero points of up to eight rows only if they lie column by column.
    columns = {name: part.T.flatten().view(part.T.shape).T for name, part in parts.items() if "zero_point" in name}
    return parts, compressor.decompress(parts | columns, scheme)["weight"].float()


def compressed_tensors_fp8_by_row(weight):
    return with_compressed_tensors(weight, "float-quantized", "FP8_DYNAMIC")


def compressed_tensors_int4(weight):
    return with_compressed_tensors(weight, "pack-quantized", "W4A16", group_size=32)


def compressed_tensors_int4_with_zero_points(weight):
    return with_compressed_tensors(weight, "pack-quantized", "W4A16_ASYM", group_size=64)


def compressed_tensors_int6_with_zero_points(weight):
    return with_compressed_tensors(weight, "pack-quantized", "W4A16_ASYM", group_size=32, num_bits=6)


def compressed_tensors_mxfp4(weight):
    return with_compressed_tensors(weight, "mxfp4-pack-quantized", "MXFP4A16")


def modelopt_block_fp8(weight):
    blocks = {-2: 128, -1: 128}
    packed, scale = modelopt_tensors().FP8QTensor.quantize(weight, block_sizes=blocks)
    parts = {"weight": packed._quantized_data.contiguous(), "weight_scale_inv": scale}
    return parts, packed.dequantize(scale=scale, block_sizes=blocks).contiguous()


def in_whole_blocks(weight):
    """transformers and compressed-tensors take only whole blocks, and zeros change no block's scale."""
    return pytest.importorskip("torch").nn.functional.pad(weight, (0, -weight.shape[1] % 128, 0, -len(weight) % 128))


def cut_like(weight, padded):
    return padded[: weight.shape[0], : weight.shape[1]].contiguous()


def transformers_fp8(block):
    fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
    return fp8, SimpleNamespace(quantization_config=SimpleNamespace(weight_block_size=block, scale_fmt="float"))


def transformers_block_fp8(weight):
    fp8, quantizer = transformers_fp8((128, 128))
    codes, scale = fp8.Fp8Quantize(quantizer).convert({"x.weight": in_whole_blocks(weight)}).values()
    scale = scale.bfloat16()  # as in Qwen's release
    values = fp8.Fp8Dequantize(quantizer)._dequantize_one(codes, scale, weight.dtype)
    return {"weight": cut_like(weight, codes), "weight_scale_inv": scale}, cut_like(weight, values)


def compressed_tensors_block_fp8(weight):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors.naive_quantized.base import FloatQuantizationCompressor as Compressor
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = quantization.preset_name_to_scheme("FP8_BLOCK", ["Linear"])
    padded = in_whole_blocks(weight)
    blocks = padded.unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
    scale, _ = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights)
    parts = Compressor.compress({"weight": padded, "weight_scale": scale}, scheme)
    values = Compressor.decompress(parts, scheme)["weight"]
    return parts | {"weight": cut_like(weight, parts["weight"])}, cut_like(weight, values)


def pack_table_with_transformers(packed, unpacked):
    torch = pytest.importorskip("torch")
    fp8, quantizer = transformers_fp8(None)
    shards = sorted(name for name in packed if ".ngram_embedding.shard_" in name)
    whole = torch.cat([packed[name] for name in shards])
    codes, scale = fp8.Fp8Quantize(quantizer).convert({"x.weight": whole}).values()
    table = fp8.FP8Embedding(*whole.shape)
    table.weight.data, table.weight_scale.data = codes, scale.bfloat16().flatten()
    values = table(torch.arange(len(whole)))
    for name, stored, rows in zip(shards, codes.chunk(len(shards)), values.chunk(len(shards)), strict=True):
        packed[name], unpacked[name] = stored.clone(), rows.clone()
    packed[shards[0].replace("shard_0.weight", "weight_scale")] = table.weight_scale.data


def pack_table_as_mxfp8(packed, unpacked):
    for name in [name for name in packed if ".ngram_embedding.shard_" in name]:
        parts, unpacked[name] = with_compressed_tensors(packed[name], "mxfp8-quantized", "MXFP8A16")
        packed |= {name.removesuffix("weight") + part: value for part, value in parts.items()}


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


@pytest.mark.parametrize(
    "pack",
    [
        modelopt_nvfp4,
        modelopt_mxfp8,
        modelopt_fp8,
        modelopt_block_fp8,
        compressed_tensors_nvfp4,
        compressed_tensors_mxfp4,
        compressed_tensors_fp8_by_row,
        compressed_tensors_block_fp8,
        compressed_tensors_int4,
        compressed_tensors_int4_with_zero_points,
        compressed_tensors_int6_with_zero_points,
        transformers_block_fp8,
    ],
)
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
    if pack is transformers_block_fp8:
        pack_table_with_transformers(packed, unpacked)
    if pack is compressed_tensors_mxfp4:
        pack_table_as_mxfp8(packed, unpacked)

    for label, tensors in {"packed": packed, "unpacked": unpacked}.items():
        files.save_file(tensors, shutil.copytree(TOY, tmp_path / label) / "model.safetensors")
    expect_scores_as_twin(tmp_path / "packed", tmp_path / "unpacked")
