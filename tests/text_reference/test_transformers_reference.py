"""A folder gives the ids and the prompts that transformers' AutoTokenizer gives for it."""

import json
import os
import random
from pathlib import Path

import pytest
from test_tokenizer_reference import PIECES

pytestmark = pytest.mark.skipif(os.environ.get("LOCKSTEP_FULL") != "1", reason="it needs PyTorch; set LOCKSTEP_FULL=1")

TOYS = Path(__file__).parents[1] / "models"
TEMPLATES = {path.stem: path.read_text() for path in (Path(__file__).parent / "templates").iterdir()}
PLAIN, TOOL_USE, BARE = TEMPLATES["plain"], TEMPLATES["tool_use"], TEMPLATES["bare_json"]

SCHEMA = {"type": "object", "properties": {"numbers": {"type": "array", "items": {"type": "integer"}}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Sums <é>.", "parameters": SCHEMA}}]
CALL = {"id": "a", "type": "function", "function": {"name": "add", "arguments": {"numbers": [1, 2]}}}
TALK = [
    {"role": "system", "content": " Be brief.\n"},
    {"role": "system", "content": "Be kind."},
    {"role": "user", "content": "Hello नमस्ते ", "name": "Ada"},
    {"role": "assistant", "content": "<think>Hm.</think>Hello "},
    {"role": "system", "content": "It is late."},
    {"role": "user", "content": "Bye"},
]
WORK = [
    {"role": "user", "content": "Add 1 and 2."},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "name": "add", "content": '{"sum": 3}'},
    {"role": "assistant", "content": "It is 3."},
]


@pytest.fixture
def open_both(probe, tmp_path):
    """Writes the files over the toy's, opens the folder in the probe, and returns transformers' tokenizer for it."""
    from transformers import AutoTokenizer

    def open_folder(files, toy="flash-next"):
        (tmp_path / "model.safetensors").symlink_to(TOYS / "tiny-llama" / "model.safetensors")
        defaults = {name: toy_json(name) for name in ("tokenizer.json", "tokenizer_config.json")}
        for name, value in (defaults | {"config.json": toy_json("config.json", toy)} | files).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(value if isinstance(value, str) else json.dumps(value))
        probe("open", str(tmp_path))
        return AutoTokenizer.from_pretrained(tmp_path)

    return open_folder


def toy_json(name, toy="flash-next"):
    return json.loads((TOYS / toy / name).read_text())


def assert_same_ids(probe, reference):
    generator = random.Random(2)
    for _ in range(200):
        text = "".join(generator.choices([*PIECES, ".txt", "ไม้", " the", "  7"], k=generator.randrange(24)))
        assert probe("encode", text)[0] == reference.encode(text), ascii(text)


def assert_same_prompts(probe, reference, messages, tools=None, first=1):
    for end in range(first, len(messages) + 1):
        last = messages[end - 1]
        continues = last["role"] == "assistant" and bool(last["content"])
        options = {"tools": tools, "add_generation_prompt": not continues, "continue_final_message": continues}
        ids, text = probe("chat", "", messages=messages[:end], settings={}, **options | {"tools": tools or []})
        assert text == reference.apply_chat_template(messages[:end], tokenize=False, **options)
        assert ids == reference.encode(text, add_special_tokens=False)


@pytest.mark.parametrize(
    "named",
    [None, "Qwen2Tokenizer", "Qwen3_5Tokenizer", "Qwen2TokenizerFast", "PreTrainedTokenizerFast", "GPT2Tokenizer"],
)
@pytest.mark.parametrize("toy", ["flash-next", "qwen3.5", "tiny-qwen3.5-moe", "tiny-qwen3", "tiny-llama"])
def test_the_class_of_a_tokenizer_overrules_the_files_steps(probe, open_both, toy, named):
    file = toy_json("tokenizer.json")
    file["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = r"\p{L}{1,3}|\s"
    file["normalizer"] = None
    file["model"]["ignore_merges"] = True
    config = {"eos_token": "<|im_end|>"} | ({"tokenizer_class": named} if named else {})
    assert_same_ids(probe, open_both({"tokenizer.json": file, "tokenizer_config.json": config}, toy))


def test_a_hub_model_whose_class_drops_a_step(probe, open_both, tokenizer_files):
    file, config = tokenizer_files("HuggingFaceTB/SmolLM2-135M-Instruct")
    config = json.loads(config) | {"tokenizer_class": "GPT2Tokenizer"}
    reference = open_both({"tokenizer.json": file, "tokenizer_config.json": config}, "tiny-llama")
    assert_same_ids(probe, reference)
    assert_same_prompts(probe, reference, TALK)


def test_tokens_that_only_the_configs_name(probe, open_both):
    older = {"bos_token": {"content": "<|endoftext|>"}, "sep_token": "he", "additional_special_tokens": ["ox"]}
    config = {"eos_token": "<|im_end|>", "tokenizer_class": "Qwen3_5Tokenizer"}
    reference = open_both(
        {"special_tokens_map.json": older, "tokenizer_config.json": config, "chat_template.jinja": PLAIN}
    )
    assert_same_ids(probe, reference)
    assert_same_prompts(probe, reference, TALK)


def test_a_template_with_calls_as_bare_json(probe, open_both):
    reference = open_both({"chat_template.jinja": BARE})
    assert_same_prompts(probe, reference, TALK)
    assert_same_prompts(probe, reference, TALK, TOOLS, first=3)
    for tools in (None, TOOLS):
        assert_same_prompts(probe, reference, WORK, tools)


LISTED = [{"name": "tool_use", "template": TOOL_USE}, {"name": "default", "template": PLAIN}]
STALE = [{"name": "tool_use", "template": "stale"}, {"name": "default", "template": "stale"}]


@pytest.mark.parametrize(
    ("in_config", "files"),
    [
        (LISTED, {}),
        ({"default": PLAIN, "tool_use": TOOL_USE}, {}),
        (STALE, {"chat_template.jinja": PLAIN, "additional_chat_templates/tool_use.jinja": TOOL_USE}),
        (STALE, {"chat_template.jinja": BARE}),
        (None, {"chat_template.jinja": "stale", "additional_chat_templates/default.jinja": BARE}),
    ],
    ids=["list", "object", "files", "one-file", "default-file"],
)
def test_named_templates(probe, open_both, in_config, files):
    reference = open_both(files | {"tokenizer_config.json": {"eos_token": "<|im_end|>", "chat_template": in_config}})
    assert_same_prompts(probe, reference, TALK)
    assert_same_prompts(probe, reference, WORK, TOOLS)
