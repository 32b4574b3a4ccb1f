#!/usr/bin/env python3
"""Starts a server and throws mixed requests at it, good and bad. It must not crash, leak or grow, and every reply that
finishes must equal the one that it gives alone, without drafts or cache. It needs only Python's standard library."""

import argparse
import contextlib
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.client import NETWORK_ERRORS, BenchError, Client
from benchmarks.options import count
from benchmarks.server import reach
from soaking.pool import Entry, PoolMaker
from soaking.visits import MIX, Fault, Visitor
from soaking.watch import Holdings, Watch, await_health

LAPS = 10
WARM_LAPS = 3  # buffers and the cache reach their sizes in these
STALLED_LAPS = (1, 4, 7)


class Lap:
    """A share of the requests, which the clients take until it is used up."""

    def __init__(self, requests: int, seconds: float) -> None:
        self.left = requests
        self.deadline = time.monotonic() + seconds
        self.visits: Counter[str] = Counter()
        self.lock = threading.Lock()
        self.over = threading.Event()

    def _take(self, name: str) -> bool:
        with self.lock:
            if self.left == 0 or time.monotonic() > self.deadline:
                return False
            self.left -= 1
            self.visits[name] += 1
            return True

    def run(self, visitor: Visitor) -> None:
        try:
            with contextlib.closing(visitor.kept):
                while not self.over.is_set():
                    visit = visitor.random.choices(list(MIX), list(MIX.values()))[0]
                    if not self._take(visit.__name__):
                        break
                    visit(visitor)
        finally:
            self.over.set()

    def stall(self, visitor: Visitor, flood: Entry) -> None:
        """Reads nothing until the others are done, which they can only be if it gives its lanes up."""
        if self._take("stall"):
            visitor.stall(flood, self.over.wait)


def run_solo(visitor: Visitor, vocabulary: int, options: argparse.Namespace) -> Entry:
    """Fills the visitor's pool, and returns the flood."""
    maker = PoolMaker(options.seed, vocabulary, options.prompt_tokens, options.reply_tokens)
    start = time.monotonic()
    with contextlib.closing(visitor.kept):
        visitor.pool.extend(visitor.solo(*maker.draw()) for _ in range(options.pool))
        flood = visitor.solo(*maker.flood())
    print(f"{options.pool + 1} solo runs in {time.monotonic() - start:.0f} s", flush=True)
    return flood


def check_growth(rests: list[Holdings], limit_mib: float, sanitized: bool) -> None:
    """Against the most that was held while warming up, since the allocator gives memory back unevenly."""
    for name, sizes in (("host", [r.memory_mib for r in rests]), ("GPU", [r.gpu_mib for r in rests])):
        growth = sizes[-1] - max(sizes[:WARM_LAPS])
        if name == "host" and sanitized:
            print("host memory is not judged under a sanitizer")
        elif growth > limit_mib:
            raise Fault(f"{name} memory grew by {growth:.1f} MiB after lap {WARM_LAPS}; the limit is {limit_mib:g}")


def soak(client: Client, vocabulary: int, watch: Watch, options: argparse.Namespace) -> str:
    context = (client.look_up("/v1/models") or {})["data"][0]["max_model_len"]
    pool: list[Entry] = []
    staller, *visitors = [Visitor(client, pool, context, options.seed + i) for i in range(options.clients + 1)]
    flood = run_solo(staller, vocabulary, options)

    visits: Counter[str] = Counter()
    rests = []
    start = time.monotonic()
    for number in range(LAPS):
        lap = Lap((options.requests + number) // LAPS, options.seconds / LAPS)
        with ThreadPoolExecutor(options.clients + 1) as threads:
            work = [threads.submit(lap.stall, staller, flood)] if number in STALLED_LAPS[: options.stalls] else []
            work += [threads.submit(lap.run, visitor) for visitor in visitors]
            try:
                for future in work:
                    future.result()
            finally:
                lap.over.set()
        visits += lap.visits
        rests.append(watch.at_rest())
        gpu = f", {rests[-1].gpu_mib:.0f} MiB on the GPU" if watch.on_gpu else ""
        held = f"at rest {rests[-1].memory_mib:.1f} MiB{gpu}"
        print(f"lap {number + 1}: {visits.total()} requests in {time.monotonic() - start:.0f} s; {held}", flush=True)

    with staller.endless(options.lanes):
        await_health(client, {"running": options.lanes})
    watch.at_rest()
    check_growth(rests, options.growth_mib, watch.sanitized)
    print(", ".join(f"{name.replace('_', ' ')} {times}" for name, times in visits.most_common()))
    compared = sum(visitor.compared for visitor in (staller, *visitors))
    return f"{visits.total()} requests; {compared} finished replies equal their solo runs"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("serve", metavar="COMMAND", help="starts the server, such as 'build/lockstep serve MODEL --port 0'")
    add("--lanes", type=count, default=8, help="the server's --parallel: all must still be usable at the end")
    add("--requests", type=count, default=20000, help="in all")
    add("--seconds", type=float, default=float("inf"), help="end sooner, after about this long, solo runs apart")
    add("--clients", type=count, default=12, help="at a time")
    add("--stalls", type=int, choices=range(len(STALLED_LAPS) + 1), default=3, help="readers that stop for a lap")
    add("--pool", type=count, default=400, help="different requests, each of which is first run alone")
    add("--prompt-tokens", type=count, default=160, help="the most, less a template's; most prompts are far shorter")
    add("--reply-tokens", type=count, default=16, help="the most")
    add("--growth-mib", type=float, default=4, help="by which memory at rest may grow once the server is warm")
    add("--seed", type=int, default=1, help="of the pool and of each client's choices")
    add("--server-log", type=Path, metavar="FILE", help="keep the server's output here")
    add("--timeout", type=float, default=300, metavar="SECONDS", help="for the start, or a silent socket")
    parser.set_defaults(url=None, model=None, vocabulary=None)
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    # Leaving by an exception stops the server.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with reach(options, options.serve) as server:
            assert server.process is not None
            summary = soak(server.client, server.vocabulary, Watch(server.client, server.process.pid), options)
        if server.process.returncode != 0:
            raise Fault(f"the server ended with status {server.process.returncode}")
    except (Fault, BenchError, ValueError, *NETWORK_ERRORS) as error:
        print(f"soak.py: {type(error).__name__}: {error}", file=sys.stderr)
        return 1
    print(f"{summary}; no crash, and no lane, page or descriptor leaked")
    return 0


if __name__ == "__main__":
    sys.exit(main())
