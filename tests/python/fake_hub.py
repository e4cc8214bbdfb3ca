"""Enough of the Hub's HTTP interface, on loopback, for the real client to download from."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO = "owner/model"


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.branches = {}  # For each, the bytes of its files by name.
        self.gated = False
        self.downloads = []
        self.authorizations = set()
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


def _digest(data):
    return hashlib.sha1(data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.authorizations.add(self.headers.get("Authorization"))
        api = f"/api/models/{REPO}"
        if path == f"{api}/refs":
            refs = [
                {"name": name, "ref": name, "targetCommit": _digest(name.encode())} for name in self.server.branches
            ]
            self.send(200, json.dumps({"branches": refs, "converts": [], "tags": []}).encode())
        elif path.startswith(f"{api}/revision/"):
            self.send_listing(path.rpartition("/")[2])
        elif path.startswith(f"/{REPO}/resolve/"):
            self.send_file(*path.removeprefix(f"/{REPO}/resolve/").split("/", 1))
        else:
            self.send(401, headers={"X-Error-Code": "RepoNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def branch(self, revision):
        return next((name for name in self.server.branches if revision in (name, _digest(name.encode()))), None)

    def send_listing(self, revision):
        if (branch := self.branch(revision)) is None:
            self.send(404, headers={"X-Error-Code": "RevisionNotFound"})
            return
        siblings = [{"rfilename": name} for name in self.server.branches[branch]]
        self.send(200, json.dumps({"id": REPO, "sha": _digest(branch.encode()), "siblings": siblings}).encode())

    def send_file(self, revision, name):
        if self.server.gated:
            self.send(403, headers={"X-Error-Code": "GatedRepo"})
            return
        branch = self.branch(revision)
        data = self.server.branches[branch][name]
        if self.command == "GET":
            self.server.downloads.append(name)
        self.send(200, data, {"X-Repo-Commit": _digest(branch.encode()), "ETag": f'"{_digest(data)}"'})

    def send(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
