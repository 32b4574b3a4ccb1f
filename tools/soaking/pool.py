"""The requests that a soak draws from, and what is compared of their replies."""

import json
import math
import random
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from benchmarks.client import Json

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"

QUESTIONS = ["Tell me a story about Ada.", "What is 12 + 7?", "What is the weather in Oslo?", "Say é, 日本 and 😀."]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
# In any dialect, whole or streamed. Times, ids and counts of drafts and cached tokens rightly differ between runs.
COMPARED_TEXTS = {"text", "content", "reasoning_content", "thinking", "delta", "name", "arguments", "partial_json"}
COMPARED_VALUES = {"token_sha256", "logprob", "token_logprobs", "finish_reason", "stop_reason", "input", "error"}
SIDE_LISTS = {"reasoning_content", "other"}  # of log-probabilities: chunks interleave them with the answer's

Gist = dict[tuple[int, str], str]


@dataclass
class Entry:
    path: str
    body: Json
    solo: Gist


def _gather(value: Any, choice: int, gist: Gist, within: str = "") -> None:
    if isinstance(value, list):
        for item in value:
            _gather(item, choice, gist, within)
    if not isinstance(value, dict):
        return
    choices = value.get("choices", [])
    if len(choices) == 1:
        choice = choices[0]["index"]
    for key, member in value.items():
        if key == "choices":
            for item in member:
                _gather(item, item["index"], gist)
        elif key in COMPARED_TEXTS and isinstance(member, str):
            gist[choice, key] += member
        elif key in COMPARED_VALUES and member is not None:
            items = member if isinstance(member, list) else [member]
            gist[choice, within + key] += "".join(f"{item} " for item in items)
        elif key != "tensorfold" or len(choices) < 2:  # beside several choices, it repeats the first's
            _gather(member, choice, gist, f"{key}." if key in SIDE_LISTS else within)


def gist_of(payload: bytes) -> Gist:
    """Each choice's text, fingerprint and log-probabilities, joined so that the cuts between events do not count."""
    events = (
        [payload]
        if payload.startswith(b"{")
        else [line[6:] for line in payload.split(b"\n") if line.startswith(b"data: {")]
    )
    gist: Gist = defaultdict(str)
    _gather([json.loads(event) for event in events], 0, gist)
    return {key: text for key, text in gist.items() if text}


class PoolMaker:
    """Prompts are starts of a few stems, so that they share prefixes, branch, and push each other out of the cache."""

    def __init__(self, seed: int, vocabulary: int, prompt_tokens: int, reply_tokens: int) -> None:
        self.random = random.Random(seed)
        self.vocabulary = vocabulary
        self.prompt_tokens = prompt_tokens
        self.reply_tokens = reply_tokens
        self.id_stems = [self._ids(prompt_tokens) for _ in range(4)]
        self.text_stems = [" ".join(self.random.choices(QUESTIONS[:3], k=prompt_tokens)) for _ in range(4)]

    def _ids(self, count: int) -> list[int]:
        return [self.random.randrange(self.vocabulary) for _ in range(count)]

    def _length(self) -> int:
        return int(math.exp(self.random.uniform(0, math.log(self.prompt_tokens))))

    def _some(self, *options: Json) -> Json:
        """One of the options, or as often none."""
        return self.random.choice(options) if self.random.random() < 0.5 else {}

    def _turns(self) -> list[Json]:
        opening = self.random.choice(self.text_stems)[: self._length()]
        history = [{"role": "user", "content": opening}, {"role": "assistant", "content": "Yes."}]
        return [*history[: self.random.choice([0, 2])], {"role": "user", "content": self.random.choice(QUESTIONS)}]

    def _completion(self) -> Json:
        prompt = self.random.choice(self.id_stems)[: self._length()] + self._ids(self.random.randrange(3))
        extra = self._some({"logprobs": 2}, {"logprobs": 1, "echo": True}, {"n": 2}, {"regex": "[a-z ]{3,40}"})
        return {"prompt": prompt, **extra}

    def _chat(self) -> Json:
        tool = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
        extra = self._some(
            {"logprobs": True, "top_logprobs": 2},
            {"n": 3},
            {"thinking_budget": 2},
            {"enable_thinking": False, "tools": [tool], "tool_choice": "required"},
            {"enable_thinking": False, "response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}},
            {"enable_thinking": False, "stop": [" a", "."]},
        )
        return {"messages": self._turns(), **extra}

    def draw(self) -> tuple[str, Json]:
        path = self.random.choice([COMPLETIONS, COMPLETIONS, CHAT, CHAT, MESSAGES, RESPONSES])
        if path == COMPLETIONS:
            body = self._completion()
        elif path == CHAT:
            body = self._chat()
        else:
            body = {"messages" if path == MESSAGES else "input": self._turns()}
        sampling = self._some({"top_k": 0}, {"top_p": 0.9}, {"min_p": 0.05}, {"repetition_penalty": 1.2})
        return path, {
            **body,
            **sampling,
            "max_output_tokens" if path == RESPONSES else "max_tokens": self.random.randint(1, self.reply_tokens),
            "temperature": self.random.choice([0, 0.7, 1]),
            "seed": self.random.getrandbits(62),
            "stream": self.random.random() < 0.6,
        }

    def flood(self) -> tuple[str, Json]:
        """A stream too long for the socket's buffers and the server's mailbox: a stalled reader pauses it."""
        sizes = {"n": 16, "max_tokens": 100, "logprobs": 20}
        return COMPLETIONS, {"prompt": self._ids(4), "seed": 1, "ignore_eos": True, "stream": True, **sizes}
