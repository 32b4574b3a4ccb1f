"""A hub on loopback. Like the real one, it keeps large files on a second server and redirects to it."""

import contextlib
import hashlib
import json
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
        hub, at_store = self.server.hub, self.server is self.server.hub.store or self.path.startswith("/stored/")
        hub.requests.append({"store": at_store, "method": self.command, "path": self.path, "headers": self.headers})
        if not at_store and hub.statuses:
            return self.answer(hub.statuses.pop(0), hub.status_headers)
        if not at_store and hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.answer(401)
        path, _, step = self.path.removeprefix("/stored").partition("?step=")
        if not at_store and (step := int(step or 0)) < len(hub.detours):
            parts = {"url": hub.url, "host": self.headers["Host"], "path": path, "name": path.split("/")[-1]}
            return self.answer(307, {"Location": f"{hub.detours[step].format(**parts)}?step={step + 1}"})
        if path.startswith("/api/"):
            return self.send_listing(unquote(path))
        repository, _, rest = path[1:].partition("/resolve/")
        revision, _, name = (unquote(part) for part in rest.partition("/"))
        if repository == "owner/old-name":
            return self.answer(307, {"Location": f"/{NAME}/resolve/{rest}"})
        if repository != hub.name or revision not in (hub.branch, hub.commit):
            return self.answer(404)
        if name not in hub.files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        data = hub.files[name]
        if name.endswith((".safetensors", ".gguf")) and not at_store:
            return self.answer(
                302,
                {
                    "Location": f"{hub.store_location}/{hub.name}/resolve/{hub.commit}/{quote(name)}",
                    "X-Repo-Commit": hub.commit,
                    "X-Linked-Etag": hub.etag or f'"{hashlib.sha256(data).hexdigest()}"',
                    "X-Linked-Size": hub.announced_size or len(data),
                },
            )
        git_hash = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
        return self.send_file(hub.spoil(name, data), {"X-Repo-Commit": hub.commit, "ETag": f'"{git_hash}"'})

    def send_listing(self, path):
        hub = self.server.hub
        if path not in [f"/api/models/{hub.name}/revision/{name}?blobs=true" for name in (hub.branch, hub.commit)]:
            return self.answer(404)
        files = [{"rfilename": name, "size": len(data)} for name, data in hub.files.items()]
        return self.send_file(json.dumps({"sha": hub.commit, "siblings": files}).encode(), {})

    def send_file(self, data, headers):
        hub = self.server.hub
        first, _, last = (self.headers["Range"] or "").removeprefix("bytes=").partition("-")
        ranged = first and hub.takes_ranges
        start, end = (int(first), min(int(last or len(data)) + 1, len(data))) if ranged else (0, len(data))
        if ranged:
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(data)}"
        self.answer(206 if ranged else 200, headers | {"Content-Length": end - start})
        if self.command == "GET":
            cuts = hub.header_cuts if last else hub.cuts
            with contextlib.suppress(ConnectionError):  # a client that wants a header hangs up on a whole file
                self.wfile.write(data[start:end][: cuts.pop(0) if self.server is hub.store and cuts else None])


class Server(ThreadingHTTPServer):
    request_queue_size = 64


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
        self.status_headers = {}
        self.detours = []  # redirects that come before each answer
        self.header_cuts = []
        self.cuts = []  # bytes after which the next large downloads break off
        self.takes_ranges = True
        self.etag = None
        self.announced_size = None
        self.spoil = lambda name, data: data
        self.front, self.store = (Server(("127.0.0.1", 0), Handler) for _ in range(2))
        self.url = f"http://127.0.0.1:{self.front.server_port}"
        self.store_location = f"http://127.0.0.1:{self.store.server_port}"
        for server in (self.front, self.store):
            server.hub = self
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        for server in (self.front, self.store):
            server.shutdown()
            server.server_close()

    def ranges_asked_of_store(self):
        return [request["headers"]["Range"] for request in self.requests if request["store"]]

    def downloads(self):
        """The ranges that reach a file's end. None stands for all of it."""
        return [asked for asked in self.ranges_asked_of_store() if asked is None or asked.endswith("-")]
