"""What drafts gain when a model writes a file out again with one small edit."""

import argparse
import difflib
from dataclasses import asdict
from pathlib import Path

from benchmarks import server
from benchmarks.measures import Ledger, Rates, middle, print_row, rates_of, ratio, shown
from benchmarks.options import count, declare_json, write_json
from benchmarks.workloads import GREEDY, PLAIN, user_says

SAMPLE_EDIT = "change LOW_STOCK from 5 to 8"
SAMPLE_FILE = '''\
import json

LOW_STOCK = 5


class Inventory:
    """Counts the items in a shop."""

    def __init__(self):
        self.counts = {}

    def add(self, name, amount):
        if amount <= 0:
            raise ValueError("amount must be positive")
        self.counts[name] = self.counts.get(name, 0) + amount

    def remove(self, name, amount):
        if self.counts.get(name, 0) < amount:
            raise KeyError(f"not enough {name}")
        self.counts[name] -= amount

    def running_low(self):
        return sorted(name for name, left in self.counts.items() if left < LOW_STOCK)

    def save(self, path):
        with open(path, "w") as file:
            json.dump(self.counts, file, indent=2)
'''


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--file", type=Path, help="default: a short Python class")
    parser.add_argument("--edit", default=SAMPLE_EDIT, help="what to ask for (default: %(default)s)")
    parser.add_argument("--tokens", type=count, default=256, help="the most in a reply")
    parser.add_argument("--reps", type=count, default=3, help="runs each way, in turn; the median one is shown")
    declare_json(parser)
    server.declare(parser)


def run(options: argparse.Namespace) -> bool:
    text = options.file.read_text(encoding="utf-8-sig", errors="replace") if options.file else SAMPLE_FILE
    body = user_says(f"```\n{text}```\n\nIn this file, {options.edit}. Reply with the whole file, and nothing else.")
    body |= GREEDY | {"max_tokens": options.tokens, "chat_template_kwargs": {"enable_thinking": False}}
    ledger = Ledger()
    runs: dict[str, list[Rates]] = {"plain": [], "drafted": []}
    with server.reach(options, options.serve) as served:
        for way in list(runs) * options.reps:
            reply = served.client.alone(body | PLAIN if way == "plain" else body)
            ledger.note("the file", reply)
            runs[way].append(rates_of([reply]))
    rates = {way: middle(found) for way, found in runs.items()}
    print_row(("", "tok/s", "tokens/round"))
    for way, rate in rates.items():
        print_row((way, rate.total, rate.tokens_a_round))
    gain = ratio(rates["drafted"].total, rates["plain"].total)
    # A model that ignores the request has nothing to copy, so the gain means little without this.
    likeness = difflib.SequenceMatcher(None, text.splitlines(), reply.text.splitlines(), autojunk=False).ratio()
    print(f"gain: {shown(gain)} times, over {reply.tokens} tokens whose lines are {likeness:.0%} like the file's")
    print(f"replies: {ledger}")
    results = {way: asdict(rate) for way, rate in rates.items()}
    write_json(
        options.json, results | {"gain": gain, "likeness": likeness, "text": reply.text, "replies": asdict(ledger)}
    )
    return ledger.clean
