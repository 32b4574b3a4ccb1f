"""A loopback server with one chosen fault, for the tests of tools/bench.py: bench_mock.py [FAULT]"""

import hashlib
import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FAULT = sys.argv[1] if len(sys.argv) > 1 else ""


class Handler(BaseHTTPRequestHandler):
    def begin(self, status=200):
        self.send_response(status)
        self.end_headers()

    def do_GET(self):
        self.begin(200 if self.path == "/v1/models" else 404)
        self.wfile.write(b'{"data": [{"id": "mock"}]}')

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if FAULT == "refuses":
            self.begin(500)
            return
        self.begin()
        for index in range(body["max_tokens"]):
            if index < 2:  # longer than one read, so that the first tokens never arrive together
                self.wfile.write(b": %b\r\n\r\n" % (b"beat" * 20000))
            self.send({"choices": [{"delta": {"content": "é"}} if "messages" in body else {"text": "é"}]})
        if FAULT == "cuts":
            return
        decides = [body.get(name) for name in ("prompt", "messages", "seed", "temperature", "max_tokens")]
        decides += [FAULT == "other-bits", FAULT == "drafts-differ" and body.get("draft")]
        report = {"tensorfold": {"token_sha": hashlib.sha256(repr(decides).encode()).hexdigest()[:12]}}
        usage = {"prompt_tokens": 9, "completion_tokens": body["max_tokens"]}
        if FAULT == "warm":
            usage["prompt_tokens_details"] = {"cached_tokens": 8}
        self.send({"choices": [], "usage": usage} | ({} if FAULT == "no-fingerprint" else report))
        self.wfile.write(b"data: [DONE]\r\n\r\n")

    def send(self, chunk):
        self.wfile.write(f"data: {json.dumps(chunk, ensure_ascii=False)}\r\n\r\n".encode())

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    if FAULT == "dies":
        sys.exit("no such model")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    print(f"listening on http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
