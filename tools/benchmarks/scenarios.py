"""The measurements behind the figures. Each is made once, however many figures use it."""

import re
import secrets
import statistics

from benchmarks.client import BenchError, Json, Reply
from benchmarks.measures import Ledger, Rates, longest_gap, middle, prompt_rate, rates_of
from benchmarks.screenshots import screenshot
from benchmarks.server import Server
from benchmarks.workloads import GREEDY, PROMPT_TOKENS, SAMPLED, Decoder, exactly, random_ids

REPLY_TOKENS = 256
SHORT_PROMPT_TOKENS = 30
PAGE_TOKENS = 64
QUICK_REPEATS = 5  # of what takes milliseconds


def _middle_in_rounds(runs: list[Rates]) -> Rates:
    """A reply whose drafts are often kept gets longer rounds, so the median run by tokens is not the one by rounds."""
    return sorted(runs, key=lambda rates: rates.rounds_a_second or 0)[(len(runs) - 1) // 2]


class Scenarios:
    def __init__(self, server: Server, ledger: Ledger, reps: int, shrink: int) -> None:
        self.server = server
        self._client = server.client
        self._ledger = ledger
        self._reps = reps
        self._shrink = shrink
        self._decoder = Decoder(server, ledger, max(REPLY_TOKENS // shrink, 8), self._size(PROMPT_TOKENS))
        self._cold: dict[int, list[Reply]] = {}
        self._runs: dict[tuple[str, int], list[Rates]] = {}
        self._client.alone(self._fresh(PROMPT_TOKENS, 2))  # nothing is timed on a server's first request

    def _size(self, tokens: int) -> int:
        return max(tokens // self._shrink, min(tokens, 8))

    def _fresh(self, prompt_tokens: int, tokens: int) -> Json:
        """A request with a prompt that no cache can hold."""
        prompt = random_ids(secrets.token_hex(8), self._size(prompt_tokens), self.server.vocabulary)
        return {"prompt": prompt} | GREEDY | exactly(self._size(tokens))

    def _checked(self, replies: list[Reply]) -> list[Reply]:
        if failed := [reply for reply in replies if reply.error]:
            self._ledger.failed += len(failed)
            raise BenchError(f"{len(failed)} of {len(replies)} requests failed: {failed[0].error}")
        return replies

    def weights_gib(self) -> float | None:
        found = re.search(r"weights\D{0,40}?([\d.]+) ([GM])iB", self.server.greeting, re.IGNORECASE)
        return float(found[1]) / (1 if found[2] == "G" else 1024) if found else None

    def decode(self, streams: int, mode: str) -> Rates:
        if (mode, streams) not in self._runs:
            self._runs[mode, streams] = [self._decoder.measure(streams, mode) for _ in range(self._reps)]
        return middle(self._runs[mode, streams])

    @property
    def decoded(self) -> dict[tuple[str, int], Rates]:
        return {cell: middle(runs) for cell, runs in self._runs.items()}

    def cold(self, prompt_tokens: int, tokens: int) -> Reply:
        if prompt_tokens not in self._cold:
            self._cold[prompt_tokens] = self._checked(
                [self._client.alone(self._fresh(prompt_tokens, tokens)) for _ in range(self._reps)]
            )
        return sorted(self._cold[prompt_tokens], key=lambda reply: prompt_rate(reply) or 0)[(self._reps - 1) // 2]

    def short_first_token_ms(self, streams: int) -> float:
        replies = []
        for _ in range(QUICK_REPEATS):
            replies += self._checked(
                self._client.together([self._fresh(SHORT_PROMPT_TOKENS, 4) for _ in range(streams)])
            )
        return 1000 * statistics.median(reply.first_token_seconds for reply in replies)

    def kept_first_token_ms(self, prompt_tokens: int) -> float:
        body = self._fresh(prompt_tokens, 4)
        replies = self._checked([self._client.alone(body) for _ in range(1 + QUICK_REPEATS)])
        key = f"kept prompt {secrets.token_hex(4)}"
        for reply in replies:
            self._ledger.note(key, reply)
        return 1000 * statistics.median(reply.first_token_seconds for reply in replies[1:])

    def restored_share(self, prompt_tokens: int) -> float:
        """The time to the first token once other prompts have pushed one out of the device's cache, over its first."""
        body = self._fresh(prompt_tokens - 1, 1)
        (first,) = self._checked([self._client.alone(body)])
        before = self._client.metrics()
        for _ in range(int(before.get("lockstep_pages", 0)) * PAGE_TOKENS // self._size(prompt_tokens) + 1):
            self._checked([self._client.alone(self._fresh(prompt_tokens - 1, 1))])
        (again,) = self._checked([self._client.alone(body)])
        name = "lockstep_restored_tokens_total"
        if self._client.metrics().get(name, 0) == before.get(name, 0):
            raise BenchError("the prompt did not come back from host memory or a folder")
        key = f"restored prompt {secrets.token_hex(4)}"
        self._ledger.note(key, first)
        self._ledger.note(key, again)
        return again.first_token_seconds / first.first_token_seconds

    def _seconds_for(self, bodies: list[Json]) -> float:
        replies = self._checked(self._client.together(bodies))
        return max(reply.arrivals[-1] for reply in replies) - min(reply.sent for reply in replies)

    def burst_seconds(self, streams: int, prompt_tokens: int, tokens: int) -> float:
        return self._seconds_for([self._fresh(prompt_tokens, tokens) for _ in range(streams)])

    def rollout_rate(self, streams: int, prompt_tokens: int, tokens: int) -> float:
        """Sampled tokens a second, from the first request's sending to the last token."""
        bodies = [self._fresh(prompt_tokens, tokens) | SAMPLED | {"seed": seed} for seed in range(self._size(streams))]
        return len(bodies) * self._size(tokens) / self._seconds_for(bodies)

    def longest_gap_ms(self, prompts: int, prompt_tokens: int) -> float:
        """In a live stream, from the sending of the long prompts to the last one's first token."""
        return self._gap_beside_ms([self._fresh(prompt_tokens, 1) for _ in range(prompts)], prompt_tokens)

    def _gap_beside_ms(self, bodies: list[Json], live_tokens: int) -> float:
        (live,) = self._client.launch([self._fresh(PROMPT_TOKENS, live_tokens)])
        try:
            live.begun.wait()
            replies = self._checked(self._client.together(bodies))
        finally:
            live.hang_up()
        start, end = min(reply.sent for reply in replies), max(reply.arrivals[0] for reply in replies)
        stream = live.reply()
        if not stream.arrivals or live.ended < end:
            raise BenchError(f"the live stream ended before the prompts were read: {stream.error or 'at its limit'}")
        return 1000 * longest_gap(stream.arrivals, start, end)

    def after_long_prompt(self, prompt_tokens: int) -> Rates:
        self.cold(prompt_tokens, REPLY_TOKENS)
        return _middle_in_rounds([rates_of([reply]) for reply in self._cold[prompt_tokens]])

    def after_short_prompt(self) -> Rates:
        self.decode(1, "greedy")
        return _middle_in_rounds(self._runs["greedy", 1])

    def _showing(self, images: int, tokens: int) -> Json:
        parts = [screenshot(max(1920 // self._shrink, 64), max(1080 // self._shrink, 64)) for _ in range(images)]
        content = [*parts, {"type": "text", "text": "What is on the screen?"}]
        return {"messages": [{"role": "user", "content": content}]} | GREEDY | exactly(self._size(tokens))

    def screenshot_first_token_ms(self) -> float:
        replies = self._checked([self._client.alone(self._showing(1, 1)) for _ in range(QUICK_REPEATS)])
        return 1000 * statistics.median(reply.first_token_seconds for reply in replies)

    def next_turn_first_token_ms(self, images: int) -> float:
        body = self._showing(images, 1)
        replies = [self._client.alone(body)]
        for turn in range(QUICK_REPEATS):
            body["messages"] += [
                {"role": "assistant", "content": "Text."},
                {"role": "user", "content": f"Line {turn}?"},
            ]
            replies.append(self._client.alone(body))
        return 1000 * statistics.median(reply.first_token_seconds for reply in self._checked(replies)[1:])

    def decoding_after_screenshot(self) -> float:
        """Over decoding after as much text. Both are plain, so that the drafts' luck has no part in it."""
        ratios = []
        for _ in range(self._reps):
            seen = self._client.alone(self._showing(1, REPLY_TOKENS) | {"draft": False})
            read = self._client.alone(self._fresh(seen.prompt_tokens, REPLY_TOKENS) | {"draft": False})
            after_image, after_text = (one.arrivals[-1] - one.arrivals[0] for one in self._checked([seen, read]))
            ratios.append(after_text / after_image)
        return statistics.median(ratios)

    def gap_beside_screenshots_ms(self, images: int) -> float:
        return self._gap_beside_ms([self._showing(images, 1)], 16384)
