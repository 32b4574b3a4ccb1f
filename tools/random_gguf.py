#!/usr/bin/env python3
"""Writes a GGUF file with Flash Next's widths and UD-Q4_K_XL's types, of random weights, to time servers on.

It has no MTP head, and a small n-gram table. A layer takes 1.7 GB. It needs the gguf package.
"""

import argparse
import math
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

WIDTH, STREAMS, RANK, VOCABULARY, EXPERT_WIDTH = 2560, 4, 320, 248320, 640
TABLE_HEADS, HEAD_ROWS = 16, 20011
ENDS = 256  # the token after the bytes
SIZES = {
    "embedding_length": WIDTH,
    "context_length": 262144,
    "attention.head_count": 24,
    "attention.head_count_kv": 2,
    "attention.key_length": 256,
    "attention.value_length": 256,
    "attention.indexer.head_count": 4,
    "attention.indexer.key_length": 128,
    "attention.indexer.top_k": 2048,
    "full_attention_interval": 4,
    "rope.dimension_count": 64,
    "expert_used_count": 10,
    "expert_feed_forward_length": EXPERT_WIDTH,
    "expert_shared_feed_forward_length": EXPERT_WIDTH,
    "ssm.group_count": 16,
    "ssm.time_step_rank": 48,
    "ssm.state_size": 128,
    "ssm.inner_size": 6144,
    "ssm.conv_kernel": 4,
    "hyper_connection.count": STREAMS,
    "hyper_connection.low_rank": RANK,
    "ple.ngram_size": 3,
    "ple.heads_per_ngram": TABLE_HEADS // 2,
    "ple.conv_kernel": 4,
    "ple.eos_token_id": ENDS,
    "embedding_length_per_layer_input": WIDTH // TABLE_HEADS,
}
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant: "
# A name, a shape, and a type or the value of all of a vector.
Tensor = tuple[str, tuple[int, ...], str | float]


def connection(prefix: str) -> Iterator[Tensor]:
    yield f"{prefix}_norm.weight", (STREAMS * WIDTH,), 1.0
    yield f"{prefix}_down.weight", (RANK, STREAMS * WIDTH), "Q8_0"
    yield f"{prefix}_up.weight", (STREAMS * WIDTH, RANK), "Q8_0"


def layer(index: int, experts: int) -> Iterator[Tensor]:
    for prefix in ("hc_attn", "hc_ffn"):
        yield from connection(prefix)
        yield f"{prefix}_inject.weight", (STREAMS, STREAMS * WIDTH), "Q8_0"
    dense = {"ffn_gate_shexp": EXPERT_WIDTH, "ffn_up_shexp": EXPERT_WIDTH}
    if index % 4 == 3:
        dense |= {"attn_q": 12288, "attn_k": 512, "attn_v": 512, "indexer.q_proj": 512, "indexer.k_proj": 128}
        norms = {"attn_q_norm": 256, "attn_k_norm": 256, "indexer.q_norm": 128, "indexer.k_norm": 128}
        yield "attn_output.weight", (WIDTH, 6144), "Q8_0"
    else:
        dense |= {"attn_qkv": 10240, "attn_gate": 6144, "ssm_alpha": 48, "ssm_beta": 48}
        norms = {"ssm_norm": 128}
        yield "ssm_a", (48,), -0.1
        yield "ssm_dt.bias", (48,), 0.0
        yield "ssm_conv1d.weight", (10240, 4), "F32"
        yield "ssm_out.weight", (WIDTH, 6144), "Q8_0"
    if index == 1:
        dense |= {"ple_key": STREAMS * WIDTH, "ple_value": WIDTH}
        norms |= {f"ple_norm_{part}": STREAMS * WIDTH for part in ("key", "query", "conv")}
        yield "ple_conv1d.weight", (STREAMS * WIDTH, 4), "F32"
    yield from ((f"{name}.weight", (rows, WIDTH), "Q8_0") for name, rows in dense.items())
    yield from ((f"{name}.weight", (size,), 1.0) for name, size in norms.items())
    yield "ffn_gate_inp.weight", (experts, WIDTH), "F32"
    yield "ffn_gate_inp_shexp.weight", (WIDTH,), "F32"
    yield "ffn_down_shexp.weight", (WIDTH, EXPERT_WIDTH), "Q8_0"
    yield "ffn_gate_exps.weight", (experts, EXPERT_WIDTH, WIDTH), "Q4_K"
    yield "ffn_up_exps.weight", (experts, EXPERT_WIDTH, WIDTH), "Q4_K"
    yield "ffn_down_exps.weight", (experts, WIDTH, EXPERT_WIDTH), "Q5_1"


