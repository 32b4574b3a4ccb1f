#!/usr/bin/env python3
"""Measures a backend beside llama.cpp's server: same model, threads and token ids, in turn, in one run.

For each row, llama.cpp is first tried with several settings, and its fastest one is then used.
"""

import argparse
import contextlib
import difflib
import itertools
import json
import os
import shlex
import signal
import socket
import statistics
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field

from benchmarks import server
from benchmarks.client import BenchError, Client, Json
from benchmarks.measures import print_row, prompt_rate, rates_of
from benchmarks.options import count, declare_json, write_json
from benchmarks.rewrite import SAMPLE_EDIT, SAMPLE_FILE
from benchmarks.workloads import GREEDY, PLAIN, exactly, prompt_of, random_ids, user_says

ROWS = ("plain", "drafted", "prompt", "streams")
STREAMS = 8
CONTEXT = 1024  # of each stream, but for a longer prompt
EDIT_TOKENS = 256
ATTENTION = ("--flash-attn on", "--flash-attn off")
# Copies from the request's own context, as ours are. Its drafters that remember earlier requests would recite a rerun.
DRAFTERS = tuple(
    f"--spec-type ngram-simple --spec-ngram-simple-size-n {match} --spec-ngram-simple-size-m {length}"
    for match, length in ((12, 48), (3, 15), (4, 31))
)


@dataclass
class Side:
    client: Client
    fields: Json  # that only this server knows
    settings: str = ""


@dataclass
class Run:
    rate: float
    tokens: int  # read, in the row of the prompt; else generated
    likeness: float | None = None  # of an edited file to the original: a reply that copies less gains less


@dataclass
class Row:
    llama_cpp_settings: str
    tried: dict[str, float]
    ours: list[Run] = field(default_factory=list)
    theirs: list[Run] = field(default_factory=list)

    def ratios(self) -> list[float]:
        """Of neighbouring runs, which met the machine in the same state."""
        return [ours.rate / theirs.rate for ours, theirs in zip(self.ours, self.theirs, strict=True)]


def post(client: Client, path: str, body: Json) -> Json:
    with contextlib.closing(client.connection()) as connection:
        connection.request("POST", path, json.dumps(body), client.headers)
        response = connection.getresponse()
        if response.status != 200:
            raise BenchError(f"{path}: status {response.status}: {response.read(400)!r}")
        return dict(json.load(response))


def chat_ids(llama_cpp: Client, chat: Json) -> list[int]:
    text = post(llama_cpp, "/apply-template", chat | {"chat_template_kwargs": {"enable_thinking": False}})["prompt"]
    return list(post(llama_cpp, "/tokenize", {"content": text, "parse_special": True})["tokens"])


def requests_of(row: str, llama_cpp: Client, vocabulary: int, options: argparse.Namespace) -> list[Json]:
    if row == "prompt":
        return [{"prompt": random_ids("prompt", options.prompt_tokens, vocabulary)} | exactly(1)]
    if row == "drafted":
        ask = f"```\n{SAMPLE_FILE}```\n\nIn this file, {SAMPLE_EDIT}. Reply with the whole file, and nothing else."
        return [{"prompt": chat_ids(llama_cpp, user_says(ask)), "max_tokens": EDIT_TOKENS}]
    chats = [prompt_of("chat", index, vocabulary) for index in range(STREAMS if row == "streams" else 1)]
    return [{"prompt": chat_ids(llama_cpp, chat)} | exactly(options.tokens) for chat in chats]


def measure(row: str, side: Side, requests: list[Json]) -> Run:
    replies = side.client.together([request | GREEDY | side.fields for request in requests])
    for request, reply in zip(requests, replies, strict=True):
        if reply.error:
            raise BenchError(f"{row}: {side.client.url.geturl()}: {reply.error}")
        if reply.cached_tokens or reply.prompt_tokens != len(request["prompt"]):
            raise BenchError(
                f"{row}: expected {len(request['prompt'])} prompt tokens to be read, "
                f"found {reply.prompt_tokens} with {reply.cached_tokens} cached"
            )
    rate = prompt_rate(replies[0]) if row == "prompt" else rates_of(replies).total
    if not rate:
        raise BenchError(f"{row}: the reply was too short to time")
    run = Run(rate, len(requests[0]["prompt"]) if row == "prompt" else sum(reply.tokens for reply in replies))
    if row == "drafted":
        lines = (SAMPLE_FILE.splitlines(), replies[0].text.splitlines())
        run.likeness = difflib.SequenceMatcher(None, *lines, autojunk=False).ratio()
    return run


