"""Flags that the commands share."""

import argparse
import json
from pathlib import Path

from benchmarks.client import Json


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected at least 1, found {text}")
    return int(text)


def counts(text: str) -> list[int]:
    return [count(part) for part in text.split(",")]


def numbers(text: str) -> list[float]:
    return [float(part) for part in text.split(",")]


def declare_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")


def write_json(path: Path | None, results: Json) -> None:
    if path is not None:
        path.write_text(json.dumps(results, indent=1) + "\n")
