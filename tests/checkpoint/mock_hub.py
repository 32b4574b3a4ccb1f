"""A hub on loopback. Like the real one, it keeps large files on a second server and redirects to it."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

NAME = "owner/model"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def answer(self, status, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": 0} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, at_store = self.server.hub, self.server is self.server.hub.store
        hub.requests.append({"store": at_store, "method": self.command, "path": self.path, "headers": self.headers})
        if not at_store and hub.statuses:
            return self.answer(hub.statuses.pop(0))
        if not at_store and hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.answer(401)
        repository, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = (unquote(part) for part in rest.partition("/"))
        if repository == "owner/old-name":
            return self.answer(307, {"Location": f"/{NAME}/resolve/{rest}"})
        if repository != hub.name or revision not in (hub.branch, hub.commit):
            return self.answer(404)
        if name not in hub.files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        data = hub.files[name]
        if name.endswith(".safetensors") and not at_store:
            return self.answer(
                302,
                {
                    "Location": f"http://127.0.0.1:{hub.store.server_port}/{NAME}/resolve/{hub.commit}/{quote(name)}",
                    "X-Repo-Commit": hub.commit,
                    "X-Linked-Etag": hub.etag or f'"{hashlib.sha256(data).hexdigest()}"',
                    "X-Linked-Size": hub.announced_size or len(data),
                },
            )
        git_hash = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
        return self.send_file(hub.spoil(name, data), {"X-Repo-Commit": hub.commit, "ETag": f'"{git_hash}"'})

    def send_file(self, data, headers):
        hub = self.server.hub
        start = int(self.headers["Range"][6:-1]) if self.headers["Range"] and hub.takes_ranges else 0
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        self.answer(206 if start else 200, headers | {"Content-Length": len(data) - start})
        if self.command == "GET":
            self.wfile.write(data[start:][: hub.cuts.pop(0) if self.server is hub.store and hub.cuts else None])


class MockHub:
    def __init__(self, files):
        self.files = files
        self.name = NAME
        self.branch = "main"
        self.commit = "a" * 40
        self.requests = []
        # Ways to misbehave.
        self.token = None
        self.statuses = []  # answers to the next requests
        self.cuts = []  # bytes after which the next large downloads break off
        self.takes_ranges = True
        self.etag = None
        self.announced_size = None
        self.spoil = lambda name, data: data
        self.front, self.store = (ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2))
        self.url = f"http://127.0.0.1:{self.front.server_port}"
        for server in (self.front, self.store):
            server.hub = self
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        for server in (self.front, self.store):
            server.shutdown()
            server.server_close()

    def ranges_asked_of_store(self):
        return [request["headers"]["Range"] for request in self.requests if request["store"]]
