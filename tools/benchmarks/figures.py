"""The project's own figures for decoding and prompts."""

import argparse
import json
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks import server
from benchmarks.client import BenchError, Json
from benchmarks.measures import Ledger, Rates, prompt_rate, ratio, shown
from benchmarks.options import count, declare_json, write_json
from benchmarks.scenarios import REPLY_TOKENS, Scenarios

# A value, and the decoding runs that it came from.
Measured = tuple[float | None, list[Rates]]
Measure = Callable[[Scenarios], Measured]


@dataclass(frozen=True)
class Figure:
    name: str
    unit: str
    measure: Measure


def _value(measure: Callable[[Scenarios], float | None]) -> Measure:
    return lambda run: (measure(run), [])


def _rate(streams: int, mode: str) -> Measure:
    return lambda run: (run.decode(streams, mode).total, [run.decode(streams, mode)])


def _over(field: str, streams: int, mode: str, base: str = "greedy") -> Measure:
    def measure(run: Scenarios) -> Measured:
        whole, part = run.decode(streams, base), run.decode(streams, mode)
        return ratio(getattr(part, field), getattr(whole, field)), [part, whole]

    return measure


def _long_context(run: Scenarios) -> Measured:
    short, long = run.after_short_prompt(), run.after_long_prompt(131072)
    return ratio(long.rounds_a_second, short.rounds_a_second), [long, short]


GROUPS: dict[str, list[Figure]] = {
    "start": [
        Figure("ready", "s", _value(lambda run: run.server.ready_seconds)),
        Figure("weights", "GiB", _value(Scenarios.weights_gib)),
    ],
    "decode": [
        Figure("plain-1", "tok/s", _rate(1, "greedy/plain")),
        Figure("greedy-1", "tok/s", _rate(1, "greedy")),
        Figure("greedy-16", "tok/s", _rate(16, "greedy")),
        Figure("greedy-64", "tok/s", _rate(64, "greedy")),
    ],
    "sampling": [
        *(Figure(f"sampled-rounds-{n}", "x", _over("rounds_a_second", n, "sampled")) for n in (5, 16)),
        *(Figure(f"wide-rounds-{n}", "x", _over("rounds_a_second", n, "wide")) for n in (5, 16)),
        Figure("sampled-rate-16", "x", _over("total", 16, "sampled")),
    ],
    "drafting": [Figure(f"drafted-rate-{n}", "x", _over("total", n, "greedy", "greedy/plain")) for n in (1, 64)],
    "grammar": [
        Figure("grammar-rate", "x", _over("total", 1, "grammar")),
        Figure("grammar-rounds", "x", _over("rounds_a_second", 1, "grammar")),
    ],
    "ablation": [
        Figure(f"{mode}-{n}", "tok/s", _rate(n, mode)) for mode in ("greedy", "sampled") for n in (1, 2, 4, 5, 16)
    ],
    "curve": [Figure(f"greedy-{n}", "tok/s", _rate(n, "greedy")) for n in (1, 2, 4, 8, 16, 32, 64)],
    "latency": [
        Figure("first-token", "ms", _value(lambda run: run.short_first_token_ms(1))),
        Figure("first-token-5", "ms", _value(lambda run: run.short_first_token_ms(5))),
        Figure("kept-32k", "ms", _value(lambda run: run.kept_first_token_ms(32768))),
    ],
    "prompts": [
        Figure("cold-8k", "tok/s", _value(lambda run: prompt_rate(run.cold(8192, 1)))),
        Figure("cold-128k", "tok/s", _value(lambda run: prompt_rate(run.cold(131072, REPLY_TOKENS)))),
        Figure("rounds-128k", "x", _long_context),
    ],
    "load": [
        Figure("live-gap", "ms", _value(lambda run: run.longest_gap_ms(3, 65536))),
        Figure("burst", "s", _value(lambda run: run.burst_seconds(16, 30000, 128))),
    ],
    "small-card": [
        Figure("plain-1", "tok/s", _rate(1, "greedy/plain")),
        Figure("drafted-rate-1", "x", _over("total", 1, "greedy", "greedy/plain")),
        Figure("cold-8k", "tok/s", _value(lambda run: prompt_rate(run.cold(8192, 1)))),
        Figure("cold-32k", "tok/s", _value(lambda run: prompt_rate(run.cold(32000, 1)))),
        Figure("restored-32k", "x", _value(lambda run: run.restored_share(32768))),
    ],
    "pictures": [
        Figure("screenshot", "ms", _value(lambda run: run.screenshot_first_token_ms())),
        Figure("next-turn-10", "ms", _value(lambda run: run.next_turn_first_token_ms(10))),
        Figure("after-screenshot", "x", _value(lambda run: run.decoding_after_screenshot())),
        Figure("screenshot-gap", "ms", _value(lambda run: run.gap_beside_screenshots_ms(10))),
    ],
    "rollouts": [Figure("rollouts-256", "tok/s", _value(lambda run: run.rollout_rate(256, 128, 768)))],
}


