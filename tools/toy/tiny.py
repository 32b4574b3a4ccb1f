"""Write small checkpoints of random weights, each with a golden.json of what transformers computes for it.

Usage: python tiny.py OUT_DIR

They cover the architectures and the sizes that the trained toys do not. golden.py describes the `scores`;
`chains` holds three chained drafts after each of several lengths of the same ids.
"""

import copy
import json
import math
import sys
from pathlib import Path
from random import Random
from typing import Any

import torch
from heads import Drafting
from limits import record
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

END_OF_TEXT = 256
COMMON = {
    "vocab_size": 300,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "max_position_embeddings": 4096,
    "bos_token_id": END_OF_TEXT,
    "eos_token_id": END_OF_TEXT,
}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 1,
    "num_key_value_heads": 1,
    "moe_intermediate_size": 32,
    "num_experts_per_tok": 2,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e6,
        "partial_rotary_factor": 0.5,
        "mrope_section": [6, 5, 5],
    },
}
CONFIGS: dict[str, dict[str, Any]] = {
    "tiny-llama": {
        "model_type": "llama",
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "hidden_size": 96,
        "intermediate_size": 96,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "rope_theta": 50000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "tiny-qwen3": {
        "model_type": "qwen3",
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 128,
        "intermediate_size": 64,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 16.0,
            "original_max_position_embeddings": 256,
        },
    },
    "tiny-qwen3.5-moe": {
        **HYBRID,
        "model_type": "qwen3_5_moe_text",
        "linear_num_value_heads": 1,
        "num_attention_heads": 1,
        "head_dim": 64,
        "num_experts": 4,
        "shared_expert_intermediate_size": 32,
        "tie_word_embeddings": True,
    },
    "tiny-flash-next": {
        **HYBRID,
        "model_type": "qwen4_exp_text",
        "hidden_size": 96,
        "hc_count": 4,
        "hc_lowrank": 16,
        "linear_num_value_heads": 2,
        "output_gate_type": "sigmoid",
        "num_attention_heads": 3,
        "head_dim": 128,
        "indexer_n_heads": 3,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 128,
        "indexer_compress_ratio": 4,
        "indexer_budget": 192,
        "num_experts": 5,
        "shared_expert_intermediate_size": 64,
        "ngram_size": 3,
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 50,
        "make_ngram_vocab_size_divisible_by": 16,
        "split_ngram_parts": 2,
        "ple_conv_kernel_size": 4,
        "ple_embed_dim": 64,
        "ple_layer_ids": [1],
        "tie_word_embeddings": False,
    },
}


def byte_tokenizer() -> Tokenizer:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer


def build(config: dict[str, Any], dtype: torch.dtype) -> Any:
    """The same weights at every call. None starts neutral, so that a misread one shows."""
    settings = AutoConfig.for_model(**copy.deepcopy(config))
    lm = AutoModelForCausalLM.from_config(
        settings, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    )
    model = Drafting(lm) if "linear_num_key_heads" in config else lm
    if isinstance(model, Drafting):
        model.mtp.to(dtype)
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape)
        if name.endswith("dt_bias"):
            value = noise - 3
        elif "norm" in name:
            value = weight.float() + 0.2 * noise
        elif "conv1d" in name or "A_log" in name or "embed_tokens" in name or "ngram_embedding" in name:
            value = 0.3 * noise
        else:
            value = noise * (3 if "lm_head" in name else 1) / math.sqrt(weight.shape[-1])
        weight.copy_(value.bfloat16())
    return model.eval()


def score(model: Any, ids: list[int]) -> list[torch.Tensor]:
    """The trunk's log-probabilities, then the head's if there is one."""
    x = torch.tensor([ids])
    if isinstance(model, Drafting):
        logits = [model.lm(x, use_cache=False).logits[0], model(x, depth=1)[1][0]]
    else:
        logits = [model(x, use_cache=False).logits[0]]
    return [z[:-d].float().log_softmax(-1).gather(1, x[0, d:, None])[:, 0] for d, z in enumerate(logits, 1)]


def score_chain(model: Drafting, ids: list[int], length: int) -> list[torch.Tensor]:
    """The head's log-probabilities for the three tokens after ids[:length], each drafted from the one before."""
    x = torch.tensor([ids[: length + 3]])
    inputs: list[Any] = []
    with model.mtp.register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments)):
        model(x, depth=1)
    state, embedding, rope, mask = inputs
    picked = []
    for row in range(length - 2, length + 1):
        after, hidden = model.mtp(state, embedding, rope, mask)
        picked.append(model.lm.lm_head(hidden[0, row]).float().log_softmax(-1)[ids[row + 2]])
        state[0, row + 1] = after[0, row]
    return picked


def save(model: Any, config: dict[str, Any], folder: Path) -> None:
    tensors = {}
    for key, tensor in model.state_dict().items():
        name = key.removeprefix("lm.")
        if name.endswith("ngram_embedding.weight"):
            for index, shard in enumerate(tensor.chunk(config["split_ngram_parts"])):
                tensors[name.replace(".weight", f".shard_{index}.weight")] = shard.clone()
        elif name != "lm_head.weight" or not config["tie_word_embeddings"]:
            tensors[name] = tensor
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    byte_tokenizer().save(str(folder / "tokenizer.json"), pretty=False)


def main(out: Path) -> None:
    r = Random(7)
    ids = [END_OF_TEXT if r.random() < 0.05 else r.randrange(300) for _ in range(400)]
    for name, sizes in CONFIGS.items():
        config = {**COMMON, **sizes}
        both = build(config, torch.float32), build(config, torch.bfloat16)
        case: dict[str, Any] = {"name": "random", "text_config": {}, "ids": ids}
        for prefix, want, noisy in zip(["", "draft_"], *(score(model, ids) for model in both), strict=False):
            case |= record(prefix, want, noisy)
        golden: dict[str, Any] = {"scores": [case]}
        if isinstance(both[0], Drafting):
            lengths = list(range(5, 100, 5))
            chains = (torch.stack([p for n in lengths for p in score_chain(model, ids, n)]) for model in both)
            golden["chains"] = {"lengths": lengths, **record("", *chains)}
        save(both[1], config, out / name)
        (out / name / "golden.json").write_text(json.dumps(golden, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    with torch.no_grad():
        main(Path(sys.argv[1]))
