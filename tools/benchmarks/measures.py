"""Rates from replies, and the count of replies that should have been equal."""

import itertools
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from benchmarks.client import Reply


@dataclass
class Rates:
    """A stream's first token starts its clock and is not counted. None: there was nothing to measure."""

    streams: int
    total: float | None = None  # tokens a second, from the first stream's first token to the last stream's last
    per_stream: float | None = None
    rounds_a_second: float | None = None  # as one stream sees them
    tokens_a_round: float | None = None
    first_token_ms: float | None = None  # the median


def ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None


def rates_of(replies: Sequence[Reply]) -> Rates:
    """With a failed request among them there are no rates: the others had the server to themselves."""
    if any(reply.error for reply in replies):
        return Rates(len(replies))
    tokens = sum(reply.tokens - 1 for reply in replies)
    span = max(reply.arrivals[-1] for reply in replies) - min(reply.arrivals[0] for reply in replies)
    stream_seconds = sum(reply.arrivals[-1] - reply.arrivals[0] for reply in replies)
    rounds = sum(reply.rounds or 0 for reply in replies) or None
    return Rates(
        len(replies),
        ratio(tokens, span),
        ratio(tokens, stream_seconds),
        ratio(rounds, stream_seconds),
        ratio(tokens, rounds),
        1000 * statistics.median(reply.first_token_seconds for reply in replies),
    )


def middle(runs: Sequence[Rates]) -> Rates:
    """The run with the median total, the lower of two; or one that failed."""
    ordered = sorted(runs, key=lambda run: run.total or 0)
    return ordered[0] if ordered[0].total is None else ordered[(len(ordered) - 1) // 2]


def prompt_rate(reply: Reply) -> float | None:
    return None if reply.error else ratio(reply.prompt_tokens, reply.first_token_seconds)


def longest_gap(arrivals: Sequence[float], start: float, end: float) -> float:
    """Of those that end after `start`. One that is still open at `end` counts as far as it has come."""
    times = [*(arrival for arrival in arrivals if arrival < end), end]
    return max(after - before for before, after in itertools.pairwise(times) if after > start)


def shown(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 100 or isinstance(value, int) else f"{value:#.3g}"


def print_row(cells: Iterable[object], first_width: int = 12) -> None:
    first, *rest = (shown(cell) if cell is None or isinstance(cell, float) else str(cell) for cell in cells)
    print(f"{first:<{first_width}}" + "".join(f"{cell:>14}" for cell in rest), flush=True)


@dataclass
class Ledger:
    """Compares each reply with the first one that had the same key."""

    fingerprints: dict[str, str] = field(default_factory=dict)
    equal: int = 0
    unequal: int = 0
    without_fingerprint: int = 0
    failed: int = 0

    def note(self, key: str, reply: Reply) -> None:
        if reply.error:
            self.failed += 1
            print(f"FAILED {key}: {reply.error}", flush=True)
        elif not reply.fingerprint:
            self.without_fingerprint += 1
        elif key not in self.fingerprints:
            self.fingerprints[key] = reply.fingerprint
        elif self.fingerprints[key] == reply.fingerprint:
            self.equal += 1
        else:
            self.unequal += 1
            print(f"UNEQUAL {key}: {self.fingerprints[key]}, then {reply.fingerprint}", flush=True)

    @property
    def clean(self) -> bool:
        return self.unequal == 0 and self.failed == 0

    def __str__(self) -> str:
        return (
            f"{self.equal} equal, {self.unequal} unequal, {self.without_fingerprint} without a fingerprint, "
            f"{self.failed} failed"
        )
