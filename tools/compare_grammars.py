#!/usr/bin/env python3
"""Tries grammar engines on the same schemas, at a vocabulary of 248,000 tokens, and prints a table.

It needs tests/requirements-full.txt, and the package of each other engine that is named."""

import argparse
import random
from collections.abc import Callable

import numpy as np

from grammars import engines, vocabulary
from grammars.field_types import FIELD_TYPES, model_of
from grammars.schemas import Schema, is_valid, random_schema, valid_instances, written

ENGINES: dict[str, Callable[[str, str], engines.Engine]] = {
    "lockstep": lambda tokenizer, probe: engines.Lockstep(probe, tokenizer, vocabulary.END),
    "llguidance": lambda tokenizer, _: engines.Llguidance(tokenizer, vocabulary.END),
    "xgrammar": lambda tokenizer, _: engines.XGrammar(tokenizer, vocabulary.END, any_order=False),
    "xgrammar-any-order": lambda tokenizer, _: engines.XGrammar(tokenizer, vocabulary.END, any_order=True),
}
COLUMNS = "engine | Pydantic types served | schemas served | valid instances forbidden | finished replies invalid"


def row(engine: engines.Engine, cases: list[tuple[Schema, list[str]]], walks: int) -> list[str]:
    types = sum(engine.trial(model_of(name).model_json_schema(), [], 0) is not None for name in FIELD_TYPES)
    trials = [(schema, trial) for schema, texts in cases if (trial := engine.trial(schema, texts, walks))]
    passed = [each for _, trial in trials for each in trial.passed]
    valid = [is_valid(schema, text) for schema, trial in trials for text in trial.finished]
    micros = 1e6 * np.array([each for _, trial in trials for each in trial.mask_seconds])
    return [
        f"{types} of {len(FIELD_TYPES)}",
        f"{len(trials)} of {len(cases)}",
        f"{passed.count(False)} of {len(passed)}",
        f"{valid.count(False)} of {len(valid)}",
        f"{np.median(micros):.0f} / {micros.mean():.0f} / {np.percentile(micros, 99):.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="+", choices=ENGINES)
    parser.add_argument("--probe", default="build/grammar_probe", help="the program that runs Lockstep's engine")
    parser.add_argument("--schemas", type=int, default=40)
    parser.add_argument("--instances", type=int, default=6, help="for each schema")
    parser.add_argument("--walks", type=int, default=4, help="random replies for each schema")
    options = parser.parse_args()

    chance = random.Random(0)
    cases = []
    for seed in range(options.schemas):
        schema = random_schema(seed)
        cases.append((schema, [written(each, chance) for each in valid_instances(schema, options.instances, seed)]))
    tokenizer = vocabulary.large_tokenizer_json()
    print(f"| {COLUMNS} | µs a mask: median / mean / 99% |\n{'|---' * 6}|")
    for name in options.engines:
        cells = row(ENGINES[name](tokenizer, options.probe), cases, options.walks)
        print("|", " | ".join([name, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