@contextlib.contextmanager
def started(command: list[str]) -> Iterator[server.Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = argparse.Namespace(
        url=f"http://127.0.0.1:{port}", model=None, timeout=600, server_log=None, vocabulary=None
    )
    with server.reach(options, shlex.join([*command, "--port", str(port)])) as served:
        yield served


def longest_context(options: argparse.Namespace) -> int:
    return int(options.prompt_tokens // CONTEXT + 1) * CONTEXT


@contextlib.contextmanager
def llama_cpp_side(options: argparse.Namespace, row: str, settings: str) -> Iterator[Side]:
    slots = STREAMS if row == "streams" else 1
    context = longest_context(options) if row == "prompt" else slots * CONTEXT
    flags = f"--threads {options.threads} --parallel {slots} --ctx-size {context} --cache-ram 0 {settings}"
    flags += f" --n-gpu-layers {'all' if options.backend == 'cuda' else 0}"
    with started([options.llama_server, "--model", options.gguf, *shlex.split(flags)]) as served:
        yield Side(served.client, {"cache_prompt": False, "top_k": 1}, settings)


def compare(options: argparse.Namespace, row: str, served: server.Server) -> Row:
    ours = Side(served.client, {"cache": False} | ({} if row == "drafted" else PLAIN))
    choices = options.llama_flags or [
        " ".join(parts) for parts in itertools.product(ATTENTION, *([DRAFTERS] if row == "drafted" else []))
    ]
    with contextlib.ExitStack() as stack:
        rivals = [stack.enter_context(llama_cpp_side(options, row, settings)) for settings in choices]
        requests = requests_of(row, rivals[0].client, served.vocabulary, options)
        for side in (ours, *rivals):  # its threads and its pages of weights are first used here
            side.client.together([{"prompt": request["prompt"][:16]} | exactly(2) for request in requests])
        tried = {rival.settings: measure(row, rival, requests).rate for rival in rivals if len(rivals) > 1}
        theirs = max(rivals, key=lambda rival: tried.get(rival.settings, 0))
        result = Row(theirs.settings, tried)
        turns = [(ours, result.ours), (theirs, result.theirs)]
        for _ in range(options.reps):
            for side, runs in turns:
                runs.append(measure(row, side, requests))
            turns.reverse()
    return result


def show(name: str, row: Row) -> None:
    ratios = row.ratios()
    rates = [statistics.median(run.rate for run in runs) for runs in (row.ours, row.theirs)]
    print_row((name, *rates, statistics.median(ratios), f"{min(ratios):.2f}-{max(ratios):.2f}"))
    print(f"  llama.cpp ran with {row.llama_cpp_settings}")
    for who, run in (("ours", row.ours[0]), ("theirs", row.theirs[0])):
        if run.likeness is not None:
            print(f"  {who}: {run.tokens} tokens whose lines are {run.likeness:.0%} like the file's")


def row_names(text: str) -> list[str]:
    if unknown := set(text.split(",")) - set(ROWS):
        raise argparse.ArgumentTypeError(f"expected some of {','.join(ROWS)}, found {min(unknown)}")
    return text.split(",")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="what lockstep serves: a folder, a GGUF file or a Hugging Face name")
    parser.add_argument("gguf", help="the same model for llama.cpp, at the same width")
    parser.add_argument("--lockstep", default="build/lockstep", metavar="PROGRAM", help="default: %(default)s")
    parser.add_argument("--llama-server", default="llama-server", metavar="PROGRAM", help="default: %(default)s")
    parser.add_argument(
        "--llama-flags", action="append", metavar="FLAGS", help="a setting to try in place of the usual; may repeat"
    )
    parser.add_argument("--backend", choices=("cpu", "cuda"), default="cpu", help="of both (default: %(default)s)")
    parser.add_argument("--threads", type=count, default=len(os.sched_getaffinity(0)), help="default: one a core")
    parser.add_argument("--rows", type=row_names, default=ROWS, help=f"default: {','.join(ROWS)}")
    parser.add_argument("--tokens", type=count, default=128, help="in a plain reply (default: %(default)s)")
    parser.add_argument("--prompt-tokens", type=count, default=512, help="in that row (default: %(default)s)")
    parser.add_argument("--reps", type=count, default=5, help="runs of each side a row (default: %(default)s)")
    declare_json(parser)
    return parser.parse_args()


def run(options: argparse.Namespace) -> None:
    flags = f"--backend {options.backend} --threads {options.threads} --parallel {STREAMS}"
    flags += f" --context {longest_context(options)} --prompt-cache-gib 0"  # which would take the rest of a GPU
    results: Json = {
        "model": options.model,
        "gguf": options.gguf,
        "backend": options.backend,
        "threads": options.threads,
    }
    with started([options.lockstep, "serve", options.model, *flags.split()]) as served:
        print_row(("tok/s", "lockstep", "llama.cpp", "ratio", "its range"))
        for name in options.rows:
            row = compare(options, name, served)
            show(name, row)
            results[name] = asdict(row)
            write_json(options.json, results)


def main() -> int:
    options = parse()
    # Leaving by an exception stops the servers.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        run(options)
    except (BenchError, OSError) as error:
        print(f"compare_llama_cpp.py: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
