"""One question in each conversational dialect, and what its reply says in words that all share."""

from dataclasses import dataclass

from served import token_id, user

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
COMPLETIONS = "/v1/completions"
CONVERSATIONAL = [CHAT, RESPONSES, MESSAGES]


@dataclass
class Said:
    reasoning: str
    content: str
    ids: list


def body_for(path, turns, **fields):
    """Greedy and with thinking on, unless the fields say otherwise."""
    turns = [user(turns)] if isinstance(turns, str) else turns
    history = {RESPONSES: {"input": turns}, COMPLETIONS: {"prompt": "Once"}}.get(path, {"messages": turns})
    thinking = {"thinking": {"type": "enabled"}} if path == MESSAGES and "think" not in str(fields) else {}
    return {**history, "temperature": 0, "max_tokens": 60, "return_token_ids": True, **thinking, **fields}


def call_text(name, **arguments):
    values = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


def forcing(server, text, lead="\t"):
    """Fields that make the model write `lead` and `text`.

    Beside `choices` the grammar allows calls of the model's own making. A bias on `lead` steers it away from those.
    """
    (first,) = server.json("/tokenize", {"prompt": lead})["tokens"]
    return {"choices": [lead + text], "logit_bias": {first: 100, token_id("<tool_call>"): -100}}


def _whole(path, reply):
    if path == CHAT:
        message = reply["choices"][0]["message"]
        return message["reasoning_content"] or "", message["content"] or ""
    if path == MESSAGES:
        return ("".join(block.get(key, "") for block in reply["content"]) for key in ("thinking", "text"))
    parts = [part for item in reply["output"] for part in item.get("content", [])]
    return ("".join(p["text"] for p in parts if p["type"] == kind) for kind in ("reasoning_text", "output_text"))


def _streamed(path, events):
    if path == RESPONSES:
        kinds = ("response.reasoning_text.delta", "response.output_text.delta")
        return ("".join(event["delta"] for event in events if event["type"] == kind) for kind in kinds)
    if path == CHAT:
        deltas, keys = [event["choices"][0]["delta"] for event in events], ("reasoning_content", "content")
    else:
        deltas, keys = [event.get("delta", {}) for event in events], ("thinking", "text")
    return ("".join(delta.get(key, "") for delta in deltas) for key in keys)


def say(server, path, turns, **fields):
    """Asks whole and streamed, which must agree."""
    body = body_for(path, turns, **fields)
    reply = server.json(path, body)
    texts = tuple(_whole(path, reply))
    assert tuple(_streamed(path, server.events(path, body))) == texts
    return Said(*texts, reply["tensorfold"]["token_ids"])


def refusal(server, path, body):
    whole, streamed = (server.json(path, {**body, "stream": stream}, status=400) for stream in (False, True))
    assert whole == streamed
    return whole["error"]["message"]


def prompt_of(server, path, turns, **fields):
    """Messages has no route that shows a prompt."""
    tokens = server.json(f"{path}/render", body_for(path, turns, **fields))["token_ids"]
    return server.json("/detokenize", {"tokens": tokens})["prompt"]
