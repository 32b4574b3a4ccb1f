"""`mark_drafts`: which tokens, and which text, accepted drafts gave."""

import pytest
from served import STORY, TOOLS, WEATHER, chat_body, ids, message

CHAT = "/v1/chat/completions"


def text_of(delta):
    calls = "".join(call["function"]["arguments"] for call in delta.get("tool_calls", []))
    return delta.get("content", "") + delta.get("reasoning_content", "") + calls


def test_each_token_has_a_mark_and_the_reply_is_the_same(server):
    marked = server.chat(STORY, mark_drafts=True)
    marks = marked["speculative"]["from_draft"]
    assert len(marks) == len(ids(marked))
    assert sum(marks) == marked["speculative"]["accepted"] > 0
    assert marks[0] is False

    unmarked = server.chat(STORY)
    assert (ids(unmarked), message(unmarked)) == (ids(marked), message(marked))
    assert "from_draft" not in unmarked["speculative"]
    assert not any(server.chat(STORY, mark_drafts=True, draft=False)["speculative"]["from_draft"])


def test_a_chunk_is_marked_as_its_tokens_are(server):
    events = server.events(CHAT, chat_body("Count from 1 to 30.", mark_drafts=True, enable_thinking=False))
    chunks = [event["choices"][0] for event in events]
    by_chunk = [chunk["from_draft"] for chunk in chunks for _ in text_of(chunk["delta"])]
    tokens = zip(ids(events[-1])[:-1], events[-1]["speculative"]["from_draft"], strict=False)
    by_token = [mark for token, mark in tokens for _ in server.json("/detokenize", {"tokens": [token]})["prompt"]]
    assert by_chunk == by_token
    assert set(by_chunk) == {True, False}


@pytest.mark.parametrize(("prompt", "fields"), [("Repeat: fox 🦊 你好 drum", {}), (WEATHER, {"tools": TOOLS})])
def test_marks_lose_no_text(server, prompt, fields):
    def streamed(**more):
        return [event["choices"][0] for event in server.events(CHAT, chat_body(prompt, **fields, **more))]

    marked, plain = streamed(mark_drafts=True), streamed()
    assert "".join(text_of(chunk["delta"]) for chunk in marked) == "".join(text_of(chunk["delta"]) for chunk in plain)
    assert all("from_draft" in chunk for chunk in marked if text_of(chunk["delta"]))
    assert not any("from_draft" in chunk for chunk in plain)
