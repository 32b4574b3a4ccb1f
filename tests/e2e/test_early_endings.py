"""No token or string ends a reply before it has its answer."""

import json

import pytest
from dialects import CHAT, COMPLETIONS, CONVERSATIONAL, body_for, say
from served import SUM, TOOLS, calls, finish, ids, message, token_id

END, CLOSE = token_id("<|im_end|>"), token_id("</think>")
SMALL_SUM = "What is 2 + 3?"
PAIR = {
    "type": "object",
    "properties": {"a": {"const": 10}, "b": {"const": 20}},
    "required": ["a", "b"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("path", CONVERSATIONAL)
@pytest.mark.parametrize("bias", [15, 100])
def test_an_end_token_in_the_reasoning_closes_it_as_a_budget_does(server, path, bias):
    said = say(server, path, SMALL_SUM, logit_bias={END: bias})
    assert said.content.strip()
    assert said.ids.index(END) == len(said.ids) - 1
    assert len(said.reasoning) < len(say(server, path, SMALL_SUM).reasoning)
    budget = len(server.json("/tokenize", {"prompt": said.reasoning})["tokens"])
    if budget:
        assert say(server, path, SMALL_SUM, logit_bias={END: bias}, thinking_budget=budget) == said


@pytest.mark.parametrize(
    "fields",
    [
        {"logit_bias": {END: 15}},
        {"logit_bias": {END: 100}},
        {"logit_bias": {END: 100}, "thinking_budget": 2, "min_tokens": 2},
        {"logit_bias": {END: 12}, "temperature": 1, "seed": 3, "n": 4, "presence_penalty": 0.5},
    ],
)
def test_an_overruled_end_leaves_the_reply_exact(server, fields):
    drafted = server.chat(SUM, logprobs=True, **fields)
    assert (
        server.chat(SUM, logprobs=True, draft=False, cache=False, **fields)["choices"][0]["logprobs"]
        == (drafted["choices"][0]["logprobs"])
    )
    for choice in drafted["choices"]:
        assert choice["message"]["content"].strip()
        generated = [entry["logprob"] for entries in choice["logprobs"].values() for entry in entries]
        scored = server.complete(choice["prompt_token_ids"] + choice["token_ids"], echo=True, max_tokens=0, logprobs=0)
        assert scored["choices"][0]["logprobs"]["token_logprobs"][len(choice["prompt_token_ids"]) :] == generated


def test_a_grammar_does_not_change_where_the_reasoning_ends(server):
    free, guided = (server.chat(SMALL_SUM, logit_bias={END: 15}, **more) for more in ({}, {"regex": r"[^<]+"}))
    assert ids(guided) == ids(free)


def test_calls_that_end_the_reasoning_are_the_answer(server):
    reply = server.chat("Add up [3, 14, 15].", tools=TOOLS, logit_bias={CLOSE: -100, token_id("<tool_call>"): 8})
    assert (calls(reply), finish(reply)) == ([("add", {"numbers": [3, 14, 15]})], "tool_calls")
    assert CLOSE not in ids(reply)


def test_a_stop_token_of_the_request_ends_the_reasoning_too(server):
    third = ids(server.chat(SUM))[2]
    reply = server.chat(SUM, stop_token_ids=[third])
    assert (ids(reply)[-1], message(reply)["content"], CLOSE in ids(reply)) == (third, "", False)


@pytest.mark.parametrize("path", CONVERSATIONAL)
def test_no_stop_cuts_a_constrained_value(server, path):
    fields = {"guided_json": PAIR, "think": False}
    whole = say(server, path, SUM, **fields)
    assert json.loads(whole.content) == {"a": 10, "b": 20}
    assert say(server, path, SUM, stop=[","], **fields) == whole
    assert say(server, path, SUM, stop_token_ids=whole.ids[:3], **fields) == whole
    assert say(server, path, SUM, stop=[" "], choices=["New York"]).content == "New York"


def test_nor_in_a_completion(server):
    reply = server.json(COMPLETIONS, body_for(COMPLETIONS, "", regex="a,b", stop=","))
    assert (reply["choices"][0]["text"], finish(reply)) == ("a,b", "stop")


def test_nor_a_call_that_is_required(server):
    fields = {"tools": TOOLS, "tool_choice": "required", "think": False, "max_tokens": 200}
    whole = server.json(CHAT, body_for(CHAT, "Add up [3, 14, 15].", **fields))
    stopped = server.json(CHAT, body_for(CHAT, "Add up [3, 14, 15].", stop_token_ids=ids(whole)[:8], **fields))
    assert calls(stopped) == calls(whole) != []
