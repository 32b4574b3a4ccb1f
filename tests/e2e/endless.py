"""Copies of the toy that go on for longer."""

import json
import shutil

from served import TOY


def endless_toy(folder):
    """A copy of the toy with no end token, so that only its context of 32,768 tokens ends a reply."""
    model = shutil.copytree(TOY, folder / "endless")
    for name, change in (("generation_config", {"eos_token_id": [99999]}), ("tokenizer_config", {"eos_token": None})):
        path = model / f"{name}.json"
        path.write_text(json.dumps({**json.loads(path.read_text()), **change}))
    return model


def roomy_toy(folder):
    """A copy of the toy with a context of 65,536 tokens."""
    model = shutil.copytree(TOY, folder / "flash-next")
    (model / "config.json").write_text((TOY / "config.json").read_text().replace("32768", "65536"))
    return model
