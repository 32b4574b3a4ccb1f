"""Stands between a coding agent and the test's server, and has the toy say what a capable model would."""

import http.server
import json
import threading
from dataclasses import dataclass

from dialects import forcing
from served import parse_events

LEAD = "*"  # of every reply


@dataclass
class Turn:
    body: dict
    status: int
    text: str

    @property
    def counts(self):
        """The prompt's tokens, and those of them that were cached."""
        events = parse_events(self.text)
        if "message" in events[0]:
            usage = events[0]["message"]["usage"]
            return usage["input_tokens"] + usage["cache_read_input_tokens"], usage["cache_read_input_tokens"]
        usage = events[-1]["response"]["usage"]
        return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]


class ScriptedRelay(http.server.ThreadingHTTPServer):
    """Each request goes on unchanged, but for fields that fix the reply's text after a few tokens of reasoning.

    It is also the agent's proxy, and as that it passes nothing on: `strays` lists what was asked of other hosts.
    """

    def __init__(self, server, replies):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.lockstep, self.replies = server, iter(replies)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.turns, self.strays = [], []

    def __enter__(self):
        threading.Thread(target=self.serve_forever).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def forward(self, path, body):
        if path.split("?")[0] not in ("/v1/messages", "/v1/responses"):
            return self.lockstep.fetch(path, body)
        script = {**forcing(self.lockstep, next(self.replies), LEAD), "thinking_budget": 6, "temperature": 0}
        status, text = self.lockstep.fetch(path, {**body, **script})
        self.turns.append(Turn(body, status, text))
        return status, text


class _Handler(http.server.BaseHTTPRequestHandler):
    def _answer(self):
        if not self.path.startswith("/"):
            self.server.strays.append(self.path)
            self.send_error(403)
            return
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, text = self.server.forward(self.path, json.loads(data) if data else None)
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream" if text.startswith("event:") else "application/json")
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else text.encode())

    do_GET = do_HEAD = do_POST = do_CONNECT = _answer

    def log_message(self, *_):
        pass
