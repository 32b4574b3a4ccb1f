import json

import pytest
from served import FORECASTS, TOOLS, WEATHER, calls, chat_body, finish, ids, message, token_id, user

CHAT = "/v1/chat/completions"


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_loop(openai_client, streamed):
    def turn():
        request = {"model": "toy", "messages": history, "tools": TOOLS, "temperature": 0}
        if not streamed:
            return openai_client.chat.completions.create(**request).choices[0]
        with openai_client.chat.completions.stream(**request) as stream:
            return stream.get_final_completion().choices[0]

    history = [user(WEATHER)]
    asked = turn()
    assert (asked.finish_reason, asked.message.reasoning_content) == ("tool_calls", "I need the forecast.")
    assert [json.loads(call.function.arguments) for call in asked.message.tool_calls] == FORECASTS
    assert len({call.id for call in asked.message.tool_calls}) == 2
    history.append(asked.message)
    for call, degrees in zip(asked.message.tool_calls, (4, 21), strict=True):
        history.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps({"degrees": degrees})})
    answer = turn()
    assert (answer.finish_reason, answer.message.content) == (
        "stop",
        "It is 4 degrees in Oslo. It is 21 degrees in Lima.",
    )


def test_arguments_are_typed_from_the_schema(server):
    saved = server.chat("Save to key.txt: 42", tools=TOOLS, enable_thinking=False)
    assert (message(saved)["content"], calls(saved)) == (
        "Saving it now.",
        [("write_file", {"path": "key.txt", "content": "42"})],
    )
    assert calls(server.chat("Add up [3, 14, 15].", tools=TOOLS)) == [("add", {"numbers": [3, 14, 15]})]


def test_a_call_streams_as_it_is_written(server):
    body = chat_body("Save to key.txt: golden drum rusty bell", tools=TOOLS, enable_thinking=False, draft=False, seed=1)
    deltas = [
        call for chunk in server.events(CHAT, body) for call in chunk["choices"][0]["delta"].get("tool_calls", [])
    ]
    (whole,) = message(server.json(CHAT, body))["tool_calls"]
    assert (deltas[0]["index"], deltas[0]["id"], deltas[0]["function"]["name"]) == (0, whole["id"], "write_file")
    pieces = [delta["function"]["arguments"] for delta in deltas]
    assert "".join(pieces) == whole["function"]["arguments"]
    assert not any("golden drum rusty" in piece for piece in pieces)


def test_a_cut_call_is_never_closed(server):
    fields = {"tools": TOOLS, "enable_thinking": False}
    whole = server.chat("Add up [3, 14, 15].", **fields)
    arguments = message(whole)["tool_calls"][0]["function"]["arguments"]
    for limit in range(1, len(ids(whole))):
        reply = server.chat("Add up [3, 14, 15].", max_tokens=limit, **fields)
        assert finish(reply) == "length"
        for call in message(reply).get("tool_calls", []):
            assert arguments.startswith(call["function"]["arguments"])


def test_parallel_calls_can_be_turned_off(server):
    reply = server.chat(WEATHER, tools=TOOLS, parallel_tool_calls=False)
    assert (calls(reply), finish(reply)) == ([("get_weather", FORECASTS[0])], "tool_calls")


def test_tool_choice_none_keeps_the_prompt_and_makes_no_call(server):
    reply = server.chat(WEATHER, tools=TOOLS, tool_choice="none", max_tokens=40)
    assert reply["choices"][0]["prompt_token_ids"] == server.prompt_ids(WEATHER, tools=TOOLS)
    assert (calls(reply), token_id("<tool_call>") in ids(reply)) == ([], False)


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("name", [None, "add", "get_weather"])
def test_tool_choice_forces_a_call(server, name, thinking):
    choice = {"type": "function", "function": {"name": name}} if name else "required"
    fields = {"tools": TOOLS, "enable_thinking": thinking}
    assert calls(server.chat("Good morning", **fields)) == []
    drafted, plain = (server.chat("Good morning", tool_choice=choice, draft=draft, **fields) for draft in (True, False))
    assert (finish(drafted), ids(drafted)) == ("tool_calls", ids(plain))
    assert name in (None, *(called for called, _ in calls(drafted)))


