"""A stand-in for the Hugging Face hub on loopback, serving the folders under one root."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "a" * 40


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        listing = re.fullmatch(r"/api/models/([^/]+/[^/?]+)(/revision/main)?(\?.*)?", self.path)
        file = re.fullmatch(rf"/([^/]+/[^/]+)/resolve/{COMMIT}/(.+)", self.path)
        if listing and (folder := self.server.root / listing[1]).is_dir():
            names = [{"rfilename": str(f.relative_to(folder))} for f in folder.rglob("*.*")]
            self._send(
                200, json.dumps({"id": listing[1], "sha": COMMIT, "siblings": names}).encode()
            )
        elif file and file[2] not in self.server.withheld:
            self._send(200, (self.server.root / file[1] / file[2]).read_bytes())
        else:
            self._send(404, b"{}")

    do_HEAD = do_GET

    def _send(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def mock_hub(root):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.root, server.requests, server.withheld = root, [], set()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield server
        finally:
            server.shutdown()
