import json
import os
import subprocess
from pathlib import Path

import pytest
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def probe():
    """Asks text_probe one question. What it refuses is a ValueError."""
    program = Path(os.environ.get("LOCKSTEP_BUILD", ROOT / "build")) / "text_probe"
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def ask(action, text, **fields):
            process.stdin.write(json.dumps({"action": action, "text": text, **fields}).encode() + b"\n")
            process.stdin.flush()
            reply = json.loads(process.stdout.readline())
            if "error" in reply:
                raise ValueError(reply["error"])
            return reply["result"]

        yield ask


@pytest.fixture(scope="session")
def tokenizer_files():
    """Gives the contents of tokenizer.json and tokenizer_config.json, of a toy or of a model on the hub. The config
    names no class of transformers, so the steps are those that `tokenizers` takes from the file."""

    def read(model, name):
        if "/" not in model:
            return (ROOT / "tests" / "models" / model / name).read_text()
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(model, name)).read_text()
        except OSError as error:
            pytest.skip(f"the hub did not give {model}: {error}")

    def read_both(model):
        config = json.loads(read(model, "tokenizer_config.json")) | {"tokenizer_class": None}
        return [read(model, "tokenizer.json"), json.dumps(config)]

    return read_both


class GenerationBlock(Extension):
    """{% generation %} marks the assistant's text for training, and changes no output."""

    tags = frozenset({"generation"})

    def parse(self, parser):
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@pytest.fixture(scope="session")
def jinja():
    """jinja2 with the settings, the filter and the function that transformers gives chat templates."""

    def tojson(value, ensure_ascii=False, indent=None, separators=None, sort_keys=False):
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)

    def raise_exception(message):
        raise ValueError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, GenerationBlock]
    )
    environment.filters["tojson"] = tojson
    environment.globals["raise_exception"] = raise_exception
    return environment
