"""A stand-in for the Hub on the loopback interface: enough of its API to create, push and download repos."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


def _digest(data):
    return hashlib.sha1(data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def commit(self, repo):
        return _digest(b"".join(name.encode() + data for name, data in sorted(self.server.repos[repo].items())))

    def do_POST(self):
        path, body = urlsplit(self.path).path, self.rfile.read(int(self.headers["Content-Length"]))
        if path == "/api/repos/create":
            request = json.loads(body)
            repo = f"{request['organization']}/{request['name']}"
            self.server.repos.setdefault(repo, {})
            self.server.created.setdefault(repo, request)
            return self.reply({"url": f"{self.server.url}/{repo}"})
        if path == "/api/validate-yaml":
            return self.reply({})
        repo, action = re.match(r"/api/models/([^/]+/[^/]+)/(\w+)", path).groups()
        if action == "preupload":
            files = json.loads(body)["files"]
            return self.reply({"files": [file | {"uploadMode": "regular", "shouldIgnore": False} for file in files]})
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                self.server.repos[repo][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
        commit = self.commit(repo)
        return self.reply({"commitUrl": f"{self.server.url}/{repo}/commit/{commit}", "commitOid": commit})

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        repo, action, name = re.match(r"(?:/api/models)?/([^/]+/[^/]+)/?(\w*)/?[^/]*/?(.*)", path).groups()
        if repo not in self.server.repos:
            return self.reply({}, 404, X_Error_Code="RepoNotFound")
        files, commit = self.server.repos[repo], self.commit(repo)
        if action in ("", "revision"):
            return self.reply({"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]})
        if action == "tree" and not name:
            return self.reply(
                [
                    {"type": "file", "path": name, "size": len(data), "oid": _digest(data)}
                    for name, data in files.items()
                ]
            )
        if name not in files:
            return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        return self.reply(files[name], X_Repo_Commit=commit, ETag=_digest(files[name]))

    do_HEAD = do_GET


@contextmanager
def serve_hub():
    """Yields the server: ``url`` is its endpoint, and ``repos`` maps each repo to its files' bytes."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.repos, server.created, server.url = {}, {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
