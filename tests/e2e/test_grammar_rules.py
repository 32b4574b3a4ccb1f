"""A grammar forbids only what the schema forbids, a finished reply fits, and neither harms another request."""

import copy
import datetime
import json
import re

import pytest
from served import STORY, SUM, TOOLS, calls, chat_body, finish, ids, message, token_id

CHAT = "/v1/chat/completions"
OSLO = "What is the weather in Oslo for 3 days?"
SAVE = "Save to key.txt: red fox\n  blue owl"


def tools_with(name, strict, change):
    tools = copy.deepcopy(TOOLS)
    (function,) = (tool["function"] for tool in tools if tool["function"]["name"] == name)
    function["strict"] = strict
    change(function["parameters"])
    return tools


def answer(server, schema, question=SUM, **fields):
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    reply = server.chat(question, response_format=form, enable_thinking=False, **fields)
    assert finish(reply) == "stop"
    return json.loads(message(reply)["content"])


@pytest.mark.parametrize(
    ("strict", "choice"),
    [(True, "auto"), (False, "required"), (False, {"type": "function", "function": {"name": "get_weather"}})],
)
def test_optional_properties_come_in_the_models_order(server, strict, choice):
    def reorder(schema):
        schema["properties"] = {name: schema["properties"][name] for name in ("days", "city", "metric")}
        schema["required"] = []

    tools = tools_with("get_weather", strict, reorder)
    reply = server.chat(OSLO, tools=tools, tool_choice=choice, enable_thinking=False)
    assert calls(reply) == [("get_weather", {"city": "Oslo", "days": 3, "metric": True})]


@pytest.mark.parametrize("keyword", [{"minLength": 10}, {"maxLength": 32}, {"pattern": r"^\S"}, {"pattern": r"\S"}])
def test_a_bounded_string_keeps_its_lines(server, keyword):
    tools = tools_with("write_file", True, lambda schema: schema["properties"]["content"].update(keyword))
    reply = server.chat(SAVE, tools=tools, enable_thinking=False)
    assert calls(reply) == [("write_file", {"path": "key.txt", "content": "red fox\n  blue owl"})]


@pytest.mark.parametrize("text", ["C:\\q", 'a"b'])
def test_a_pattern_binds_the_decoded_string(server, text):
    assert answer(server, {"type": "string", "pattern": f"^{re.escape(text)}$"}) == text


def test_a_number_in_a_tiny_range(server):
    number = {"type": "number", "minimum": 1e-9, "maximum": 1e-7}
    assert 1e-9 <= answer(server, number) <= 1e-7
    holder = {"type": "object", "properties": {"v": number}, "required": ["v"], "additionalProperties": False}
    assert 1e-9 <= answer(server, holder)["v"] <= 1e-7


@pytest.mark.parametrize("kind", ["date", "date-time"])
def test_a_date_is_a_day_that_exists(server, kind):
    three, one = (server.json("/tokenize", {"prompt": digit})["tokens"][0] for digit in "31")
    text = answer(server, {"type": "string", "format": kind}, logit_bias={three: 50, one: 45})
    day = datetime.date.fromisoformat(text[:10])
    assert (day.month, day.day) == (11, 30)


@pytest.mark.parametrize("pattern", [r"(.{0,80}\n?){1,50}", r"(\S+\s*){1,1000}"])
def test_nested_repetitions_leave_a_free_reply_as_it_is(server, pattern):
    fields = {"enable_thinking": False, "max_tokens": 60}
    assert ids(server.chat(STORY, regex=pattern, **fields)) == ids(server.chat(STORY, **fields))


def test_a_reply_whose_masks_are_slow_is_the_same_with_drafts_and_without(server):
    tagged = [
        {"type": "object", "properties": {f"key{index}": {"type": "integer"}, "name": {"type": "string"}}}
        for index in range(300)
    ]
    question = "Describe Pia in JSON."
    free = json.loads(message(server.chat(question, enable_thinking=False))["content"])
    assert [answer(server, {"anyOf": tagged}, question, draft=draft) for draft in (True, False)] == [free, free]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_reply_that_would_reach_the_client_broken_is_an_error(server, streamed):
    # The grammar reads this as one of the choices, and the reader of replies as a call.
    call = "\t\n<tool_call>\n<function=add>\n<parameter=numbers>\nnone\n</parameter>\n</function>\n</tool_call>"
    (tab,) = server.json("/tokenize", {"prompt": "\t"})["tokens"]
    fields = {"choices": [call], "logit_bias": {tab: 100, token_id("<tool_call>"): -100}, "enable_thinking": False}
    body = chat_body(SUM, tools=tools_with("add", True, lambda _: None), **fields)
    if streamed:
        *events, last = server.events(CHAT, body)
        assert not any(event["choices"][0]["finish_reason"] for event in events)
    else:
        last = server.json(CHAT, body, status=500)
    assert "`type` at #/properties/numbers" in last["error"]["message"]
