"""Prompts and settings. Streams never share a prompt: those that say the same thing share experts, and look fast."""

import random
from dataclasses import dataclass, field

from benchmarks.client import Json
from benchmarks.measures import Ledger, Rates, rates_of
from benchmarks.server import Server

GREEDY: Json = {"temperature": 0}
SAMPLED: Json = {"temperature": 1, "top_k": 20, "top_p": 0.95}
PLAIN: Json = {"draft": False}
PROMPT_TOKENS = 1024
KINDS = ("code", "chat", "random")

# Enough fields that no reply of a few hundred tokens reaches the end.
_FIELDS = [f"note_{index}" for index in range(64)]
_SCHEMA = {"type": "object", "properties": {name: {"type": "string"} for name in _FIELDS}, "required": _FIELDS}

# A mode's name, less any suffix after "/", says which replies must be equal.
MODES: dict[str, Json] = {
    "greedy": GREEDY,
    "greedy/plain": GREEDY | PLAIN,
    "sampled": SAMPLED,
    "wide": SAMPLED | {"top_k": 0},
    "grammar": GREEDY | {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": _SCHEMA}}},
}

_PROGRAMS = ("an LRU cache", "a CSV parser", "a rate limiter", "a trie", "a job queue", "a diff tool", "a ring buffer")
_LANGUAGES = ("Python", "Rust", "Go", "C++", "TypeScript", "Java", "Ruby", "Kotlin", "Swift", "C#")
_SUBJECTS = ("tides", "inflation", "vaccines", "sourdough", "monsoons", "jet engines", "the printing press")
_READERS = ("child", "nurse", "farmer", "lawyer", "pilot", "poet", "chemist", "tourist", "carpenter", "banker")


def random_ids(seed: str, tokens: int, vocabulary: int) -> list[int]:
    return random.Random(seed).choices(range(vocabulary), k=tokens)


def user_says(text: str) -> Json:
    return {"messages": [{"role": "user", "content": text}]}


def prompt_of(kind: str, index: int, vocabulary: int, tokens: int = PROMPT_TOKENS) -> Json:
    def pick(words: tuple[str, ...]) -> str:
        return words[index % len(words)]

    if kind == "code":
        return user_says(f"Task {index}: write {pick(_PROGRAMS)} in {pick(_LANGUAGES)}, with comments and tests.")
    if kind == "chat":
        return user_says(f"Question {index}: explain {pick(_SUBJECTS)} to a {pick(_READERS)}, at length.")
    return {"prompt": random_ids(f"stream {index}", tokens, vocabulary)}


def exactly(tokens: int, seed: int = 0) -> Json:
    return {"max_tokens": tokens, "ignore_eos": True, "seed": seed}


@dataclass
class Decoder:
    """Streams that each have their own prompt of random ids, which the server has read before the clock starts."""

    server: Server
    ledger: Ledger
    tokens: int
    prompt_tokens: int = PROMPT_TOKENS
    _warmed: set[str] = field(default_factory=set)
    _read: int = 0

    def _bodies(self, streams: range, mode: str, tokens: int) -> list[Json]:
        return [
            prompt_of("random", index, self.server.vocabulary, self.prompt_tokens)
            | MODES[mode]
            | exactly(tokens, index)
            for index in streams
        ]

    def measure(self, streams: int, mode: str) -> Rates:
        client = self.server.client
        if streams > self._read:
            client.together(self._bodies(range(self._read, streams), "greedy", 1))
            self._read = streams
        if mode not in self._warmed:  # a grammar is compiled here
            client.together(self._bodies(range(1), mode, 8))
            self._warmed.add(mode)
        replies = client.together(self._bodies(range(streams), mode, self.tokens))
        for index, reply in enumerate(replies):
            self.ledger.note(f"{mode.partition('/')[0]} stream {index}, {self.prompt_tokens}+{self.tokens}", reply)
        if missed := sum(
            reply.cached_tokens is not None and reply.cached_tokens < reply.prompt_tokens - 1 for reply in replies
        ):
            print(f"note: {missed} of {streams} prompts were not wholly in the cache", flush=True)
        return rates_of(replies)
