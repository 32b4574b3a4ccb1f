"""Whole conversations give the text that jinja2 gives, and the ids that `tokenizers` gives for that text."""

import itertools
import json
import os
from pathlib import Path

import pytest
from tokenizers import Tokenizer

PUBLISHED = ["flashnext", "qwen3_5_nothink", "qwen3_5_think", "qwen3_6"]

SCHEMA = {
    "type": "object",
    "properties": {"zone": {"type": "string", "description": 'a "place" <é>\n'}, "days": {"maximum": 1.5e3}},
    "required": ["zone"],
}
TOOLS = [
    {"type": "function", "function": {"name": "forecast", "description": "天气 & more", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now", "parameters": {}}},
]
ARGUMENTS = {"zone": "\tOslo\n🦊", "days": 3, "metric": True, "note": None, "box": {"w": [1.5, "é"]}, "ratio": 0.25}


def call(number, name, arguments):
    return {"id": f"call_{number}", "type": "function", "function": {"name": name, "arguments": arguments}}


MESSAGES = [
    {"role": "system", "content": " Be brief.\n"},
    {"role": "user", "content": "Hello 你好 "},
    {"role": "assistant", "content": "Hello.", "reasoning_content": "A greeting."},
    {"role": "user", "content": "The weather?"},
    {
        "role": "assistant",
        "content": "I will look.",
        "reasoning_content": "Two calls.\n",
        "tool_calls": [call(1, "forecast", ARGUMENTS), call(2, "now", {})],
    },
    {"role": "tool", "tool_call_id": "call_1", "content": '{"sky": "clear"}'},
    {"role": "tool", "tool_call_id": "call_2", "content": "noon"},
    {"role": "assistant", "content": "", "tool_calls": [call(3, "now", {})]},
    {"role": "tool", "tool_call_id": "call_3", "content": ""},
    {"role": "assistant", "content": "Clear at noon.", "reasoning_content": "Done."},
    {"role": "user", "content": "Thanks"},
]

SETTINGS = [
    {},
    {"enable_thinking": False},
    {"enable_thinking": True, "reasoning_effort": "low", "preserve_thinking": False},
    {"enable_thinking": True, "reasoning_effort": "medium", "preserve_thinking": True},
]


def assert_same_prompts(probe, jinja, files, source, messages, tool_sets):
    probe("load", files[0], config=files[1])
    tokenizer = Tokenizer.from_str(files[0])
    template = jinja.from_string(source)
    cases = itertools.product((0, 1), range(2, len(messages) + 1), tool_sets, SETTINGS, (True, False))
    for start, end, tools, settings, opens_reply in cases:
        request = {"messages": messages[start:end], "add_generation_prompt": opens_reply}
        expected = template.render(**request, **settings, tools=tools or None)
        ids, text = probe("chat", source, **request, settings=settings, tools=tools)
        assert text == expected
        assert ids == tokenizer.encode(expected, add_special_tokens=False).ids


def test_the_toys_template(probe, jinja, tokenizer_files):
    source = (Path(__file__).parents[1] / "models" / "flash-next" / "chat_template.jinja").read_text()
    assert_same_prompts(probe, jinja, tokenizer_files("flash-next"), source, MESSAGES, ([], TOOLS))


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_templates(probe, jinja, tokenizer_files, name):
    if not (folder := os.environ.get("LOCKSTEP_PUBLISHED")):
        pytest.skip("LOCKSTEP_PUBLISHED does not name a folder of published templates")
    source = (Path(folder) / f"{name}.chat_template.jinja").read_text()
    assert_same_prompts(probe, jinja, tokenizer_files("flash-next"), source, MESSAGES, ([], TOOLS))


def test_a_template_in_a_hub_models_config(probe, jinja, tokenizer_files):
    files = tokenizer_files("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert_same_prompts(probe, jinja, files, json.loads(files[1])["chat_template"], MESSAGES[:4], ([],))
