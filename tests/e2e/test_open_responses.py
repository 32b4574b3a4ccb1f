"""Every response and event, against the models that are generated from the Open Responses schema."""

import os
import typing

import pytest
from dialects import RESPONSES, body_for
from served import FUNCTIONS, SUM, WEATHER

pytestmark = pytest.mark.skipif(os.environ.get("LOCKSTEP_FULL") != "1", reason="needs LOCKSTEP_FULL=1")

TOOLS = [{"type": "function", **function} for function in FUNCTIONS]
BARE_TOOLS = [{"type": "function", "name": "add"}, {"type": "web_search"}]
ALLOWED = {"type": "allowed_tools", "tools": [{"type": "function", "name": "add"}]}
# OpenAI's names, which its clients and Codex listen for, of events that the schema names otherwise.
SCHEMA_NAMES = {f"response.reasoning_text.{end}": f"response.reasoning.{end}" for end in ("delta", "done")}


@pytest.fixture(scope="module")
def types():
    import openresponses_types.types

    return openresponses_types.types


@pytest.fixture(scope="module")
def event_models(types):
    models = [model for name, model in vars(types).items() if name.endswith("StreamingEvent")]
    return {next(iter(typing.get_type_hints(model)["type"])).value: model for model in models}


def without_schema(response):
    """The schema allows only null for a format's `schema`, while OpenAI's types require the object."""
    if "schema" in response["text"]["format"]:
        response["text"]["format"]["schema"] = None
    return response


@pytest.mark.parametrize(
    ("question", "fields"),
    [
        (SUM, {}),
        (SUM, {"max_tokens": 5}),
        (SUM, {"reasoning": {"summary": "auto"}, "include": ["reasoning.encrypted_content"], "top_logprobs": 2}),
        (SUM, {"reasoning": {"effort": "none"}, "text": {"verbosity": "low"}, "truncation": "auto"}),
        (SUM, {"text": {"format": {"type": "json_schema", "schema": {"type": "boolean"}}}}),
        (SUM, {"tools": BARE_TOOLS, "tool_choice": ALLOWED, "max_tool_calls": 2, "prompt_cache_key": "a"}),
        (WEATHER, {"tools": TOOLS, "max_tokens": 200}),
        (WEATHER, {"tools": TOOLS, "tool_choice": {"type": "function", "name": "get_weather"}}),
    ],
)
def test_no_required_field_is_missing(server, types, event_models, question, fields):
    body = body_for(RESPONSES, question, **fields)
    types.ResponseResource.model_validate(without_schema(server.json(RESPONSES, body)))
    for event in server.events(RESPONSES, body):
        event["type"] = SCHEMA_NAMES.get(event["type"], event["type"])
        if "response" in event:
            without_schema(event["response"])
        event_models[event["type"]].model_validate(event)


def test_nor_in_a_stream_that_fails(server, event_models):
    events = server.events(RESPONSES, body_for(RESPONSES, "q " * 3000))
    assert events[-1]["type"] == "response.failed"
    for event in events:
        event_models[event["type"]].model_validate(event)