def declare(parser: argparse.ArgumentParser) -> None:
    parser.epilog = " ".join(f"{group}: {', '.join(f.name for f in figures)}." for group, figures in GROUPS.items())
    parser.add_argument(
        "--only",
        default=",".join(name for name in GROUPS if name not in ("small-card", "pictures")),
        help="groups and figures, in the order to measure them",
    )
    parser.add_argument("--reps", type=count, default=1, help="runs of each rate; the median one is kept")
    parser.add_argument("--seconds", type=float, help="start no figure later than this after the command's start")
    parser.add_argument("--against", type=Path, metavar="FILE", help="an earlier --json whose replies must recur")
    parser.add_argument("--shrink", type=count, default=1, help="divide every length by this")
    declare_json(parser)
    server.declare(parser)


def chosen_figures(names: str) -> list[Figure]:
    known = {figure.name: figure for figures in GROUPS.values() for figure in figures}
    chosen: dict[str, Figure] = {}
    for name in names.split(","):
        if name not in GROUPS and name not in known:
            raise BenchError(f"--only takes the groups and figures that --help lists, not {name!r}")
        chosen |= {figure.name: known[figure.name] for figure in GROUPS.get(name) or [known[name]]}
    return list(chosen.values())


def read_results(path: Path) -> Json:
    try:
        results: Json = json.loads(path.read_text(encoding="utf-8-sig"))
        if {"decoding", "replies"} <= results.keys():
            return results
    except (ValueError, AttributeError):
        pass
    raise BenchError(f"{path}: expected what `figures --json` writes")


def _expert_traffic(before: dict[str, float], after: dict[str, float]) -> Json:
    """Empty for a server without an expert cache."""
    if "lockstep_link_bytes_per_second" not in after:
        return {}
    hits, misses, fetched = (
        after[name] - before[name]
        for name in (f"lockstep_expert_{n}_total" for n in ("hits", "misses", "fetched_bytes"))
    )
    link = after["lockstep_link_bytes_per_second"]
    return {"hit %": ratio(100 * hits, hits + misses), "GB fetched": fetched / 1e9, "link GB/s": link / 1e9}


def _measure(figure: Figure, scenarios: Scenarios) -> Json:
    start = time.perf_counter()
    row: Json = {"unit": figure.unit, "value": None}
    before = scenarios.server.client.metrics()
    try:
        row["value"], runs = figure.measure(scenarios)
        remark = " against ".join(f"{shown(run.total)} tok/s at {shown(run.tokens_a_round)} a round" for run in runs)
        if traffic := _expert_traffic(before, scenarios.server.client.metrics()):
            row["experts"] = traffic
            remark += "".join(f"; {name} {shown(value)}" for name, value in traffic.items())
    except BenchError as error:
        row["error"] = str(error)
        remark = f"FAILED: {error}"
    seconds = time.perf_counter() - start
    value = f"{shown(row['value']):>8} {figure.unit:<6}"
    print(f"{figure.name:<18}{value}  {seconds:5.1f} s  {remark}".rstrip(), flush=True)
    return row


def run(options: argparse.Namespace) -> bool:
    start = time.perf_counter()
    figures = chosen_figures(options.only)
    ledger = Ledger(read_results(options.against)["replies"]["fingerprints"] if options.against else {})
    rows: Json = {}
    with server.reach(options, options.serve) as served:
        print(f"{served.greeting}{'figure':<18}{'value':>8}{'took':>16}", flush=True)
        scenarios = Scenarios(served, ledger, options.reps, options.shrink)
        about = {"model": served.client.model, "command": options.serve, "shrink": options.shrink}
        for figure in figures:
            if options.seconds is not None and time.perf_counter() - start > options.seconds:
                print(f"{figure.name:<18}skipped: out of time")
                continue
            rows[figure.name] = _measure(figure, scenarios)
            decoding = [{"mode": mode, **asdict(rates)} for (mode, _), rates in scenarios.decoded.items()]
            write_json(options.json, about | {"figures": rows, "decoding": decoding, "replies": asdict(ledger)})
    print(f"replies: {ledger}")
    return ledger.clean and not any("error" in row for row in rows.values())
