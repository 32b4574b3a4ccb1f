"""Makes an EXL3 pack of a toy from random bits, and its twin with the weights that those stand for."""

import json
import re
import shutil

import numpy as np
from gguf_files import values_of
from safetensors.numpy import save_file

MULTIPLIERS = {"mul1": 0x83DCD12D, "mcg": 0xCBAC1FED}
PACKED = r"(_proj|in_proj_qkv|in_proj_z|lm_head|fc_embedding|fc_hidden|\.fc|linear_fc\d|attn\.proj)\.weight$"
WIDTHS = [(bits, "mul1") for bits in (1.5, 2, 2.5, 3, 3.5, 4, 5, 6, 8)] + [(1, "mcg"), (7, "3inst"), (4, "3inst")]
PLACES = np.arange(128)
TURN = (-1.0) ** np.bitwise_count(PLACES[:, None] & PLACES) / 128**0.5


def codebook(name):
    states = np.arange(65536, dtype=np.uint32)
    if name == "mul1":
        sums = (states * np.uint32(MULTIPLIERS[name])).view(np.uint8).reshape(-1, 4).sum(1, dtype=np.int64)
        return ((887 * sums - 452608) / 131072).astype(np.float16)
    products = states * np.uint32(MULTIPLIERS[name]) if name == "mcg" else states * np.uint32(89226354) + 64248484
    return (products & 0x8FFF8FFF ^ 0x3B603B60).view(np.float16).reshape(-1, 2).sum(1, dtype=float).astype(np.float16)


def decode(trellis, book, input_scales, output_scales):
    bits = np.unpackbits(trellis.view(np.uint32).byteswap().view(np.uint8), axis=-1)
    places = np.arange(256)
    ends = (places + 1) * bits.shape[-1] // 256
    states = np.packbits(bits[..., ends[:, None] - np.arange(16, 0, -1)], axis=-1).astype(int) @ [256, 1]
    tiles = np.empty((*trellis.shape[:2], 16, 16))
    tiles[..., places // 32 + places // 4 % 2 * 8, places // 8 % 4 * 2 + places % 2 + places // 2 % 2 * 8] = book[
        states
    ]
    turned = tiles.transpose(1, 2, 0, 3).reshape(len(output_scales) // 128, 128, -1)
    weights = ((TURN @ turned).reshape(-1, 128) @ TURN).reshape(len(output_scales), -1)
    return weights * output_scales[:, None] * input_scales


def table_rows(rings, bits):
    """Without the bias of their head."""
    symbols = np.unpackbits(rings[:, 1:].copy().view(np.uint8), axis=-1, bitorder="little").reshape(
        len(rings), -1, bits
    )
    symbols = symbols.astype(int) @ (1 << np.arange(bits))
    states = sum(np.roll(symbols, back, axis=1) << back * bits for back in range(-(-16 // bits))) % 65536
    return codebook("mul1")[states].astype(np.float32) * rings[:, :1].copy().view(np.float16)


def one_by_one(tensors):
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        prefix, bank = name.rsplit(".", 1)
        parts = bank.removesuffix("_proj").split("_")
        for number, expert in enumerate(tensors.pop(name)):
            for part, values in zip(parts, np.split(expert, len(parts)), strict=True):
                tensors[f"{prefix}.{number}.{part}_proj.weight"] = values
    return tensors


def pack_matrices(twin, pack, random):
    books = {name: codebook(name) for name in ("mul1", "mcg", "3inst")}
    for index, name in enumerate(name for name in twin if re.search(PACKED, name) and ".ple." not in name):
        module, (rows, columns) = name.removesuffix(".weight"), pack.pop(name).shape
        bits, book = WIDTHS[index % len(WIDTHS)]
        sizes = [-(-size // 128) * 128 for size in (columns, rows)]
        trellis = random.integers(-32768, 32768, (sizes[0] // 16, sizes[1] // 16, int(16 * bits)), np.int16)
        signs = [random.choice([-1, 1], size) for size in sizes]
        scales = [(own * random.uniform(0.5, 1, len(own))).astype(np.float16) for own in signs]
        scales[1] *= twin[name].std()
        pack |= {f"{module}.trellis": trellis, f"{module}.suh": scales[0], f"{module}.svh": scales[1]}
        if book == "3inst":  # as old packs have it
            del pack[f"{module}.suh"]
            pack[f"{module}.su"] = np.packbits(signs[0] < 0, bitorder="little").view(np.int16)
            scales[0] = signs[0]
        else:
            pack[f"{module}.{book}"] = np.array(MULTIPLIERS[book], np.uint32).view(np.int32)
        if f"{module}.bias" in pack:
            pack[f"{module}.bias"] = np.pad(pack[f"{module}.bias"], (0, sizes[1] - rows), constant_values=9)
        twin[name] = decode(trellis, books[book], *scales)[:rows, :columns].astype(np.float32)


def pack_table(twin, pack, random, bits=5):
    """Returns the tensors that the index leaves out."""
    shards = sorted(name for name in twin if ".shard_" in name)
    if not shards:
        return {}
    prefix = shards[0].partition("ngram_embedding")[0]
    own = {"layer_multipliers": "layer_multipliers", "head_vocab_sizes": "ngram_heads_vocab_sizes"}
    table = {key: pack.pop(prefix + name) for key, name in (own | {"head_offsets": "ngram_heads_offsets"}).items()}
    rows, width = twin[shards[0]].shape
    table["head_bias"] = random.normal(0, 0.3, (len(table["head_offsets"]), width)).astype(np.float16)
    for index, name in enumerate(shards):
        rings = random.integers(-32768, 32768, (rows, 1 + width * bits // 16), np.int16)
        rings[:, 0] = (random.uniform(0.5, 1, rows) * pack.pop(name).std()).astype(np.float16).view(np.int16)
        heads = np.searchsorted(table["head_offsets"], index * rows + np.arange(rows), "right") - 1
        table[f"shard_{index}.trellis"] = rings
        twin[name] = table_rows(rings, bits) + table["head_bias"][heads]
    return {f"{prefix}ngram_embedding.{key}": values for key, values in table.items()}


def make_pack(toy, folder, matrices=True):
    """Returns the pack's folder and its twin's."""
    random = np.random.default_rng(0)
    twin = one_by_one(values_of(toy))
    pack = dict(twin)
    if matrices:
        pack_matrices(twin, pack, random)
    table = pack_table(twin, pack, random)
    for name, tensors in {"pack": pack, "twin": twin}.items():
        shutil.copytree(toy, folder / name, ignore=shutil.ignore_patterns("*.safetensors*"))
        save_file(
            {key: np.require(values, requirements="C") for key, values in tensors.items()},
            folder / name / "model-1.safetensors",
        )
        index = {"weight_map": dict.fromkeys(tensors, "model-1.safetensors")}
        (folder / name / "model.safetensors.index.json").write_text(json.dumps(index))
    save_file(table, folder / "pack" / "ngram_embedding.safetensors")
    config = json.loads((toy / "config.json").read_text()) | {"quantization_config": {"quant_method": "exl3"}}
    (folder / "pack" / "config.json").write_text(json.dumps(config))
    return folder / "pack", folder / "twin"
