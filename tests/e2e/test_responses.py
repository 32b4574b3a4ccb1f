import json

import openai
import pytest
from served import FORECASTS, FUNCTIONS, SUM, TOOLS, WEATHER, ids, user

RESPONSES = "/v1/responses"
FLAT_TOOLS = [{"type": "function", **function} for function in FUNCTIONS]


def respond(server, items, **fields):
    return server.json(RESPONSES, {"input": items, "temperature": 0, "return_token_ids": True, **fields})


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_loop(openai_client, streamed):
    def turn():
        request = {"model": "toy", "input": history, "tools": FLAT_TOOLS, "temperature": 0}
        if not streamed:
            return openai_client.responses.create(**request)
        with openai_client.responses.stream(**request) as stream:
            return stream.get_final_response()

    history = [user(WEATHER)]
    asked = turn()
    reasoning, *made = asked.output
    assert (asked.status, reasoning.content[0].text) == ("completed", "I need the forecast.")
    assert [json.loads(call.arguments) for call in made] == FORECASTS
    history += asked.output
    for call, degrees in zip(made, (4, 21), strict=True):
        history.append({"type": "function_call_output", "call_id": call.call_id, "output": f'{{"degrees": {degrees}}}'})
    answer = turn()
    assert answer.output_text == "It is 4 degrees in Oslo. It is 21 degrees in Lima."
    assert answer.usage.input_tokens_details.cached_tokens >= asked.usage.total_tokens - 1


