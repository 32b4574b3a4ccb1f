"""A grammar forbids only what the schema forbids, and whatever it lets finish is valid."""

import os
import random
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(os.environ.get("LOCKSTEP_FULL") != "1", reason="it is long: set LOCKSTEP_FULL=1")

ROOT = Path(__file__).parents[2]
SCHEMAS = 200


def test_no_valid_instance_is_forbidden_and_no_walk_ends_invalid():
    from grammars.engines import Lockstep
    from grammars.schemas import is_valid, random_schema, valid_instances, written

    probe = Path(os.environ.get("LOCKSTEP_BUILD", ROOT / "build")) / "grammar_probe"
    engine = Lockstep(str(probe), (ROOT / "tests/models/flash-next/tokenizer.json").read_text(), "<|im_end|>")
    chance = random.Random(0)
    refused, forbidden, invalid = [], [], []
    instances = walks = 0
    for seed in range(SCHEMAS):
        schema = random_schema(seed)
        texts = [written(each, chance) for each in valid_instances(schema, 8, seed) for _ in range(2)]
        trial = engine.trial(schema, texts, walks=10)
        if trial is None:
            refused += [schema] if texts else []
            continue
        forbidden += [(schema, text) for text, passed in zip(texts, trial.passed, strict=True) if not passed]
        invalid += [(schema, text) for text in trial.finished if not is_valid(schema, text)]
        instances += len(texts)
        walks += len(trial.finished)
    engine.close()
    print(f"refused {len(refused)}, forbidden {len(forbidden)} of {instances}, invalid {len(invalid)} of {walks}")
    assert (refused, forbidden, invalid) == ([], [], [])
    assert min(instances, walks) > 5 * SCHEMAS
