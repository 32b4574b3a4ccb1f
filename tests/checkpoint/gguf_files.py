"""Writes the toys as GGUF files. llama.cpp's own converter runs in test_llama_cpp.py, under --full."""

import json
import re
import struct
from dataclasses import dataclass

import gguf
import numpy as np
from checkpoint_files import read_tensors

ARCHITECTURES = {"llama": "llama", "qwen3": "qwen3", "qwen3_5": "qwen35", "qwen3_5_moe": "qwen35moe"}
SIZES = {
    "embedding_length": "hidden_size",
    "context_length": "max_position_embeddings",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "hyper_connection.count": "hc_count",
    "hyper_connection.low_rank": "hc_lowrank",
    "attention.indexer.head_count": "indexer_n_heads",
    "attention.indexer.key_length": "indexer_head_dim",
    "attention.indexer.top_k": "indexer_budget",
    "ple.ngram_size": "ngram_size",
    "ple.heads_per_ngram": "heads_per_ngram",
    "ple.conv_kernel": "ple_conv_kernel_size",
    "ple.eos_token_id": "eos_token_id",
}
# Each is tried in turn on what the earlier ones have made.
NAMES = r"""
^model\.(language_model\.)?  -
^layers\.  blk.
^mtp\.layers\.0\.  blk.HEAD.
^mtp\.pre_fc_norm_(e|h)\w+  blk.HEAD.nextn.\1norm
^mtp\.norm  blk.HEAD.nextn.shared_head_norm
^mtp\.fc\.  blk.HEAD.nextn.eh_proj.
^mtp\.hyper_connection_mixer\.  blk.HEAD.nextn.hc_head_
^hyper_connection_mixer\.  output_hc_
attn_hyper_connection\.  hc_attn_
mlp_hyper_connection\.  hc_ffn_
_(hc_|input_mix_weight_)(norm|down|up)  _\2
block_inject_weight  inject
^embed_tokens  token_embd
^lm_head  output
^norm  output_norm
input_layernorm  attn_norm
post_attention_layernorm  post_attention_norm
self_attn\.indexer\.(q|k)_layernorm  indexer.\1_norm
self_attn\.indexer\.  indexer.
self_attn\.o_proj  attn_output
self_attn\.(q|k|v)_proj  attn_\1
self_attn\.  attn_
linear_attn\.in_proj_qkv  attn_qkv
linear_attn\.in_proj_z  attn_gate
linear_attn\.in_proj_a  ssm_alpha
linear_attn\.in_proj_b  ssm_beta
linear_attn\.out_proj  ssm_out
linear_attn\.A_log  ssm_a
linear_attn\.dt_bias  ssm_dt.bias
linear_attn\.  ssm_
mlp\.gate\.  ffn_gate_inp.
mlp\.shared_expert_gate  ffn_gate_inp_shexp
mlp\.shared_expert\.(\w+)_proj  ffn_\1_shexp
mlp\.experts\.(\w+)_proj$  ffn_\1_exps.weight
mlp\.(\w+)_proj  ffn_\1
ple\.(key|value)_proj  ple_\1
ple\.(norm|conv)  ple_\1
^visual\.blocks\.  v.blk.
^visual\.patch_embed\.proj  v.patch_embd
^visual\.pos_embed  v.position_embd
^visual\.merger\.norm  v.post_ln
^visual\.merger\.linear_fc1  mm.0
^visual\.merger\.linear_fc2  mm.2
\.norm(1|2)  .ln\1
attn\.qkv  attn_qkv
attn\.proj  attn_out
mlp\.linear_fc1  ffn_up
mlp\.linear_fc2  ffn_down
"""


@dataclass
class Blocks:
    kind: int
    shape: tuple
    data: bytes


