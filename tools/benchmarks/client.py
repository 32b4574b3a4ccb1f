"""Streams requests and notes when each piece arrives. Pieces are parsed afterwards, so the client keeps up."""

import contextlib
import http.client
import json
import os
import re
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

Json = dict[str, Any]
NETWORK_ERRORS = (OSError, http.client.HTTPException)


class BenchError(Exception):
    """A failure whose message is fit to show."""


@dataclass
class Reply:
    """Times are from time.perf_counter. What a server does not report is None."""

    sent: float
    arrivals: list[float] = field(default_factory=list)  # of the chunks that carried tokens
    text: str = ""
    tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int | None = None
    rounds: int | None = None
    fingerprint: str | None = None
    system: str | None = None
    error: str | None = None

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0] - self.sent

    def take(self, arrival: float, chunk: Json) -> None:
        if chunk.get("error"):
            self.error = json.dumps(chunk["error"])
        for choice in chunk.get("choices") or []:
            delta = choice.get("delta") or {}
            text = (
                choice.get("text") or delta.get("content") or delta.get("reasoning_content") or delta.get("reasoning")
            )
            self.text += text or ""
            if text or "delta" not in choice or choice.get("finish_reason"):
                self.arrivals.append(arrival)
        if usage := chunk.get("usage"):
            self.tokens = usage["completion_tokens"]
            self.prompt_tokens = usage["prompt_tokens"]
            self.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        self.rounds = (chunk.get("speculative") or {}).get("rounds", self.rounds)
        self.fingerprint = (chunk.get("tensorfold") or {}).get("token_sha", self.fingerprint)
        self.system = chunk.get("system_fingerprint", self.system)


class Client:
    def __init__(self, url: str, model: str | None = None, timeout_seconds: float = 600) -> None:
        self.url = urlsplit(url.rstrip("/").removesuffix("/v1"))
        if self.url.scheme not in ("http", "https") or not self.url.netloc:
            raise BenchError(f"expected a URL such as http://127.0.0.1:8080, found {url}")
        self.model = model
        self.timeout_seconds = timeout_seconds
        self.headers = {"Content-Type": "application/json"}
        if key := os.environ.get("LOCKSTEP_API_KEY"):
            self.headers["Authorization"] = f"Bearer {key}"

    def connection(self) -> http.client.HTTPConnection:
        kind = http.client.HTTPSConnection if self.url.scheme == "https" else http.client.HTTPConnection
        return kind(self.url.netloc, timeout=self.timeout_seconds)

    def look_up(self, path: str) -> Json | None:
        """The JSON object at `path`, or None if there is none."""
        with contextlib.suppress(*NETWORK_ERRORS, ValueError), contextlib.closing(self.connection()) as connection:
            connection.request("GET", self.url.path + path, headers=self.headers)
            response = connection.getresponse()
            if response.status == 200 and isinstance(found := json.load(response), dict):
                return found
        return None

    def metrics(self) -> dict[str, float]:
        """Those of /metrics, without their labels. Empty if there are none."""
        with contextlib.suppress(*NETWORK_ERRORS), contextlib.closing(self.connection()) as connection:
            connection.request("GET", self.url.path + "/metrics", headers=self.headers)
            lines = re.findall(r"^(\w+)\{.*\} ([-+.e\d]+)$", connection.getresponse().read().decode(), re.MULTILINE)
            return {name: float(value) for name, value in lines}
        return {}

    def answers(self) -> bool:
        """Whether the server lists a model. The first one is used unless another was named."""
        models = (self.look_up("/v1/models") or {}).get("data")
        if models and self.model is None:
            self.model = models[0]["id"]
        return bool(models)

    def launch(self, bodies: Sequence[Json]) -> list["Flight"]:
        """Sends the requests at one moment, once all are encoded and connected."""
        together = threading.Barrier(len(bodies))
        return [Flight(self, body, together) for body in bodies]

    def together(self, bodies: Sequence[Json]) -> list[Reply]:
        flights = self.launch(bodies)
        for flight in flights:
            flight.thread.join()
        return [flight.reply() for flight in flights]

    def alone(self, body: Json) -> Reply:
        return self.together([body])[0]


class Flight:
    """One request on its own thread."""

    def __init__(self, client: Client, body: Json, together: threading.Barrier) -> None:
        self.begun = threading.Event()  # the first event has come, or none will
        self.ended = 0.0
        self._client = client
        self._path = client.url.path + ("/v1/chat/completions" if "messages" in body else "/v1/completions")
        whole = {"model": client.model, "stream": True, "stream_options": {"include_usage": True}, **body}
        self._body = json.dumps(whole, separators=(",", ":")).encode()
        self._socket: socket.socket | None = None
        self._pieces: list[tuple[float, bytes]] = []
        self._reply = Reply(0)
        self.thread = threading.Thread(target=self._fly, args=(together,), daemon=True)
        self.thread.start()

    def _fly(self, together: threading.Barrier) -> None:
        try:
            with contextlib.closing(self._client.connection()) as connection:
                try:
                    connection.connect()
                    self._socket = connection.sock
                finally:
                    together.wait()
                self._reply.sent = time.perf_counter()
                connection.request("POST", self._path, self._body, self._client.headers)
                self._read(connection.getresponse())
        except NETWORK_ERRORS as error:
            self._reply.error = f"{type(error).__name__}: {error}"
        finally:
            self.ended = time.perf_counter()
            self.begun.set()

    def _read(self, response: http.client.HTTPResponse) -> None:
        if response.status != 200:
            self._reply.error = f"status {response.status}: {response.read(400).decode(errors='replace')!r}"
            return
        while piece := response.read1(1 << 16):
            self._pieces.append((time.perf_counter(), piece))
            if not self.begun.is_set() and b"data:" in piece:
                self.begun.set()

    def _events(self) -> Iterator[tuple[float, bytes]]:
        rest = b""
        for arrival, piece in self._pieces:
            *lines, rest = (rest + piece).split(b"\n")
            yield from ((arrival, line[5:].strip()) for line in lines if line.startswith(b"data:"))

    def hang_up(self) -> None:
        if self._socket is not None:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def reply(self) -> Reply:
        """Waits for the end. Call it once."""
        self.thread.join()
        reply = self._reply
        for arrival, data in self._events():
            try:
                if data != b"[DONE]":
                    reply.take(arrival, json.loads(data))
            except (ValueError, KeyError, TypeError, AttributeError):
                reply.error = f"an event is not a chunk: {data[:200]!r}"
        if reply.error is None and not (reply.arrivals and reply.tokens):
            reply.error = "the stream ended without tokens or without its usage"
        return reply