def tensors(layers: int, experts: int) -> Iterator[Tensor]:
    yield "token_embd.weight", (VOCABULARY, WIDTH), "Q8_0"
    yield "output.weight", (VOCABULARY, WIDTH), "Q8_0"
    yield "per_layer_token_embd.weight", (TABLE_HEADS * HEAD_ROWS, WIDTH // TABLE_HEADS), "IQ4_NL"
    yield from connection("output_hc")
    for index in range(layers):
        yield from ((f"blk.{index}.{name}", shape, kind) for name, shape, kind in layer(index, experts))


@cache
def pool(kind: str) -> NDArray[np.uint8]:
    """Blocks of weights about 0.01 in size, around zero. Their count is prime, so no two rows are alike for long."""
    count = 1000003
    random = np.random.default_rng(0)
    if kind == "F32":
        return random.normal(0, 0.02, (count, 1)).astype(np.float32).view(np.uint8)
    blocks = random.integers(0, 256, (count, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1]), np.uint8)
    factors = {"Q8_0": [1.5e-4], "IQ4_NL": [1.5e-4], "Q5_1": [1e-3, -15.5e-3], "Q4_K": [4e-5, 7.5 * 4e-5]}[kind]
    blocks[:, : 2 * len(factors)] = np.array(factors, np.float16).view(np.uint8)
    if kind == "Q4_K":
        blocks[:, 4:16] = 0xFF
    return blocks


def write_keys(writer: Any, layers: int, experts: int) -> None:
    for key, size in (SIZES | {"block_count": layers, "expert_count": experts}).items():
        writer.add_uint32(f"qwen4exp.{key}", size)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e7)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_array("qwen4exp.attention.compress_ratios", [4 * (index % 4 == 3) for index in range(layers)])
    writer.add_array("qwen4exp.ple.layers", [1])
    hashing = {
        "layer_multipliers": [23703573157769, 20109073645365, 8052911324071],
        "head_vocab_sizes": [HEAD_ROWS] * TABLE_HEADS,
        "head_offsets": list(range(0, TABLE_HEADS * HEAD_ROWS, HEAD_ROWS)),
    }
    for key, values in hashing.items():
        writer.add_key_value(f"qwen4exp.ple.{key}", values, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)
    words = [*gguf.vocab.bytes_to_unicode().values(), "<|im_end|>", "aa"]
    words += [f"w{number}" for number in range(len(words), VOCABULARY)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen35")
    writer.add_token_list(words)
    writer.add_token_types([3 if number == ENDS else 1 for number in range(VOCABULARY)])
    writer.add_token_merges(["a a"])
    writer.add_eos_token_id(ENDS)
    writer.add_chat_template(TEMPLATE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--layers", type=int, choices=range(4, 49, 4), default=48)
    parser.add_argument("--experts", type=int, default=512)
    options = parser.parse_args()
    writer: Any = gguf.GGUFWriter(options.file, "qwen4exp")
    write_keys(writer, options.layers, options.experts)
    planned = list(tensors(options.layers, options.experts))
    sizes = []
    for name, shape, kind in planned:
        stored = gguf.GGMLQuantizationType[kind if isinstance(kind, str) else "F32"]
        columns, block_bytes = gguf.GGML_QUANT_SIZES[stored]
        sizes.append(math.prod(shape) // columns * block_bytes)
        writer.add_tensor_info(name, shape, np.dtype(np.float32), sizes[-1], stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(1)
    for (_, shape, kind), size in zip(planned, sizes, strict=True):
        if isinstance(kind, float):
            writer.write_tensor_data(np.full(shape, kind, np.float32))
        else:
            writer.write_tensor_data(np.resize(np.roll(pool(kind), random.integers(1 << 20), axis=0), size))
    writer.close()


if __name__ == "__main__":
    main()
