"""Calls as models really write them. `choices` puts the words into the toy's mouth."""

import json
import shutil

import pytest
from served import FUNCTIONS, ROOT, TOOLS, TOY, Server, calls, chat_body, finish, message, token_id, user

BODY = "<function=add>\n<parameter=numbers>\n[1, 2]\n</parameter>\n</function>"
CALL = f"<tool_call>\n{BODY}\n</tool_call>"
ADD = ("add", {"numbers": [1, 2]})
OBJECT = '{"name": "add", "parameters": {"numbers": [1, 2]}}'


def writing(text):
    bias = {token_id("<tool_call>"): -100}
    return chat_body("Hi", tools=TOOLS, choices=[text], logit_bias=bias, enable_thinking=False, max_tokens=400)


def written(server, text):
    return server.json("/v1/chat/completions", writing(text))


def calls_in_other_dialects(server, text):
    """Of Responses and of Messages, each whole and streamed."""
    shared = {key: writing(text)[key] for key in ("choices", "logit_bias", "enable_thinking", "temperature")}
    body = shared | {"input": "Hi", "tools": [{"type": "function", **function} for function in FUNCTIONS]}
    found = [
        [(item["name"], json.loads(item["arguments"])) for item in reply["output"] if item["type"] == "function_call"]
        for reply in (server.json("/v1/responses", body), server.events("/v1/responses", body)[-1]["response"])
    ]
    tools = [{"name": function["name"], "input_schema": function["parameters"]} for function in FUNCTIONS]
    body = shared | {"messages": [user("Hi")], "tools": tools, "max_tokens": 400}
    reply = server.json("/v1/messages", body)
    assert reply["stop_reason"] == "tool_use"
    found.append([(block["name"], block["input"]) for block in reply["content"] if block["type"] == "tool_use"])
    streamed = []
    for event in server.events("/v1/messages", body):
        if event.get("content_block", {}).get("type") == "tool_use":
            streamed.append([event["content_block"]["name"], ""])
        elif "partial_json" in event.get("delta", {}):
            streamed[-1][1] += event["delta"]["partial_json"]
    return [*found, [(name, json.loads(arguments)) for name, arguments in streamed]]


@pytest.fixture(scope="module")
def bare_server(tmp_path_factory):
    model = shutil.copytree(TOY, tmp_path_factory.mktemp("bare") / "model")
    shutil.copy(ROOT / "tests/text_reference/templates/bare_json.jinja", model / "chat_template.jinja")
    with Server("--context", 2048, "--parallel", 1, "--drafts", 0, model=model) as running:
        yield running


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Ok.\n" + BODY, [ADD]),
        ("Ok.\n" + BODY + "\n</tool_call>", [ADD]),
        ("Ok.\n" + CALL.replace("numbers>", "numbers"), [ADD]),
        ("Like this:\n\n    ~~~\n\n" + CALL, [ADD]),
        ('Ok.\n<tool_call>\n{"name": "add", "arguments": {"numbers": [1, 2]\n</tool_call>\n' + CALL, [ADD, ADD]),
    ],
)
def test_a_call_that_was_plainly_made_arrives(server, text, expected):
    reply = written(server, text)
    assert (calls(reply), finish(reply)) == (expected, "tool_calls")
    assert calls_in_other_dialects(server, text) == [expected] * 4


@pytest.mark.parametrize("text", ["Ok. " + BODY, "```\n" + BODY, BODY.replace("add", "subtract"), "- ```\n  " + CALL])
def test_a_call_that_was_only_quoted_is_text(server, text):
    reply = written(server, text)
    assert (message(reply)["content"], calls(reply), finish(reply)) == (text, [], "stop")


def test_length_is_only_for_a_limit(server):
    reply = written(server, 'Ok.\n<tool_call>\n{"name": "add", "arguments": {"note": "half a')
    assert finish(reply) == "stop"
    assert message(reply)["tool_calls"][0]["function"]["arguments"] == '{"note": "half a'


def test_a_template_shows_its_own_tools(bare_server):
    prompt = bare_server.prompt_text("Hi", tools=TOOLS)
    assert json.dumps(TOOLS[0], indent=4) in prompt
    assert "<tool_call>" not in prompt


def test_a_reply_in_the_templates_own_format_is_a_call(server, bare_server):
    reply = written(bare_server, OBJECT)
    assert (calls(reply), finish(reply)) == ([ADD], "tool_calls")
    assert calls_in_other_dialects(bare_server, OBJECT) == [[ADD]] * 4
    events = bare_server.events("/v1/chat/completions", writing(OBJECT))
    deltas = [call["function"] for event in events for call in event["choices"][0]["delta"].get("tool_calls", [])]
    assert json.loads("".join(delta.get("arguments", "") for delta in deltas)) == ADD[1]
    unknown = OBJECT.replace("add", "subtract")
    assert message(written(bare_server, unknown))["content"] == unknown
    assert message(written(server, OBJECT))["content"] == OBJECT
