"""The log-probabilities of an answer spell it, and no token is lost."""

import pytest
from dialects import CHAT, RESPONSES, body_for
from served import STORY, SUM, TOOLS, token_id

LISTS = ("reasoning_content", "content", "other")
CALL = "<tool_call>\n<function=add>\n</function>\n</tool_call>"
CASES = [
    (SUM, {}),
    (SUM, {"stop": "9"}),
    (SUM, {"stop": "= 1", "include_stop_str_in_output": True}),
    (SUM, {"max_tokens": 4}),
    (STORY, {"think": False, "stop": "e "}),
    (STORY, {"temperature": 9, "top_k": 0, "top_p": 1, "seed": 1, "thinking_budget": 2}),
    ("Repeat: fox 🦊 你好 golden drum", {"think": False}),
    ("Save to key.txt: 42", {"tools": TOOLS, "max_tokens": 100}),
    (
        SUM,
        {
            "tools": TOOLS,
            "choices": [f" One.\n{CALL}\nTwo."],
            "logit_bias": {token_id("<tool_call>"): -100},
            "max_tokens": 200,
        },
    ),
]


def spelled(entries):
    return bytes(byte for entry in entries for byte in entry["bytes"]).decode(errors="replace")


@pytest.mark.parametrize(("question", "fields"), CASES)
def test_in_chat(server, question, fields):
    body = body_for(CHAT, question, logprobs=True, **fields)
    (choice,) = server.json(CHAT, body)["choices"]
    lists = {key: choice["logprobs"].get(key, []) for key in LISTS}
    assert spelled(lists["content"]) == (choice["message"]["content"] or "")
    assert (choice["message"]["reasoning_content"] or "") in spelled(lists["reasoning_content"])
    assert sum(map(len, lists.values())) == len(choice["token_ids"])
    for draft in (True, False):
        chunks = [event["choices"][0]["logprobs"] or {} for event in server.events(CHAT, {**body, "draft": draft})]
        assert {key: [entry for chunk in chunks for entry in chunk.get(key, [])] for key in LISTS} == lists


@pytest.mark.parametrize(("question", "fields"), CASES)
def test_in_responses(server, question, fields):
    body = body_for(RESPONSES, question, top_logprobs=1, **fields)
    *events, last = server.events(RESPONSES, body)
    output = last["response"]["output"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == output
    for (part,) in (item["content"] for item in output if item["type"] == "message"):
        assert spelled(part["logprobs"]) == part["text"]
