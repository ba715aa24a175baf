"""A hub on loopback that the real client talks to."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

COMMIT = "c" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves `server.repositories`, which maps names to {path: bytes}."""

    def do_GET(self):
        path = urlsplit(self.path).path
        self.server.requests.append((self.command, path))
        name = "/".join(path.removeprefix("/api/models").split("/")[1:3])
        files = self.server.repositories.get(name)
        if files is None:
            self.answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif path.startswith("/api/"):
            sizes = {file: len(data) for file, data in files.items() if "mirror" not in name}
            siblings = [{"rfilename": file, "size": sizes.get(file)} for file in files]
            self.answer(200, json.dumps({"id": name, "sha": COMMIT, "siblings": siblings}).encode(), {})
        elif "gated" in name:
            self.answer(403, b"", {"X-Error-Code": "GatedRepo"})
        else:
            data = files[path.partition(f"/{COMMIT}/")[2]]
            self.answer(200, data, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(data).hexdigest()})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for key, value in (
            headers | {"Content-Length": len(body), "X-HF-Warning": f"about {self.path}"}
        ).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