@pytest.mark.parametrize("strict", [False, True])
def test_a_tool_without_properties_and_one_with_a_huge_limit_can_be_called(server, strict):
    text = {"type": "string", "maxLength": 300000}
    schemas = {"ping": {}, "write_file": {"path": text, "content": text}}
    tools = [
        {
            "type": "function",
            "function": {"name": name, "strict": strict, "parameters": {"type": "object", "properties": properties}},
        }
        for name, properties in schemas.items()
    ]
    for name in schemas:
        choice = {"type": "function", "function": {"name": name}}
        reply = server.chat("Save to key.txt: 42", tools=tools, tool_choice=choice, enable_thinking=False)
        assert [called for called, _ in calls(reply)] == [name]


def test_only_a_strict_tool_is_refused_for_its_schema(server):
    def body(strict):
        schema = {"type": "object", "properties": {"numbers": {"type": "array", "$dynamicRef": "#list"}}}
        tool = {"type": "function", "function": {"name": "add", "parameters": schema, "strict": strict}}
        return chat_body("Add up [3, 14, 15].", tools=[tool], tool_choice="required")

    assert calls(server.json(CHAT, body(False))) == [("add", {"numbers": [3, 14, 15]})]
    assert "$dynamicRef" in server.json(CHAT, body(True), status=400)["error"]["message"]


def test_a_strict_tool_gets_only_what_its_schema_allows(server):
    properties = {"city": {"enum": ["Paris", "Rome"]}, "days": {"type": "integer", "minimum": 5, "maximum": 6}}
    schema = {"type": "object", "properties": properties, "required": ["city", "days"], "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": schema, "strict": True}}]
    made = calls(server.chat("What is the weather in Oslo for 3 days?", tools=tools, parallel_tool_calls=False))
    assert [name for name, _ in made] == ["get_weather"]
    assert made[0][1] in [{"city": city, "days": days} for city in ("Paris", "Rome") for days in (5, 6)]


def call(arguments, **more):
    return {
        "role": "assistant",
        "tool_calls": [{"id": "a", "function": {"name": "add", "arguments": arguments}}],
        **more,
    }


RESULT = {"role": "tool", "tool_call_id": "a", "content": "MARK"}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


@pytest.mark.parametrize(
    "history",
    [
        [RESULT, user("go on")],
        [user("go"), call('{"numbers": [1, 2'), RESULT],
        [user("go"), call(""), RESULT],
        [user("go"), call(None, content=None), RESULT],
        [user("go"), call({"numbers": [1]}), RESULT],
        [user("go"), call("[1, 2]"), RESULT],
        [user("go"), call("{}"), user("MARK")],
        [user("go"), RESULT, call("{}"), user("go")],
        [user("go"), call("{}"), {**RESULT, "content": {"value": "MARK"}}],
        [user("go"), call("{}"), {**RESULT, "content": [{"type": "text", "text": "MARK"}, IMAGE]}],
        [user("go"), {"role": "assistant", "function_call": {"name": "add"}}, {"role": "function", "content": "MARK"}],
        [user("go"), {"role": "assistant", "tool_calls": [{}, None]}, user("MARK")],
        [user([IMAGE]), {"role": "assistant", "content": "A cat."}, user("MARK")],
        [{"role": "assistant", "content": "MARK"}, user(""), user("go")],
        [{"role": "system", "content": "MARK"}],
    ],
)
def test_a_history_as_agents_leave_it_is_rendered(server, history):
    assert "MARK" in server.prompt_text(history, tools=TOOLS)


def test_a_call_is_rendered_in_its_own_spelling(server):
    text = server.prompt_text([user("go"), call('{"z": 1.50, "a": [1e3]}'), RESULT])
    assert "<parameter=z>\n1.50\n</parameter>\n<parameter=a>\n[1e3]\n</parameter>" in text