@dataclass
class Gguf:
    keys: dict
    tensors: dict

    def only(self, is_kept, **keys):
        return Gguf(self.keys | keys, {name: tensor for name, tensor in self.tensors.items() if is_kept(name)})

    def file(self):
        entries, data = [], bytearray()
        for name, values in self.tensors.items():
            own = values if isinstance(values, Blocks) else Blocks(0, values.shape, values.astype("<f4").tobytes())
            sizes = struct.pack(f"<I{len(own.shape)}Q", len(own.shape), *reversed(own.shape))
            entries.append(text(name) + sizes + struct.pack("<IQ", own.kind, len(data)))
            data += own.data + bytes(-len(own.data) % 32)
        header = b"GGUF" + struct.pack("<IQQ", 3, len(entries), len(self.keys))
        header += b"".join(text(key) + typed(value) for key, value in self.keys.items()) + b"".join(entries)
        return header + bytes(-len(header) % 32) + data

    def files(self, stem, parts):
        """By name. As in large releases, the first part has the keys and no tensor."""
        names = list(self.tensors)
        shares = [[]] + [names[index :: parts - 1] for index in range(parts - 1)]
        split = {"split.count": parts, "split.tensors.count": len(names)}
        return {
            f"{stem}-{index + 1:05}-of-{parts:05}.gguf": Gguf(
                (self.keys if index == 0 else {}) | split | {"split.no": index},
                {name: self.tensors[name] for name in share},
            ).file()
            for index, share in enumerate(shares)
        }

    def write(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(self.file())
        return path


def text(value):
    data = value if isinstance(value, bytes) else value.encode()
    return struct.pack("<Q", len(data)) + data


def typed(value):
    items = value if isinstance(value, list) else [value]
    kind, code = {bool: (7, "?"), int: (11, "q"), float: (6, "f")}.get(type(items[0]) if items else str, (8, None))
    data = struct.pack(f"<{len(items)}{code}", *items) if code else b"".join(map(text, items))
    return (struct.pack("<IIQ", 9, kind, len(items)) if isinstance(value, list) else struct.pack("<I", kind)) + data


def values_of(toy):
    tensors = {}
    for path in sorted(toy.glob("*.safetensors")):
        for name, (dtype, shape, data) in read_tensors(path).items():
            values = np.frombuffer(data, {"BF16": np.uint16, "F32": np.float32, "I64": np.int64}[dtype]).reshape(shape)
            tensors[name] = (values.astype(np.uint32) << 16).view(np.float32) if dtype == "BF16" else values
    return tensors


def renamed(tensors, head):
    def rename(name):
        for pattern, new in map(str.split, NAMES.strip().splitlines()):
            name = re.sub(pattern, new.strip("-").replace("HEAD", str(head)), name)
        return name

    return {rename(name): values for name, values in tensors.items()}


def text_keys(toy, architecture):
    tokenizer = json.loads((toy / "tokenizer.json").read_text())
    tokens = {number: (word, 1) for word, number in tokenizer["model"]["vocab"].items()}
    tokens |= {added["id"]: (added["content"], 3 if added["special"] else 4) for added in tokenizer["added_tokens"]}
    words, kinds = zip(*(tokens.get(number, (f"[PAD{number}]", 5)) for number in range(max(tokens) + 9)), strict=True)
    keys = {
        "model": "gpt2",
        "pre": {"llama": "llama-bpe", "qwen3": "qwen2"}.get(architecture, "qwen35"),
        "tokens": list(words),
        "token_type": list(kinds),
        "merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]],
        "eos_token_id": words.index("<|im_end|>") if "<|im_end|>" in words else 256,
    }
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    if (toy / "chat_template.jinja").exists():
        generation = json.loads((toy / "generation_config.json").read_text())
        keys["tokenizer.chat_template"] = (toy / "chat_template.jinja").read_text()
        fields = {"temp": "temperature", "top_p": "top_p", "top_k": "top_k"}
        keys |= {f"general.sampling.{key}": generation[field] for key, field in fields.items()}
    return keys


def rotary_keys(config, tensors):
    rope = config.get("rope_parameters") or config["rope_scaling"] | {"rope_theta": config["rope_theta"]}
    turned = int(config["head_dim"] * rope.get("partial_rotary_factor", 1))
    keys = {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": turned}
    if "mrope_section" in rope:
        keys["rope.dimension_sections"] = [*rope["mrope_section"], 0]
    if rope["rope_type"] == "yarn":
        keys |= {"rope.scaling.type": "yarn", "rope.scaling.factor": rope["factor"]}
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if rope["rope_type"] == "llama3":
        turns = rope["original_max_position_embeddings"] * rope["rope_theta"] ** (-np.arange(0, turned, 2) / turned)
        share = np.interp(turns / (2 * np.pi), [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        tensors["rope_freqs.weight"] = 1 / (share + (1 - share) / rope["factor"])
    return keys


def transposed(values, outer, inner, first=0, axis=0):
    """From `first` on, that axis is tables [outer][inner] of equal runs, each of which becomes [inner][outer]."""
    values = np.moveaxis(values, axis, 0)
    rest = values[first:].reshape(outer, inner, -1).swapaxes(0, 1).reshape(values[first:].shape)
    return np.moveaxis(np.concatenate([values[:first], rest]), 0, axis)


def as_stored(name, values, config, architecture):
    """What the converter changes besides names."""
    if "norm" in name and "ssm_norm" not in name and architecture not in ("llama", "qwen3"):
        return values + 1
    if architecture == "llama" and re.search(r"attn_[qk]\.", name):
        heads = values.reshape(-1, 2, config["head_dim"] // 2, values.shape[-1])
        return heads.swapaxes(1, 2).reshape(values.shape)
    values = values.squeeze(1) if "conv1d" in name else -np.exp(values) if name.endswith("ssm_a") else values
    if not re.search(r"attn_(qkv|gate)|ssm_(?!norm)", name):
        return values
    keys = config["linear_num_key_heads"]
    first = 2 * keys * config["linear_key_head_dim"] if re.search("qkv|conv1d", name) else 0
    return transposed(values, keys, config["linear_num_value_heads"] // keys, first, int("ssm_out" in name))


def flash_next_keys(config, tensors):
    """Also moves the tensors that only it has."""

    def take(ending):
        return [tensors.pop(name) for name in sorted(tensors) if re.search(ending, name)]

    for name in [name for name in tensors if "index_qk_proj" in name]:
        halves = np.split(tensors.pop(name), [-config["indexer_head_dim"]])
        tensors |= {name.replace("index_qk", part): half for part, half in zip("qk", halves, strict=True)}
    if sides := take(r"mtp\.fc_"):
        tensors[f"blk.{config['num_hidden_layers']}.nextn.eh_proj.weight"] = np.hstack(sides)
    tensors["per_layer_token_embd.weight"] = table = np.vstack(take(r"shard_\d"))
    lists = {"layer_multipliers": "multipliers$", "head_vocab_sizes": "sizes$", "head_offsets": "offsets$"}
    return {f"ple.{key}": take(ending)[0].tolist() for key, ending in lists.items()} | {
        "ple.layers": [number - 1 for number in config["ple_layer_ids"]],
        "embedding_length_per_layer_input": table.shape[1],
        "attention.compress_ratios": [0] * config["num_hidden_layers"],
    }


def converted(toy):
    """In F32, with any MTP head, and with the matrices apart that newer files join."""
    whole = json.loads((toy / "config.json").read_text())
    config = whole.get("text_config", whole)
    architecture = ARCHITECTURES.get(whole["model_type"].removesuffix("_text"), "qwen4exp")
    stored = {name: values for name, values in values_of(toy).items() if ".visual." not in name}
    for name in [name for name in stored if ".experts.0." in name]:
        bank = [
            stored.pop(name.replace(".experts.0.", f".experts.{number}.")) for number in range(config["num_experts"])
        ]
        stored[name.replace(".experts.0.", ".experts.").removesuffix(".weight")] = np.stack(bank)
    heads = int(any(name.startswith("mtp.") for name in stored))
    tensors = renamed(stored, config["num_hidden_layers"])
    tensors = {name: as_stored(name, values, config, architecture) for name, values in tensors.items()}
    keys = {key: config[field] for key, field in SIZES.items() if field in config} | rotary_keys(config, tensors)
    keys |= {"block_count": config["num_hidden_layers"] + heads, "nextn_predict_layers": heads}
    if "layer_types" in config:
        keys["attention.recurrent_layers"] = [kind == "linear_attention" for kind in config["layer_types"]]
        keys["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
    if architecture == "qwen4exp":
        keys |= flash_next_keys(config, tensors)
    general = {"general.architecture": architecture, "general.name": toy.name}
    keys = {f"{architecture}.{key}": value for key, value in keys.items()}
    return Gguf(general | keys | text_keys(toy, architecture), tensors)


def converted_tower(toy):
    config = json.loads((toy / "config.json").read_text())["vision_config"]
    tensors = renamed({name: values for name, values in values_of(toy).items() if ".visual." in name}, 0)
    frames = tensors["v.patch_embd.weight"]
    tensors |= {"v.patch_embd.weight": frames[:, :, 0], "v.patch_embd.weight.1": frames[:, :, 1]}
    sizes = {
        "block_count": config["depth"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "projection_dim": config["out_hidden_size"],
        "attention.head_count": config["num_heads"],
        "patch_size": 16,
        "image_mean": [0.5] * 3,
    }
    keys = {"general.architecture": "clip", "general.name": toy.name, "clip.projector_type": "qwen3vl_merger"}
    return Gguf(keys | {f"clip.vision.{key}": value for key, value in sizes.items()}, tensors)


def quantized(values, kind):
    kind = gguf.GGMLQuantizationType[kind]
    return Blocks(kind, values.shape, gguf.quants.quantize(np.ascontiguousarray(values), kind).tobytes())


def decoded(blocks):
    if blocks.kind != 42:
        data = np.frombuffer(blocks.data, np.uint8).reshape(*blocks.shape[:-1], -1)
        return gguf.quants.dequantize(data, gguf.GGMLQuantizationType(blocks.kind))
    # Q2_0, which that package lacks.
    data = np.frombuffer(blocks.data, np.uint8).reshape(-1, 18)
    codes = (data[:, 2:, None] >> np.arange(0, 8, 2) & 3).reshape(-1, 64).astype(np.float32) - 1
    return (codes * data[:, :2].copy().view(np.float16)).reshape(blocks.shape)


def random_blocks(kind, shape, deviation, seed=0):
    """Any bytes are a block. Those are kept whose values have about that size."""
    number = 42 if kind == "Q2_0" else gguf.GGMLQuantizationType[kind]
    columns, size = (64, 18) if kind == "Q2_0" else gguf.GGML_QUANT_SIZES[number]
    random = np.random.default_rng(seed)
    drawn = random.integers(0, 256, (6000, size), np.uint8)
    if kind == "NVFP4":
        drawn[:, :4] %= 24
    with np.errstate(all="ignore"):
        sizes = np.sqrt(np.square(decoded(Blocks(number, (len(drawn), columns), drawn.tobytes()))).mean(1))
    kept = drawn[(sizes > deviation / 3) & (sizes < deviation * 2)]
    assert len(kept) > 20
    return Blocks(number, shape, random.choice(kept, np.prod(shape) // columns).tobytes())
