"""A cold prompt's rate, then repeated and concurrent requests on the kept prompt."""

import argparse
import secrets
from dataclasses import asdict

from benchmarks import server
from benchmarks.client import Json, Reply
from benchmarks.measures import Ledger, print_row, prompt_rate, rates_of
from benchmarks.options import count, declare_json, write_json
from benchmarks.workloads import SAMPLED, exactly, random_ids


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompt-tokens", type=count, default=8192)
    parser.add_argument("--tokens", type=count, default=64, help="in each reply")
    parser.add_argument("--repeats", type=count, default=2, help="requests one after another on the kept prompt")
    parser.add_argument("--streams", type=count, default=2, help="requests together on the kept prompt")
    parser.add_argument("--seed", help="of the prompt; default: a new one, which no cache can hold")
    parser.add_argument("--require-cold", action="store_true", help="fail unless the first reports 0 cached tokens")
    declare_json(parser)
    server.declare(parser)


def run(options: argparse.Namespace) -> bool:
    ledger = Ledger()
    rows: list[Json] = []

    def report(name: str, reply: Reply) -> None:
        ledger.note("the prompt", reply)
        rates = rates_of([reply])
        row = {
            "request": name,
            "cached_tokens": reply.cached_tokens,
            "first_token_ms": rates.first_token_ms,
            "prompt_tokens_a_second": prompt_rate(reply),
            "tokens_a_second": rates.total,
            "fingerprint": reply.fingerprint,
        }
        print_row(row.values())
        rows.append(row)

    with server.reach(options, options.serve) as served:
        client = served.client
        prompt = random_ids(options.seed or secrets.token_hex(8), options.prompt_tokens, served.vocabulary)
        body = {"prompt": prompt} | SAMPLED | exactly(options.tokens)
        print_row(("request", "cached", "first ms", "prompt tok/s", "reply tok/s", "fingerprint"))
        cold = client.alone(body)
        report("cold", cold)
        if options.require_cold and cold.cached_tokens != 0:
            found = "none" if cold.cached_tokens is None else cold.cached_tokens
            print(f"FAILED --require-cold: expected a count of 0 cached tokens, found {found}")
            return False
        for _ in range(options.repeats):
            report("repeated", client.alone(body))
        for reply in client.together([body] * options.streams):
            report("concurrent", reply)
    print(f"replies: {ledger}")
    write_json(options.json, {"requests": rows, "replies": asdict(ledger)})
    return ledger.clean
