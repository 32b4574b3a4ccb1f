#!/usr/bin/env python3
"""Benchmarks an OpenAI-compatible server over HTTP. It needs only Python's standard library."""

import argparse
import signal
import sys

from benchmarks import ab, cache, concurrent, figures, plot, rewrite, training
from benchmarks.client import BenchError

COMMANDS = {
    "concurrent": concurrent,
    "cache": cache,
    "rewrite": rewrite,
    "figures": figures,
    "ab": ab,
    "plot": plot,
    "training": training,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.declare(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    options = parser.parse_args()
    # Leaving by an exception stops any server that was started here.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        return 0 if COMMANDS[options.command].run(options) else 1
    except (BenchError, OSError) as error:
        print(f"bench.py: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
