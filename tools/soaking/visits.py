"""What a soak's clients do. Each visit makes one request, and raises a Fault if the server answers it wrongly."""

import contextlib
import http.client
import itertools
import json
import random
import socket
import struct
import time
from collections.abc import Callable, Iterator

from benchmarks.client import Client, Json
from soaking.pool import CHAT, COMPLETIONS, Entry, Gist, gist_of

# It goes on to the end of the context, unless a hang-up stops it.
ENDLESS = {"prompt": [1, 2, 3], "ignore_eos": True, "max_tokens": 1 << 30}


class Fault(Exception):
    """The server broke a promise."""


def reply_gist(response: http.client.HTTPResponse, payload: bytes) -> Gist:
    if response.status != 200:
        raise Fault(f"status {response.status}: {payload[:300]!r}")
    gist = gist_of(payload)
    if (0, "error") in gist or (0, "token_sha256") not in gist:
        raise Fault(f"a reply failed or has no fingerprint: {payload[-300:]!r}")
    return gist


class Visitor:
    """One client. Its well-behaved requests share a connection."""

    def __init__(self, client: Client, pool: list[Entry], context: int, seed: int) -> None:
        self.client = client
        self.pool = pool
        self.context = context
        self.random = random.Random(seed)
        self.kept = client.connection()
        self.compared = 0

    def solo(self, path: str, body: Json) -> Entry:
        response = self._exchange(path, json.dumps({**body, "draft": False, "cache": False}).encode())
        return Entry(path, body, reply_gist(response, response.read()))

    def _exchange(self, path: str, body: bytes | None) -> http.client.HTTPResponse:
        self.kept.request("GET" if body is None else "POST", path, body, self.client.headers)
        return self.kept.getresponse()

    def _varied(self, entry: Entry) -> bytes:
        """With fields that must not change the reply."""
        salt = f"{self.random.getrandbits(64):x}"
        options: list[Json] = [{}, {"draft": False}, {"cache": False}, {"cache_salt": salt}]
        fields = self.random.choices(options, [14, 3, 2, 1])[0]
        return json.dumps({**entry.body, **fields}).encode()

    def _compare(self, entry: Entry, response: http.client.HTTPResponse, payload: bytes) -> None:
        gist = reply_gist(response, payload)
        for key in gist.keys() | entry.solo.keys():
            if (found := gist.get(key, "")) != (wanted := entry.solo.get(key, "")):
                request = f"{entry.path} {json.dumps(entry.body)[-400:]}"
                raise Fault(f"{key[1]} of choice {key[0]} is {found[:200]!r}, and alone {wanted[:200]!r}: {request}")
        self.compared += 1

    def _message(self, path: str, body: bytes, length: int | None = None) -> bytes:
        headers = {**self.client.headers, "Host": self.client.url.netloc, "Content-Length": length or len(body)}
        lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
        return "\r\n".join(lines).encode() + body

    @contextlib.contextmanager
    def narrow_socket(self) -> Iterator[socket.socket]:
        """A new connection that buffers little. Half of them end with a reset."""
        with socket.socket() as link:
            link.settimeout(self.client.timeout_seconds)
            link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", self.random.randrange(2), 0))
            link.connect((self.client.url.hostname, self.client.url.port))
            yield link

    @contextlib.contextmanager
    def begun(self, link: socket.socket) -> Iterator[http.client.HTTPResponse]:
        with http.client.HTTPResponse(link) as response:
            response.begin()
            yield response

    def ask(self) -> None:
        entry = self.random.choice(self.pool)
        response = self._exchange(entry.path, self._varied(entry))
        self._compare(entry, response, response.read())

    def dawdle(self) -> None:
        """Sends in pieces and reads in sips, with pauses between."""
        entry = self.random.choice(self.pool)
        message = self._message(entry.path, self._varied(entry))
        cuts = [0, *sorted(self.random.sample(range(1, len(message)), 3)), len(message)]
        with self.narrow_socket() as link:
            for start, end in itertools.pairwise(cuts):
                link.sendall(message[start:end])
                time.sleep(0.005)
            with self.begun(link) as response:
                payload = b""
                while sip := response.read(64 + len(payload)):
                    payload += sip
                    time.sleep(0.01)
                self._compare(entry, response, payload)

    def stall(self, entry: Entry, meanwhile: Callable[[], object]) -> None:
        with self.narrow_socket() as link:
            link.sendall(self._message(entry.path, self._varied(entry)))
            with self.begun(link) as response:
                meanwhile()
                self._compare(entry, response, response.read())

    def hang_up_sending(self) -> None:
        entry = self.random.choice(self.pool)
        message = self._message(entry.path, self._varied(entry))
        with self.narrow_socket() as link:
            link.sendall(message[: self.random.randrange(len(message))])

    def hang_up_waiting(self) -> None:
        entry = self.random.choice(self.pool)
        with self.narrow_socket() as link:
            link.sendall(self._message(entry.path, self._varied(entry)))
            time.sleep(self.random.uniform(0, 0.03))

    @contextlib.contextmanager
    def endless(self, choices: int) -> Iterator[http.client.HTTPResponse]:
        body = json.dumps({**ENDLESS, "n": choices, "stream": True}).encode()
        with self.narrow_socket() as link:
            link.sendall(self._message(COMPLETIONS, body))
            with self.begun(link) as response:
                if response.status != 200:
                    raise Fault(f"status {response.status}: {response.read(300)!r}")
                yield response

    def hang_up_reading(self) -> None:
        with self.endless(self.random.randint(1, 2)) as response:
            response.read(self.random.randrange(1, 600))

    def _expect_refusal(self, response: http.client.HTTPResponse, sent: bytes) -> None:
        payload = response.read()
        if not 400 <= response.status < 500 or not json.loads(payload)["error"]["message"]:
            raise Fault(f"{sent[:200]!r} got status {response.status}: {payload[:300]!r}")

    def send_bad_body(self) -> None:
        entry = self.random.choice(self.pool)
        good = json.dumps(entry.body).encode()
        spoilers: list[Callable[[], tuple[str, bytes]]] = [
            lambda: (entry.path, good[: self.random.randrange(len(good))]),
            lambda: (entry.path, b"\xff" + self.random.randbytes(200)),
            lambda: (entry.path, b'{"a":' * 5000),
            lambda: (entry.path, json.dumps({**entry.body, "temperature": "warm"}).encode()),
            lambda: (entry.path + "/elsewhere", good),
            lambda: (CHAT, b'{"messages": [{"role": "robot", "content": "Hi"}]}'),
            lambda: (COMPLETIONS, b'{"prompt": "a", "regex": "("}'),
            lambda: (COMPLETIONS, b'{"prompt": [1, 2000000000]}'),
            lambda: (COMPLETIONS, b'{"prompt": [' + b"1," * self.context + b"1]}"),
        ]
        path, body = self.random.choice(spoilers)()
        self._expect_refusal(self._exchange(path, body), body)

    def send_bad_http(self) -> None:
        message = self.random.choice([b"\x16\x03\x01 not HTTP\r\n\r\n", self._message(CHAT, b"{}", length=1 << 40)])
        with self.narrow_socket() as link:
            link.sendall(message)
            with self.begun(link) as response:
                self._expect_refusal(response, message)

    def look_up(self) -> None:
        path, body = self.random.choice([("/health", None), ("/metrics", None), ("/tokenize", b'{"prompt": "Hi"}')])
        response = self._exchange(path, body)
        if not response.read() or response.status != 200:
            raise Fault(f"{path} got status {response.status}")


# In percent of a soak's requests.
MIX: dict[Callable[[Visitor], None], int] = {
    Visitor.ask: 64,
    Visitor.dawdle: 8,
    Visitor.hang_up_sending: 3,
    Visitor.hang_up_waiting: 6,
    Visitor.hang_up_reading: 5,
    Visitor.send_bad_body: 9,
    Visitor.send_bad_http: 2,
    Visitor.look_up: 3,
}
