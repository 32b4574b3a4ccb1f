"""Starts two server commands in the order base, new, new, base, and writes a receipt of what changed."""

import argparse
import contextlib
import datetime
import os
import platform
import statistics
import subprocess
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import server
from benchmarks.measures import Ledger, prompt_rate, shown
from benchmarks.options import count, counts
from benchmarks.workloads import GREEDY, PROMPT_TOKENS, Decoder, exactly, random_ids

ORDER = ("base", "new", "new", "base")
COLD_REPLY_TOKENS = 4


@dataclass
class Cell:
    """Tokens a second, from each run of each side."""

    rates: dict[str, list[float | None]] = field(default_factory=lambda: {"base": [], "new": []})
    ledger: Ledger = field(default_factory=Ledger)

    def measured(self, side: str) -> list[float]:
        return [rate for rate in self.rates[side] if rate]

    def verdict(self, margin: float) -> str:
        base, new = self.measured("base"), self.measured("new")
        if self.ledger.failed or len(base + new) < len(ORDER):
            return "FAILED"
        if self.ledger.unequal:
            return "UNEQUAL"
        return "SLOWER" if max(new) < min(base) * (1 - margin) else "ok"

    def columns(self, margin: float) -> list[str]:
        base, new = self.measured("base"), self.measured("new")
        change = spread = "-"
        if base and new:
            change = f"{statistics.mean(new) / statistics.mean(base) - 1:+.1%}"
            spread = f"{max(max(side) / min(side) - 1 for side in (base, new)):.1%}"
        agree = "differ" if self.ledger.unequal else "not shown"
        if self.ledger.clean and not self.ledger.without_fingerprint:
            agree = "agree"
        runs = [" / ".join(map(shown, rates)) for rates in self.rates.values()]
        return [*runs, change, spread, agree, self.verdict(margin)]


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("base", metavar="BASE", help="the command that starts the server as it was")
    parser.add_argument("new", metavar="NEW", help="the command that starts it as it is now")
    parser.add_argument("--levels", type=counts, default=[1, 16], help="numbers of decoding streams")
    parser.add_argument("--tokens", type=count, default=256, help="in each decoded reply")
    parser.add_argument("--prompt-tokens", type=count, default=PROMPT_TOKENS, help="before each decoded reply")
    parser.add_argument("--cold", type=counts, default=[2048, 8192, 32768, 65536], help="lengths of cold prompts")
    parser.add_argument("--margin", type=float, default=0.02, help="the share of speed that may be lost (%(default)s)")
    parser.add_argument("--receipt", type=Path, default=Path("receipt.md"), metavar="FILE", help="default: %(default)s")
    server.declare(parser, may_start=False)


def _measure(side: str, cells: dict[str, Cell], options: argparse.Namespace) -> str:
    """Returns the server's system fingerprint."""

    def record(name: str, rate: float | None) -> None:
        cells[name].rates[side].append(rate)
        print(f"{side:<6}{name:<32}{shown(rate):>8} tok/s", flush=True)

    with server.reach(options, getattr(options, side)) as served:
        decoder = Decoder(served, Ledger(), options.tokens, options.prompt_tokens)
        for mode in ("greedy/plain", "greedy", "sampled"):
            for streams in [1] if mode == "greedy/plain" else options.levels:
                name = f"decode, {mode}, {streams} at once"
                decoder.ledger = cells[name].ledger
                record(name, decoder.measure(streams, mode).total)
        for length in dict.fromkeys(options.cold):
            name = f"cold prompt of {length}"
            prompt = random_ids(name, length, served.vocabulary)
            reply = served.client.alone({"prompt": prompt} | GREEDY | exactly(COLD_REPLY_TOKENS))
            cells[name].ledger.note(name, reply)
            record(name, prompt_rate(reply))
        return reply.system or "none"


def _gpus() -> str:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        return "; ".join(
            subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout.splitlines()
        )
    return "none found"


def _table(rows: list[list[str]]) -> str:
    header, *body = ("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |\n" for row in rows)
    return header + "|---" * len(rows[0]) + "|\n" + "".join(body)


def run(options: argparse.Namespace) -> bool:
    options.levels = list(dict.fromkeys(options.levels))
    cells: dict[str, Cell] = defaultdict(Cell)
    systems = {side: _measure(side, cells, options) for side in ORDER}
    passed = all(cell.verdict(options.margin) == "ok" for cell in cells.values())
    environment = [
        ["", ""],
        *([side, f"`{getattr(options, side)}`, system fingerprint `{system}`"] for side, system in systems.items()),
        ["date", datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%d %H:%M UTC")],
        ["machine", f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}"],
        ["GPU", _gpus()],
        ["decoding", f"{options.tokens} tokens after {options.prompt_tokens} random ids"],
    ]
    results = [
        ["cell", "base tok/s", "new tok/s", "change", "spread", "fingerprints", "verdict"],
        *([name, *cell.columns(options.margin)] for name, cell in cells.items()),
    ]
    receipt = (
        f"# A/B receipt: {'passed' if passed else 'FAILED'}\n\n{_table(environment)}\n{_table(results)}\n"
        f"Runs went {', '.join(ORDER)}, each on a fresh server. The spread is the larger gap between one side's two "
        f"runs.\nA cell is slower if both new runs are under both base runs by more than {options.margin:.1%}.\n"
    )
    print(f"\n{receipt}", end="")
    options.receipt.write_text(receipt)
    return passed
