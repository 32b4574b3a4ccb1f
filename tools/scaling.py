#!/usr/bin/env python3
"""Measures the server's CPU time and memory for requests of a usual size, and of ten times that size."""

import argparse
import contextlib
import http.client
import json
import random
import re
import resource
import string
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Body = dict[str, Any]
ROOT = Path(__file__).resolve().parents[1]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


class Server:
    def __init__(self, pid: int, port: int) -> None:
        self.pid, self.port = pid, port

    def send(self, path: str, body: Body | None = None) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.request("GET" if body is None else "POST", path, None if body is None else json.dumps(body))
        return connection

    def ask(self, path: str, body: Body | None = None) -> Any:
        with contextlib.closing(self.send(path, body)) as connection:
            response = connection.getresponse()
            text = response.read()
        if response.status != 200:
            raise SystemExit(f"{path} answered {response.status}: {text[:300]!r}")
        return json.loads(text)

    def cpu_seconds(self) -> float:
        """Of all its threads. The id is what Linux's clock_getcpuclockid gives."""
        return time.clock_gettime(~self.pid << 3 | 2)

    def peak_bytes(self) -> int:
        return 1024 * int(Path(f"/proc/{self.pid}/status").read_text().split("VmHWM:")[1].split()[0])

    def forget_peak(self) -> None:
        Path(f"/proc/{self.pid}/clear_refs").write_text("5")


@contextlib.contextmanager
def started(options: argparse.Namespace) -> Iterator[Server]:
    flags = "--backend cpu --threads 1 --port 0 --context 1024 --drafts 0 --prompt-cache-gib 0 --log-format none"
    with subprocess.Popen([options.binary, "serve", options.model, *flags.split()], stdout=subprocess.PIPE) as process:
        try:
            for line in process.stdout or ():
                if listening := re.match(rb"listening on .*:(\d+)", line):
                    yield Server(process.pid, int(listening[1]))
                    return
            raise SystemExit("the server did not start")
        finally:
            process.kill()


def word(letters: int = 8) -> str:
    return "".join(random.choices(string.ascii_lowercase, k=letters))


def prose(size: int) -> str:
    return " ".join(word(random.randint(2, 9)) for _ in range(size // 6))[:size]


def schema(properties: int, *, required: bool = False) -> Body:
    names = [word() for _ in range(properties)]
    strings = {name: {"type": "string", "description": prose(60)} for name in names}
    return {"type": "object", "properties": strings, "required": names if required else []}


def tools(count: int) -> list[Body]:
    functions = ({"name": word(), "parameters": schema(6)} for _ in range(count))
    return [{"type": "function", "function": function} for function in functions]


def nested(depth: int) -> Body:
    return {"type": "array", "description": prose(2000), "items": nested(depth - 1)} if depth else {}


def agent_turns(count: int) -> list[Body]:
    messages: list[Body] = [{"role": "user", "content": "Begin."}]
    for _ in range(count // 2):
        call = {"id": word(), "type": "function", "function": {"name": "run", "arguments": '{"line": "ls"}'}}
        messages.append({"role": "assistant", "content": prose(200), "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": prose(1000)})
    return messages


def rendered(**fields: Any) -> tuple[str, Body]:
    return f"{CHAT}/render", {"messages": [{"role": "user", "content": "Hello"}], **fields}


def generated(**fields: Any) -> tuple[str, Body]:
    return COMPLETIONS, {"prompt": "Once", "max_tokens": 1, "seed": 1, **fields}


def tagged_union(count: int) -> tuple[str, Body]:
    options = [{"properties": {"name": {"const": word()}, "arguments": schema(6)}} for _ in range(count)]
    return generated(guided_json={"anyOf": options})


def hold_connections(server: Server, count: int) -> None:
    with contextlib.ExitStack() as held:
        for _ in range(count):
            held.enter_context(contextlib.closing(server.send("/health"))).getresponse().read()


def fill_queue(server: Server, count: int) -> None:
    for connection in [server.send(*generated(max_tokens=4, ignore_eos=True)) for _ in range(count)]:
        with contextlib.closing(connection):
            if connection.getresponse().status != 200:
                raise SystemExit("a queued request was refused")


@dataclass
class Case:
    name: str
    usual: int
    load: Callable[[Server, int], object]


def request(name: str, usual: int, make: Callable[[int], tuple[str, Body]]) -> Case:
    return Case(name, usual, lambda server, size: server.ask(*make(size)))


CASES = [
    request("bytes of a message", 400_000, lambda n: rendered(messages=[{"role": "user", "content": prose(n)}])),
    request("bytes of one word", 100_000, lambda n: rendered(messages=[{"role": "user", "content": word(n)}])),
    request("token ids", 100_000, lambda n: (f"{COMPLETIONS}/render", {"prompt": random.choices(range(200), k=n)})),
    request("messages of an agent", 300, lambda n: rendered(messages=agent_turns(n))),
    request("tools", 50, lambda n: rendered(tools=tools(n))),
    request("JSON depth", 10, lambda n: rendered(tools=[{"function": {"name": "f", "parameters": nested(n)}}])),
    request("`n`", 8, lambda n: generated(n=n, max_tokens=16, ignore_eos=True)),
    request("stop strings", 16, lambda n: generated(stop=[word(64) for _ in range(n)], max_tokens=16, ignore_eos=True)),
    request("required properties", 50, lambda n: generated(guided_json=schema(n, required=True))),
    request("optional properties", 50, lambda n: generated(guided_json=schema(n))),
    request("options of six properties", 20, tagged_union),
    request("values of an `enum`", 100, lambda n: generated(guided_json={"enum": [word() for _ in range(n)]})),
    Case("open connections", 400, hold_connections),
    Case("requests sent together", 100, fill_queue),
]


def measure(options: argparse.Namespace, case: Case, size: int) -> tuple[float, float]:
    """CPU milliseconds, and MiB by which the peak of resident memory rose, on a fresh server."""
    with started(options) as server:
        case.load(server, 2)
        server.forget_peak()
        seconds, peak = server.cpu_seconds(), server.peak_bytes()
        case.load(server, size)
        return 1000 * (server.cpu_seconds() - seconds), (server.peak_bytes() - peak) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", default=ROOT / "build/lockstep")
    parser.add_argument("--model", default=ROOT / "tests/models/qwen3.5")
    parser.add_argument("--repeats", type=int, default=3, help="the run with the least CPU time counts")
    parser.add_argument("--only", default="", help="the cases whose names hold this")
    options = parser.parse_args()
    random.seed(1)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print("| | usual | CPU ms | at ten times | ratio | MiB | at ten times |\n|---|---|---|---|---|---|---|")
    for case in CASES:
        if options.only in case.name:
            (ms, mib), (large_ms, large_mib) = (
                min(measure(options, case, size) for _ in range(options.repeats))
                for size in (case.usual, 10 * case.usual)
            )
            times = f"{ms:,.1f} | {large_ms:,.1f} | {large_ms / ms:.1f}"
            print(f"| {case.name} | {case.usual:,} | {times} | {mib:.1f} | {large_mib:.1f} |", flush=True)


if __name__ == "__main__":
    main()
