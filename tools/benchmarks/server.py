"""Finds the server to measure, or starts and stops it."""

import argparse
import contextlib
import os
import re
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.client import BenchError, Client

DEFAULT_URL = "http://127.0.0.1:8080"
DEFAULT_VOCABULARY = 32000
GRACE_SECONDS = 15


@dataclass
class Server:
    client: Client
    vocabulary: int
    ready_seconds: float | None = None  # if it was started here
    greeting: str = ""  # what it had printed by then
    process: subprocess.Popen[bytes] | None = None


def declare(parser: argparse.ArgumentParser, *, may_start: bool = True) -> None:
    group = parser.add_argument_group("the server")
    group.add_argument("--url", help=f"default: the one that a started server prints, or else {DEFAULT_URL}")
    if may_start:
        group.add_argument("--serve", metavar="COMMAND", help="start the server with this command, and stop it after")
    group.add_argument("--server-log", type=Path, metavar="FILE", help="keep a started server's output here")
    group.add_argument("--model", help="default: the first that the server lists")
    group.add_argument(
        "--vocabulary", type=int, metavar="N", help="random ids stay under this; default: ask the server"
    )
    group.add_argument("--timeout", type=float, default=600, metavar="SECONDS", help="for a start or a silent socket")


def _describe(client: Client, options: argparse.Namespace) -> Server:
    size = options.vocabulary or (client.look_up("/tokenizer_info") or {}).get("vocab_size") or DEFAULT_VOCABULARY
    return Server(client, size)


def _await(process: subprocess.Popen[bytes], log: Path, offset: int, options: argparse.Namespace) -> Server:
    start = time.perf_counter()
    while True:
        output = log.read_bytes()[offset:].decode(errors="replace")
        printed = re.search(r"listening on (http://\S+)\s", output)
        url = options.url or (printed and printed[1])
        if url and (client := Client(url, options.model, options.timeout)).answers():
            seconds = time.perf_counter() - start
            server = _describe(client, options)
            server.ready_seconds, server.greeting, server.process = seconds, output, process
            return server
        if process.poll() is not None:
            last_words = log.read_bytes()[offset:][-2000:].decode(errors="replace")
            raise BenchError(f"the server ended with status {process.returncode} before it was ready:\n{last_words}")
        if time.perf_counter() - start > options.timeout:
            hint = "" if url else "; give --url if it prints no `listening on URL`"
            raise BenchError(f"the server was not ready in {options.timeout:g} s{hint}:\n{output[-2000:]}")
        time.sleep(0.05)


def _stop(process: subprocess.Popen[bytes]) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
            return


@contextlib.contextmanager
def reach(options: argparse.Namespace, command: str | None) -> Iterator[Server]:
    if command is None:
        client = Client(options.url or DEFAULT_URL, options.model, options.timeout)
        if not client.answers():
            raise BenchError(f"no model is listed at {client.url.geturl()}/v1/models")
        yield _describe(client, options)
        return
    if options.url and Client(options.url, timeout_seconds=options.timeout).answers():
        raise BenchError(f"another server already answers at {options.url}")
    with tempfile.TemporaryDirectory() as folder:
        log = options.server_log or Path(folder) / "server.log"
        with log.open("ab") as output:
            offset = output.tell()
            process = subprocess.Popen(
                shlex.split(command), stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
        try:
            yield _await(process, log, offset, options)
        finally:
            _stop(process)
