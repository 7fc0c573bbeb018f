"""A small stand-in for the Hugging Face Hub on loopback, which keeps the repositories that are uploaded to it."""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_mock"
USER = "user"


class Handler(BaseHTTPRequestHandler):
    """Answers the requests of `huggingface_hub` for one upload. The server's `repos` has the state, by name."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.answer(*self.route(self.path.partition("?")[0], b""))

    def do_POST(self):
        self.answer(*self.route(self.path.partition("?")[0], self.rfile.read(int(self.headers["Content-Length"]))))

    def route(self, path, body):
        repos = self.server.repos
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return 403, {"error": "The token may not do this."}
        if path == "/api/whoami-v2":
            return 200, {"name": USER}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request['organization']}/{request['name']}"
            is_private = request.get("private") or request.get("visibility") == "private"
            repos.setdefault(name, {"private": is_private, "files": {".gitattributes": b""}})
            return 200, {"url": f"{self.server.address}/{name}"}
        owner, repository, *action = path.removeprefix("/api/models/").split("/")
        name = f"{owner}/{repository}"
        if name not in repos:
            return 404, {"error": "Repository not found"}
        if action == ["preupload", "main"]:
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            return 200, {"files": [{"path": file["path"], **plain} for file in json.loads(body)["files"]]}
        if action == ["commit", "main"]:
            commit(repos[name]["files"], map(json.loads, body.splitlines()))
            return 200, {"commitUrl": f"{self.server.address}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40}
        siblings = [{"rfilename": file} for file in repos[name]["files"]]
        return 200, {"id": name, "private": repos[name]["private"], "siblings": siblings}

    def answer(self, status, content):
        body = json.dumps(content).encode()
        self.send_response(status)
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def commit(files, operations):
    for operation in operations:
        if operation["key"] == "file":
            files[operation["value"]["path"]] = base64.b64decode(operation["value"]["content"])
        elif operation["key"] == "deletedFile":
            del files[operation["value"]["path"]]


@contextmanager
def running_hub():
    """Yield a server with its `address`, and with its `repos`, each of which is `private` or not and has `files`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.address = f"http://127.0.0.1:{server.server_port}"
        server.repos = {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
