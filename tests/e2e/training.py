"""Folders as trainers save them, made from the toys."""

import json
import shutil

import numpy as np
from safetensors.numpy import save_file
from served import TOY

PROMPT = list(range(40, 120))
SAMPLED = {"temperature": 1.2, "seed": 7, "ignore_eos": True}


def read_tensors(path):
    """With BF16 as float32."""
    file = path.read_bytes()
    start = 8 + int.from_bytes(file[:8], "little")
    tensors = {}
    for name, entry in json.loads(file[8:start]).items():
        if name != "__metadata__":
            first, end = entry["data_offsets"]
            kind = {"BF16": np.uint16, "F32": np.float32, "I64": np.int64}[entry["dtype"]]
            values = np.frombuffer(file[start + first : start + end], kind).reshape(entry["shape"])
            tensors[name] = (values.astype(np.uint32) << 16).view(np.float32) if kind is np.uint16 else values
    return tensors


def trained(folder, seed, model=TOY, change=None, settings=False):
    """The model with noise in its output projections, in float32 and with no MTP layer."""
    random = np.random.default_rng(seed)
    tensors = {name: t for name, t in read_tensors(model / "model.safetensors").items() if not name.startswith("mtp.")}
    for name, values in tensors.items():
        if seed and name.endswith(("o_proj.weight", "out_proj.weight")):
            tensors[name] = values + 0.1 * values.std() * random.standard_normal(values.shape, np.float32)
    if change:
        change(tensors)
    if settings:
        shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    return folder


def adapter(folder, seed, modules, rank=4, model=TOY, **config):
    """Returns each weight's change, by its name."""
    random = np.random.default_rng(seed)
    tensors, changes = {}, {}
    for name, values in read_tensors(model / "model.safetensors").items():
        module = name.removesuffix(".weight")
        if module.endswith(modules) and ".experts." not in name and not name.startswith("mtp."):
            down = random.standard_normal((rank, values.shape[1]), np.float32)
            up = random.standard_normal((values.shape[0], rank), np.float32) * values.std() * 0.05 / rank**0.5
            tensors |= {
                f"base_model.model.{module}.lora_A.weight": down,
                f"base_model.model.{module}.lora_B.weight": up,
            }
            changes[name] = 2 * up @ down
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, **config})
    )
    return changes


def rollout(server, prompt=PROMPT, **fields):
    return server.complete(prompt, **{"logprobs": 2, **SAMPLED, **fields})


def essence(reply):
    """What must be equal, bit for bit."""
    return reply["choices"][0]["logprobs"], reply["system_fingerprint"]


def prompt_scores(server, prompt=PROMPT, **fields):
    reply = server.complete(prompt, echo=True, logprobs=0, max_tokens=0, **fields)
    return np.array(reply["choices"][0]["logprobs"]["token_logprobs"][1:])
