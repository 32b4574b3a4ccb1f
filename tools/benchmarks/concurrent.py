"""Decoding rates at several numbers of streams, and whether company changes a reply."""

import argparse
import itertools
from dataclasses import asdict

from benchmarks import server
from benchmarks.client import BenchError, Json
from benchmarks.measures import Ledger, middle, print_row, rates_of
from benchmarks.options import count, counts, declare_json, numbers, write_json
from benchmarks.workloads import KINDS, PLAIN, PROMPT_TOKENS, SAMPLED, exactly, prompt_of


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--levels", type=counts, default=[1, 2, 4, 5], help="numbers of streams")
    parser.add_argument("--tokens", type=count, default=256, help="in each reply")
    parser.add_argument("--reps", type=count, default=3, help="runs of each cell; the median one is shown")
    parser.add_argument("--temperatures", type=numbers, default=[1.0, 0.0])
    parser.add_argument("--top-k", type=int, default=SAMPLED["top_k"])
    parser.add_argument("--top-p", type=float, default=SAMPLED["top_p"])
    parser.add_argument("--prompts", default=",".join(KINDS), help="kinds of prompt (default: %(default)s)")
    parser.add_argument("--prompt-tokens", type=count, default=PROMPT_TOKENS, help="in a prompt of random ids")
    parser.add_argument("--alone", action="store_true", help="compare each reply with the same request sent alone")
    parser.add_argument("--serial", action="store_true", help='and with it sent alone with "draft": false')
    declare_json(parser)
    server.declare(parser)


def run(options: argparse.Namespace) -> bool:
    kinds = options.prompts.split(",")
    if unknown := set(kinds) - set(KINDS):
        raise BenchError(f"--prompts takes {', '.join(KINDS)}, not {', '.join(sorted(unknown))}")
    ledger = Ledger()
    cells: list[Json] = []
    with server.reach(options, options.serve) as served:
        client = served.client
        print_row(("prompts", "temperature", "streams", "total tok/s", "first ms", "tokens/round", "unequal", "failed"))
        for kind, temperature in itertools.product(kinds, options.temperatures):
            settings = {"temperature": temperature, "top_k": options.top_k, "top_p": options.top_p}
            bodies = [
                prompt_of(kind, index, served.vocabulary, options.prompt_tokens)
                | settings
                | exactly(options.tokens, index)
                for index in range(max(options.levels))
            ]
            keys = [f"{kind} prompt {index} at temperature {temperature:g}" for index in range(len(bodies))]
            client.together([body | exactly(2) for body in bodies])  # so that every cell meets the same cache
            for extra in [PLAIN] * options.serial + [{}] * options.alone:
                for key, body in zip(keys, bodies, strict=True):
                    ledger.note(key, client.alone(body | extra))
            for level in options.levels:
                unequal, failed = ledger.unequal, ledger.failed
                runs = [client.together(bodies[:level]) for _ in range(options.reps)]
                for replies in runs:
                    for key, reply in zip(keys, replies, strict=False):
                        ledger.note(key, reply)
                rates = middle([rates_of(replies) for replies in runs])
                faults = {"unequal": ledger.unequal - unequal, "failed": ledger.failed - failed}
                speeds = (rates.total, rates.first_token_ms, rates.tokens_a_round)
                print_row((kind, f"{temperature:g}", level, *speeds, *faults.values()))
                cells.append({"prompts": kind, "temperature": temperature, **asdict(rates), **faults})
    print(f"replies: {ledger}")
    write_json(options.json, {"cells": cells, "replies": asdict(ledger)})
    return ledger.clean
