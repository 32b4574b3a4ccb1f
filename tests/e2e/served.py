"""Starts `lockstep serve` on loopback, and talks to it without any client package."""

import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TOY = ROOT / "tests/models/flash-next"
DENSE_TOY = ROOT / "tests/models/qwen3.5"
BINARY = os.path.abspath(os.environ.get("LOCKSTEP_BINARY", ROOT / "build/lockstep"))
BACKEND = os.environ.get("LOCKSTEP_BACKEND", "cpu")
PATIENCE_SECONDS = 300
ACCESS_VARIABLES = ("LOCKSTEP_API_KEY", "LOCKSTEP_ALLOW_NO_KEY")

STORY = "Tell me a story about Ada."
SUM = "What is 12 + 7?"
WEATHER = "What is the weather in Oslo and Lima for 3 days?"
ENDLESS = {"prompt": "Once", "ignore_eos": True, "max_tokens": 30000, "stream": True}
FORECASTS = [{"city": city, "days": 3, "metric": True} for city in ("Oslo", "Lima")]


def golden_chats(model=TOY):
    return json.loads((model / "golden.json").read_text())["chats"]


TOOLS = golden_chats()[4]["tools"]
FUNCTIONS = [tool["function"] for tool in TOOLS]


def user(text):
    return {"role": "user", "content": text}


def token_id(text):
    added = json.loads((TOY / "tokenizer.json").read_text())["added_tokens"]
    return next(token["id"] for token in added if token["content"] == text)


def command(subcommand, model, *flags, binary=BINARY):
    usual = {"--backend": BACKEND, "--threads": 1, **({"--port": 0} if subcommand == "serve" else {})}
    added = [word for name, value in usual.items() if name not in flags for word in (name, value)]
    return [str(binary), subcommand, str(model), *map(str, (*added, *flags))]


def environment(**more):
    inherited = {name: value for name, value in os.environ.items() if name not in ACCESS_VARIABLES}
    return {**inherited, "HF_HUB_OFFLINE": "1", **more}


def run(arguments, variables=None, **options):
    options = {"capture_output": True, "text": True, "timeout": PATIENCE_SECONDS, **options}
    return subprocess.run(arguments, env=environment(**variables or {}), check=False, **options)


def program(name):
    """The path of a program that the test cannot do without."""
    import pytest

    folders = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
    return shutil.which(name, path=folders) or pytest.skip(f"{name} is not installed")


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def parse_events(text):
    """The JSON of each event of a stream. A named event must be named for its type."""
    events = []
    for block in text.split("\n\n"):
        fields = dict(line.split(": ", 1) for line in block.splitlines())
        if fields.get("data", "[DONE]") != "[DONE]":
            events.append(json.loads(fields["data"]))
            assert fields.get("event") == events[-1].get("type")
    return events


class Client:
    def __init__(self, port):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"

    def send(self, path, body=None, method=None, headers=None, receive_buffer=None):
        """Returns the connection, with the answer unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.sock = socket.socket()
        connection.sock.settimeout(PATIENCE_SECONDS)
        if receive_buffer:
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.sock.connect(("127.0.0.1", self.port))
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def fetch(self, path, body=None, **options):
        connection = self.send(path, body, **options)
        try:
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def json(self, path, body=None, status=200, **options):
        found, text = self.fetch(path, body, **options)
        assert found == status, text
        return json.loads(text)

    def events(self, path, body):
        status, text = self.fetch(path, {**body, "stream": True})
        assert status == 200, text
        return parse_events(text)

    def chat(self, messages, **fields):
        """Greedy unless the fields say otherwise."""
        return self.json("/v1/chat/completions", chat_body(messages, **fields))

    def complete(self, prompt, **fields):
        body = {"prompt": prompt, "temperature": 0, "max_tokens": 24, "return_token_ids": True, **fields}
        return self.json("/v1/completions", body)

    def prompt_ids(self, messages, **fields):
        return self.json("/tokenize", chat_body(messages, **fields))["tokens"]

    def prompt_text(self, messages, **fields):
        return self.json("/detokenize", {"tokens": self.prompt_ids(messages, **fields)})["prompt"]

    def health(self):
        return self.json("/health")

    def metric(self, name):
        lines = self.fetch("/metrics")[1].splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith(name + "{"))


class Server(Client):
    def __init__(self, *flags, model=TOY, binary=BINARY, cwd=None, **variables):
        self.expected_status = 0
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            command("serve", model, *flags, binary=binary),
            cwd=cwd,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env=environment(**variables),
        )
        self.welcome = ""
        for line in self.process.stdout:
            self.welcome += line
            if line.startswith("listening on "):
                super().__init__(int(line.rsplit(":", 1)[1]))
                return
        self.process.wait()
        raise AssertionError(f"the server did not start: {self.log()}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            assert self.process.wait(PATIENCE_SECONDS) == self.expected_status, self.log()
        finally:
            self.process.kill()
            self.process.stdout.close()
            self._log.close()

    def log(self):
        return Path(self._log.name).read_text()


def chat_body(messages, **fields):
    messages = [user(messages)] if isinstance(messages, str) else messages
    return {"messages": messages, "temperature": 0, "max_tokens": 200, "return_token_ids": True, **fields}


def message(reply):
    return reply["choices"][0]["message"]


def finish(reply):
    return reply["choices"][0]["finish_reason"]


def ids(reply):
    return reply["tensorfold"]["token_ids"]


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def calls(reply):
    functions = [call["function"] for call in message(reply).get("tool_calls", [])]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]
