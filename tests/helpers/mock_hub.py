"""A hub on loopback that the real client talks to."""

import hashlib
import json
import re
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves `server.repositories`, which maps "org/repo" or "org/repo@revision" to {path: bytes}.

    Those of "mirror" list no sizes and ignore ranges. `server.sent` counts the bytes of files.
    """

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append((self.command, path))
        name = "/".join(path.removeprefix("/api/models").split("/")[1:3])
        commits = {
            hashlib.sha1(key.encode()).hexdigest() if "@" in key else COMMIT: key
            for key in self.server.repositories
            if key.partition("@")[0] == name
        }
        if self.server.failure:
            self.answer(self.server.failure, b"", {})
        elif not commits:
            self.answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif path.startswith("/api/"):
            revision = path.partition("/revision/")[2]
            self.list_files(f"{name}@{revision}" if revision else name, commits)
        elif "gated" in name:
            self.answer(403, b"", {"X-Error-Code": "GatedRepo"})
        else:
            commit, _, file = path.partition("/resolve/")[2].partition("/")
            self.send_file(self.server.repositories[commits[commit]][file], commit, "mirror" not in name)

    def list_files(self, name, commits):
        if name not in self.server.repositories:
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = self.server.repositories[name]
        sizes = {file: len(data) for file, data in files.items() if "mirror" not in name}
        siblings = [{"rfilename": file, "size": sizes.get(file)} for file in files]
        commit = next(commit for commit, key in commits.items() if key == name)
        return self.answer(200, json.dumps({"id": name, "sha": commit, "siblings": siblings}).encode(), {})

    def send_file(self, data, commit, takes_ranges):
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()}
        part = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")) if takes_ranges else None
        if part:
            data = data[int(part[1]) : int(part[2]) + 1]
        self.server.sent += len(data) * (self.command == "GET")
        self.answer(206 if part else 200, data, headers)

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for key, value in (
            headers | {"Content-Length": len(body), "X-HF-Warning": f"about {self.path}"}
        ).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # a reader of headers leaves early
                self.wfile.write(body)

    def log_message(self, *_):
        pass
