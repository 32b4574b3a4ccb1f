"""Quantizes the Flash Next toy with mlx-vlm, and scores a text with its forward pass on the files that come of it.

with_mlx_vlm.py TOY IDS JOBS, where IDS is a JSON list, and JOBS maps each folder to write to its options.
"""

import json
import shutil
import sys
from pathlib import Path

import mlx.core as mx
from mlx_vlm.quant_utils import dequantize_model, quantize_model
from mlx_vlm.utils import load_config, load_model, save_config, save_weights


def convert(toy, folder, bits, group_size):
    """The steps of mlx_vlm.convert, less those for an image processor, which the toy lacks."""
    model = load_model(toy, lazy=True)
    config = load_config(toy) | {"vision_config": {}}
    model, config = quantize_model(model, config, group_size, bits, quant_predicate=model.quant_predicate)
    save_weights(folder, model)
    save_config(config, folder / "config.json")
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copy(toy / name, folder)


def rewrite_in_mlx_lm_layout(folder):
    """No published tool writes this layout. mlx-vlm reads it, which is what vouches for these steps."""
    stored = mx.load(str(folder / "model.safetensors"))
    stored = {name.removeprefix("language_model."): tensor for name, tensor in stored.items()}
    mx.eval(stored)
    tensors = {}
    for name, tensor in stored.items():
        gates = name.replace("input_mix_weight_down", "block_inject_weight")
        if ".shards.0." in name:
            shards = [other for other in sorted(stored) if ".shards." in other and other.endswith(name.split(".")[-1])]
            table = mx.concatenate([stored[shard] for shard in shards])
            prefix = name.partition("ngram_embedding")[0]
            starts, sizes = (stored[f"{prefix}ngram_heads_{key}"].tolist() for key in ["offsets", "vocab_sizes"])
            for head, (start, size) in enumerate(zip(starts, sizes, strict=True)):
                tensors[name.replace("shards.0", str(head))] = table[start : start + size]
        elif gates != name and gates in stored:
            tensors[name] = mx.concatenate([tensor, stored[gates]])
        elif "norm" in name and "linear_attn.norm" not in name:
            tensors[name] = tensor.astype(mx.float32) + 1
        elif "ple_embedding" not in name and "block_inject_weight" not in name:
            tensors[name] = tensor
    (folder / "model.safetensors.index.json").unlink()
    mx.save_safetensors(str(folder / "model.safetensors"), tensors, {"format": "mlx"})


def scores_of(folder, ids):
    model = load_model(folder)
    model.set_dtype(mx.float32)
    logits = dequantize_model(model).language_model(mx.array([ids])).logits[0, :-1]
    chosen = mx.take_along_axis(logits, mx.array(ids[1:])[:, None], axis=1)[:, 0]
    return (chosen - mx.logsumexp(logits, axis=1)).tolist()


def main(toy, ids, jobs):
    for name, options in jobs.items():
        folder = Path(name)
        convert(toy, folder, options["bits"], options["group_size"])
        if options.get("mlx_lm_layout"):
            rewrite_in_mlx_lm_layout(folder)
        (folder / "scores.json").write_text(json.dumps(scores_of(folder, ids)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(json.loads, sys.argv[2:]))
