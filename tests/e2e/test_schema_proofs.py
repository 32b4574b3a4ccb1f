"""Sampled replies, judged by Pydantic and by jsonschema."""

import json
import os

import pytest
from served import Server, chat_body

pytestmark = pytest.mark.skipif(os.environ.get("LOCKSTEP_FULL") != "1", reason="it is long: set LOCKSTEP_FULL=1")

# Pydantic asks more of these than their schemas say: a scheme, a file that exists, a format that no standard defines.
BEYOND_THEIR_SCHEMAS = {
    *("AnyUrl", "AnyHttpUrl", "HttpUrl", "NameEmail", "Base64Str", "IPvAnyAddress", "IPv4Network", "FilePath"),
    *("Fraction", "Pattern", "Decimal", "money", "ByteSize"),
}


@pytest.fixture(scope="module")
def sampler():
    with Server("--context", 1024, "--parallel", 32, "--drafts", 0) as running:
        yield running


def format_of(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def is_served(server, schema):
    body = chat_body("Answer.", max_tokens=1, response_format=format_of(schema))
    return server.fetch("/v1/chat/completions", body)[0] == 200


def finished(server, schema, as_tool, count, seed):
    """The JSON of those of `count` replies that end by themselves. The bias helps a toy to close what it opens."""
    closers = {'"': 16, "]": 10, "}": 12, ",": 8, "@": 8, "</": 6, "<|im_end|>": 30}
    bias = {str(server.json("/tokenize", {"prompt": text})["tokens"][0]): value for text, value in closers.items()}
    fields = {"response_format": format_of(schema)}
    if as_tool:
        tool = {"type": "function", "function": {"name": "answer", "parameters": schema, "strict": True}}
        fields = {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}
    sampling = {"temperature": 2, "top_k": 0, "top_p": 1, "seed": seed, "logit_bias": bias}
    body = chat_body("Answer.", n=count, max_tokens=160, enable_thinking=False, **sampling, **fields)
    ended = [each for each in server.json("/v1/chat/completions", body)["choices"] if each["finish_reason"] != "length"]
    messages = [each["message"] for each in ended]
    return [each["tool_calls"][0]["function"]["arguments"] if as_tool else each["content"] for each in messages]


@pytest.mark.parametrize("as_tool", [False, True], ids=["format", "tool"])
def test_pydantic_field_types_are_served_and_validate(sampler, as_tool):
    import jsonschema

    from grammars.field_types import FIELD_TYPES, model_of

    replies = 0
    for name in FIELD_TYPES:
        model = model_of(name)
        schema = model.model_json_schema()
        tries = (finished(sampler, schema, as_tool, count=8, seed=8 * turn) for turn in range(20))
        texts = next(filter(None, tries), [])
        assert texts, name
        for text in texts:
            jsonschema.validate(json.loads(text), schema)
            if name not in BEYOND_THEIR_SCHEMAS:
                model.model_validate_json(text)
        replies += len(texts)
    print(f"{len(FIELD_TYPES)} types served, {replies} valid replies")


def close_if_keys_are_required(schema):
    """A toy that may invent keys never happens on those it owes. tests/grammar_proofs walks through open objects."""
    if schema.get("type") == "object" and schema["required"]:
        schema["additionalProperties"] = False
    return schema


def test_none_of_5000_sampled_replies_breaks_its_schema(sampler):
    from grammars.schemas import is_valid, random_schema, valid_instances

    replies = 0
    for seed in range(1000):
        schema = json.loads(json.dumps(random_schema(seed)), object_hook=close_if_keys_are_required)
        if not is_served(sampler, schema):
            assert valid_instances(schema, 8, seed) == [], schema
            continue
        texts = finished(sampler, schema, as_tool=seed % 8 == 7, count=16, seed=16 * seed)
        assert [text for text in texts if not is_valid(schema, text)] == [], schema
        replies += len(texts)
        if replies >= 5000:
            break
    print(f"{replies} valid replies to {seed + 1} schemas")
    assert replies >= 5000
