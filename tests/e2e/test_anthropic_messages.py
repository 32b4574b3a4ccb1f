import json

import anthropic
import pytest
from served import FORECASTS, FUNCTIONS, SUM, TOOLS, WEATHER, ids, user

MESSAGES = "/v1/messages"
GREEDY = {"model": "claude-any", "max_tokens": 200, "extra_body": {"temperature": 0}}
CLAUDE_TOOLS = [
    {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]} for tool in FUNCTIONS
]


def ask(server, messages, **fields):
    body = {"messages": messages, "temperature": 0, "max_tokens": 200, "return_token_ids": True, **fields}
    return server.json(MESSAGES, body)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_loop(anthropic_client, streamed):
    def turn():
        request = {**GREEDY, "messages": history, "tools": CLAUDE_TOOLS, "thinking": {"type": "adaptive"}}
        if not streamed:
            return anthropic_client.messages.create(**request)
        with anthropic_client.messages.stream(**request) as stream:
            return stream.get_final_message()

    history = [user(WEATHER)]
    asked = turn()
    thinking, *uses = asked.content
    assert (asked.stop_reason, thinking.thinking, bool(thinking.signature)) == (
        "tool_use",
        "I need the forecast.",
        True,
    )
    assert [use.input for use in uses] == FORECASTS
    results = [
        {"type": "tool_result", "tool_use_id": use.id, "content": json.dumps({"degrees": degrees})}
        for use, degrees in zip(uses, (4, 21), strict=True)
    ]
    history += [{"role": "assistant", "content": asked.content}, user(results)]
    answer = turn()
    assert answer.stop_reason == "end_turn"
    assert answer.content[-1].text == "It is 4 degrees in Oslo. It is 21 degrees in Lima."
    read_before = asked.usage.input_tokens + asked.usage.cache_read_input_tokens + asked.usage.output_tokens
    assert answer.usage.cache_read_input_tokens >= read_before - 1


def test_the_first_event_holds_the_real_counts(server, anthropic_client):
    total = anthropic_client.messages.count_tokens(model="toy", messages=[user(SUM)]).input_tokens
    body = {"messages": [user(SUM)], "max_tokens": 5, "cache_salt": "counts"}
    for kept in (0, total - 1):
        events = server.events(MESSAGES, body)
        usage = events[0]["message"]["usage"]
        assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (total - kept, kept)
    assert [event["type"] for event in events[-3:]] == ["content_block_stop", "message_delta", "message_stop"]
    assert (events[-2]["delta"]["stop_reason"], events[-2]["usage"]["output_tokens"]) == ("max_tokens", 5)


def test_no_thinking_field_means_off_and_a_stop_string_is_named(anthropic_client):
    reply = anthropic_client.messages.create(**GREEDY, messages=[user(SUM)], stop_sequences=[" = "])
    assert [block.text for block in reply.content] == ["12 + 7"]
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", " = ")


def test_a_budget_and_a_last_turn_of_the_assistants(server):
    budgeted = ask(server, [user(SUM)], thinking={"type": "enabled", "budget_tokens": 3}, max_tokens=30)
    assert ids(budgeted) == ids(server.chat(SUM, thinking_budget=3, max_tokens=30))
    continued = ask(server, [user(SUM), {"role": "assistant", "content": "12 + 7 ="}])
    assert continued["content"] == [{"type": "text", "text": " 19"}]


def test_a_request_shaped_like_claude_codes(server):
    def request(billing):
        ephemeral = {"cache_control": {"type": "ephemeral"}}
        return {
            "system": [
                {"type": "text", "text": f"x-anthropic-billing-header: cch={billing};"},
                {"type": "text", "text": "You are a helpful assistant.", **ephemeral},
            ],
            "messages": [
                user([{"type": "text", "text": SUM, **ephemeral}]),
                {"role": "system", "content": "Be brief."},
            ],
            "tools": [*CLAUDE_TOOLS, {"type": "web_search_20250305", "name": "web_search"}],
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"},
            "context_management": {"edits": []},
            "metadata": {"user_id": "someone"},
            "max_tokens": 1,
        }

    assert server.fetch("/", method="HEAD") == (200, "")
    server.json(f"{MESSAGES}?beta=true", request("1a2b"))
    usage = server.json(f"{MESSAGES}?beta=true", request("ffff0"))["usage"]
    plain = [{"role": "system", "content": "You are a helpful assistant."}, *request("")["messages"]]
    expected = len(server.prompt_ids(plain, tools=TOOLS))
    assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (1, expected - 1)


def test_tool_choice(server):
    def used(question, choice):
        reply = ask(server, [user(question)], tools=CLAUDE_TOOLS, tool_choice=choice, max_tokens=100)
        return [block["name"] for block in reply["content"] if block["type"] == "tool_use"]

    assert used(WEATHER, {"type": "auto", "disable_parallel_tool_use": True}) == ["get_weather"]
    assert used(WEATHER, {"type": "none"}) == []
    assert used("Good morning", {"type": "tool", "name": "add"}) == ["add"]
    assert used("Good morning", {"type": "any"})


def test_a_cut_call_has_no_input(server):
    reply = ask(server, [user(WEATHER)], tools=CLAUDE_TOOLS, max_tokens=20)
    assert (reply["stop_reason"], reply["content"][-1]["input"]) == ("max_tokens", {})


def test_images(server, anthropic_client):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\].content\[0\].*image") as refusal:
        anthropic_client.messages.create(**GREEDY, messages=[user([image])])
    assert refusal.value.body["error"]["type"] == "invalid_request_error"

    def count(content):
        result = {"type": "tool_result", "tool_use_id": "a", "content": content}
        return server.json(f"{MESSAGES}/count_tokens", {"messages": [user("look"), user([result])]})

    assert count([image]) == count("[image left out]")


def test_overflow_has_the_words_that_start_compaction(anthropic_client):
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 2048 maximum"):
        anthropic_client.messages.create(**GREEDY, messages=[user("q " * 3000)], stream=True)
    assert [model.id for model in anthropic_client.models.list()] == ["flash-next"]
