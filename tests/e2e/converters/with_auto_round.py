"""Quantizes a toy with auto-round, and scores a text with the weights that its packed layers compute with.

with_auto_round.py TOY IDS JOBS, where IDS is a JSON list, and JOBS maps each folder to write to its options.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from auto_round import AutoRound
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer


def load(toy, dtype):
    config = AutoConfig.from_pretrained(toy).text_config
    return AutoModelForCausalLM.from_pretrained(toy, config=config, dtype=dtype, attn_implementation="eager")


@torch.no_grad()
def scores_as_unpacked(toy, packed, ids):
    model = load(toy, torch.float32)
    for name, layer in packed.named_modules():
        if hasattr(layer, "qweight"):
            # With a list of groups, its forward takes only a square of the matrix. This list says nothing new.
            if hasattr(layer, "g_idx"):
                assert torch.equal(layer.g_idx.long(), torch.arange(layer.infeatures) // layer.group_size)
                del layer.g_idx
            weight = model.get_submodule(name).weight
            weight.copy_(layer(torch.eye(weight.shape[1])).T)
    logits = model(torch.tensor([ids])).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, torch.tensor(ids[1:])[:, None])[:, 0].tolist()


def main(toy, ids, jobs):
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as source:
        load(toy, torch.bfloat16).save_pretrained(source, save_original_format=False)
        AutoTokenizer.from_pretrained(toy).save_pretrained(source)
        for folder, options in jobs.items():
            packing = options.pop("format")
            # Plain rounding, which needs no text to calibrate on.
            plain = {"iters": 0, "disable_opt_rtn": True, "disable_model_free": True, "enable_torch_compile": False}
            tool = AutoRound(source, device_map="cpu", low_cpu_mem_usage=False, **plain, **options)
            packed, _ = tool.quantize_and_save(f"{folder}-saved", format=packing)
            (config,) = Path(f"{folder}-saved").rglob("config.json")  # it names a subfolder after the options
            config.parent.rename(folder)
            (Path(folder) / "scores.json").write_text(json.dumps(scores_as_unpacked(toy, packed, ids)))


if __name__ == "__main__":
    main(sys.argv[1], *map(json.loads, sys.argv[2:]))
