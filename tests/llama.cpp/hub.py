"""A Hugging Face Hub of one repository, on loopback."""

import hashlib
import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

REPOSITORY, COMMIT = "owner/tiny-GGUF", "c0ffee" * 6 + "0000"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", length=None, **headers):
        self.send_response(status)
        self.send_header("Content-Length", len(body) if length is None else length)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, path = self.server, unquote(urlparse(self.path).path)
        if path == f"/api/models/{REPOSITORY}":
            return self.reply(200, json.dumps({"id": REPOSITORY, "sha": COMMIT}).encode())
        if path == f"/api/models/{REPOSITORY}/tree/{COMMIT}":
            sizes = {name: len(data) for name, data in hub.files.items()} | hub.claimed_sizes
            rows = [{"type": "file", "oid": "0", "path": n, "size": s} for n, s in sizes.items()]
            return self.reply(200, json.dumps(rows).encode())
        data = hub.files.get(path.removeprefix(f"/{REPOSITORY}/resolve/{COMMIT}/"))
        if data is None:
            return self.reply(404, X_Error_Code="RepoNotFound")
        if self.command == "HEAD":
            etag = f'"{hashlib.sha256(data).hexdigest()}"'
            return self.reply(200, length=len(data), ETag=etag, X_Repo_Commit=COMMIT)
        first = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        body = hub.spoil(data[first:])
        hub.sent += len(body)
        whole = f"bytes {first}-{len(data) - 1}/{len(data)}"
        self.reply(206 if first else 200, body, len(data) - first, Content_Range=whole)
        if first + len(body) < len(data):
            hub.released.wait()


@contextmanager
def serving_hub(files, home):
    """`spoil` may change what is sent. If it shortens that, the connection then stalls."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.files, hub.claimed_sizes, hub.sent, hub.spoil = files, {}, 0, bytes
        hub.released = threading.Event()
        hub.env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        hub.env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(home)}
        hub.env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.released.set()
            hub.shutdown()