def test_a_stream_agrees_with_its_final_output(server):
    events = server.events(RESPONSES, {"input": "Save to key.txt: 42", "tools": FLAT_TOOLS, "temperature": 0})
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.completed")
    output = events[-1]["response"]["output"]
    assert [item["type"] for item in output] == ["reasoning", "message", "function_call"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == output
    for index, item in enumerate(output):
        deltas = [event for event in events if event.get("item_id") == item["id"] and "delta" in event]
        assert "".join(event["delta"] for event in deltas) == (item.get("arguments") or item["content"][0]["text"])
        assert {event["output_index"] for event in deltas} == {index}
        assert item["type"] == "function_call" or {event["content_index"] for event in deltas} == {0}


def test_the_same_conversation_gives_the_same_tokens_in_every_dialect(server):
    system, thought, arguments = "You are a helpful assistant.", "The tool can add.", '{"numbers": [3, 14.0]}'
    fields = {"temperature": 1, "seed": 9, "cache_salt": "dialects", "return_token_ids": True}
    function = {"name": "add", "arguments": arguments}
    chat = server.chat(
        [
            {"role": "system", "content": system},
            user("Add up [3, 14]."),
            {"role": "assistant", "reasoning": thought, "tool_calls": [{"id": "c", "function": function}]},
            {"role": "tool", "tool_call_id": "c", "content": "17"},
        ],
        tools=TOOLS,
        **fields,
    )
    response = respond(
        server,
        [
            user([{"type": "input_text", "text": "Add up [3, 14]."}]),
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": thought}], "content": None},
            {"type": "function_call", "call_id": "c", **function},
            {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_text", "text": "17"}]},
        ],
        instructions=system,
        tools=FLAT_TOOLS,
        **fields,
    )
    blocks = [
        {"type": "thinking", "thinking": thought, "signature": "any"},
        {"type": "tool_use", "id": "c", "name": "add", "input": json.loads(arguments)},
    ]
    messages = [
        user("Add up [3, 14]."),
        {"role": "assistant", "content": blocks},
        user([{"type": "tool_result", "tool_use_id": "c", "content": "17"}]),
    ]
    tools = [{"name": f["name"], "description": f["description"], "input_schema": f["parameters"]} for f in FUNCTIONS]
    body = {"system": system, "messages": messages, "tools": tools, "thinking": {"type": "adaptive"}, **fields}
    claude = server.json("/v1/messages", body)

    assert ids(chat) == ids(response) == ids(claude)
    # Only the very same prompt is found whole in the cache.
    kept = chat["usage"]["prompt_tokens"] - 1
    assert response["usage"]["input_tokens_details"]["cached_tokens"] == kept == response["usage"]["input_tokens"] - 1
    assert (claude["usage"]["cache_read_input_tokens"], claude["usage"]["input_tokens"]) == (kept, 1)


def test_a_request_shaped_like_codexs(server):
    custom = {"type": "custom", "name": "apply_patch", "format": {"type": "text"}}
    tools = [{"type": "web_search"}, custom, {"type": "namespace", "name": "sky", "tools": FLAT_TOOLS[:1]}]
    history = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Be brief."}]},
        user("Hello"),
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "opaque"},
        {"type": "web_search_call", "id": "ws", "status": "completed"},
        {"type": "custom_tool_call", "call_id": "a", "name": "apply_patch", "input": "*** Begin"},
        {"type": "custom_tool_call_output", "call_id": "a", "output": "ok"},
        {"type": "local_shell_call", "call_id": "b", "action": {"type": "exec", "command": ["ls"]}},
        {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_image", "image_url": "data:,"}]},
        user("What is the weather in Oslo for 3 days?"),
    ]
    fields = {"tools": tools, "reasoning": None, "store": False, "include": ["reasoning.encrypted_content"]}
    choice = {"type": "function", "name": "get_weather", "namespace": "sky"}
    call = respond(server, history, tool_choice=choice, max_output_tokens=150, **fields)["output"][-1]
    assert (call["type"], call["namespace"], call["name"]) == ("function_call", "sky", "get_weather")


def test_a_custom_tool_gets_one_string(server):
    body = {
        "input": "Save to key.txt: golden drum",
        "tools": [{"type": "custom", "name": "write_file"}],
        "tool_choice": {"type": "custom", "name": "write_file"},
        "temperature": 0,
        "max_output_tokens": 100,
    }
    events = server.events(RESPONSES, body)
    call = events[-1]["response"]["output"][-1]
    streamed = "".join(event["delta"] for event in events if event["type"] == "response.custom_tool_call_input.delta")
    assert (call["type"], call["status"], call["input"]) == ("custom_tool_call", "completed", streamed)
    assert streamed


def test_a_summary_repeats_the_reasoning_for_clients_that_show_nothing_else(openai_client):
    request = {"model": "toy", "input": SUM, "temperature": 0}
    assert openai_client.responses.create(**request).output[0].summary == []
    with openai_client.responses.stream(**request, reasoning={"summary": "auto"}) as stream:
        events = [event for event in stream if event.type.startswith("response.reasoning_summary_")]
        reasoning = stream.get_final_response().output[0]
    added, *deltas, done, part_done = events
    assert (added.part.text, part_done.part.text) == ("", done.text)
    assert "".join(event.delta for event in deltas) == done.text == "I add 12 and 7 and get 19."
    assert [part.text for part in reasoning.summary] == [part.text for part in reasoning.content] == [done.text]


def test_encrypted_content_alone_brings_the_reasoning_back(server):
    reasoning, answer = respond(server, SUM, include=["reasoning.encrypted_content"])["output"]
    sealed = {"type": "reasoning", "summary": [], "encrypted_content": reasoning["encrypted_content"]}
    prompts = [server.json(f"{RESPONSES}/render", {"input": [user(SUM), item, answer]}) for item in (reasoning, sealed)]
    assert prompts[0] == prompts[1]


def test_logprobs_cover_the_answer(openai_client):
    request = {"model": "toy", "input": SUM, "temperature": 0, "top_logprobs": 2}
    text = openai_client.responses.create(**request).output[-1].content[0]
    assert "".join(entry.token for entry in text.logprobs) == text.text == "12 + 7 = 19"
    deltas = [
        e for e in openai_client.responses.create(**request, stream=True) if e.type == "response.output_text.delta"
    ]
    assert [entry.logprob for delta in deltas for entry in delta.logprobs] == [entry.logprob for entry in text.logprobs]


def test_a_limit_leaves_the_response_incomplete(server):
    last = server.events(RESPONSES, {"input": WEATHER, "tools": FLAT_TOOLS, "temperature": 0, "max_output_tokens": 30})[
        -1
    ]
    assert (last["type"], last["response"]["incomplete_details"]) == (
        "response.incomplete",
        {"reason": "max_output_tokens"},
    )
    assert [item["status"] for item in last["response"]["output"]] == ["completed", "incomplete"]


def test_overflow_fails_a_stream_and_refuses_a_whole_request(server):
    last = server.events(RESPONSES, {"input": "q " * 3000})[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")
    assert server.json(RESPONSES, {"input": "q " * 3000}, status=400)["error"]["code"] == "context_length_exceeded"
    assert "truncation" in server.json(RESPONSES, {"input": "q " * 3000, "truncation": "auto"}, 400)["error"]["message"]


def test_no_conversation_is_stored(openai_client):
    with pytest.raises(openai.BadRequestError, match="previous_response_id") as refusal:
        openai_client.responses.create(model="toy", input="Hello", previous_response_id="resp_1")
    assert refusal.value.param == "previous_response_id"
