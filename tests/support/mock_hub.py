"""The part of the Hub's HTTP API that pushing and downloading a model use, on loopback."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN, OWNER = "hf_test", "acme"


@dataclass
class Repo:
    private: bool = True
    gated: bool = False
    card: dict = field(default_factory=dict)
    branches: dict = field(default_factory=lambda: {"main": "0" * 40})
    trees: dict = field(default_factory=lambda: {"0" * 40: {}})
    """By commit."""

    def commit(self, branch, files):
        self.branches[branch] = sha = f"{len(self.trees):040x}"
        self.trees[sha] = files
        return sha

    def files(self, revision="main"):
        return self.trees[self.branches.get(revision, revision)]


class Hub:
    def __init__(self):
        self.repos, self.blobs, self.writes, self.drop = {}, {}, [], None
        """`drop` is part of a path whose connections are cut."""

    def answer(self, method, path, body, known):
        """The status, the body and any headers."""
        if path == "/api/whoami-v2":
            return (200, {"name": OWNER}) if known else (401, {"error": "Invalid credentials"})
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            asked = json.loads(body)
            if asked["organization"] != OWNER:
                return 403, {"error": "You don't have the rights to create a model under this namespace"}
            name = f"{OWNER}/{asked['name']}"
            self.repos[name] = Repo(private=asked.get("private", asked.get("visibility") == "private"))
            return 200, {"url": f"{self.url}/{name}"}
        if path.startswith("/blobs/"):
            self.blobs[path[7:]] = body
            return 200, {}
        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+?)(?:\.git)?(?:/(\w+)/([^/]+)(?:/(.+))?)?", path)
        repo = match and self.repos.get(match[1])
        if not repo or (repo.private and not known):
            return 404, {"error": "Repository not found"}, {"X-Error-Code": "RepoNotFound"}
        return self.in_repo(repo, *match.groups(), body)

    def in_repo(self, repo, name, action, revision, file, body):
        if action == "info":
            upload = [
                o | {"actions": {"upload": {"href": f"{self.url}/blobs/{o['oid']}"}}}
                for o in json.loads(body)["objects"]
            ]
            return 200, {"transfer": "basic", "objects": upload}
        if action == "branch":
            repo.branches.setdefault(revision, repo.branches["main"])
            return 200, {}
        if (sha := repo.branches.get(revision or "main", revision)) not in repo.trees:
            return 404, {}, {"X-Error-Code": "RevisionNotFound"}
        files = repo.trees[sha]
        if action in (None, "revision"):
            siblings = [{"rfilename": each} for each in files]
            return 200, {
                "id": name,
                "sha": sha,
                "private": repo.private,
                "cardData": repo.card,
                "siblings": siblings,
            }
        if action == "preupload":
            modes = (
                {"path": f["path"], "uploadMode": "lfs" if f["size"] > 1e5 else "regular"}
                for f in json.loads(body)["files"]
            )
            return 200, {"files": [mode | {"shouldIgnore": False} for mode in modes]}
        if action == "commit":
            sha = repo.commit(revision, self.changed(dict(files), body))
            return 200, {"commitUrl": f"{self.url}/{name}/commit/{sha}", "commitOid": sha}
        if repo.gated:
            return 403, {}, {"X-Error-Code": "GatedRepo"}
        if file not in files:
            return 404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": sha}
        return 200, files[file], {"X-Repo-Commit": sha, "ETag": hashlib.sha256(files[file]).hexdigest()}

    def changed(self, files, body):
        for row in map(json.loads, body.splitlines()):
            value = row["value"]
            if row["key"] == "deletedFile":
                del files[value["path"]]
            elif row["key"] != "header":
                files[value["path"]] = (
                    self.blobs[value["oid"]] if "oid" in value else base64.b64decode(value["content"])
                )
        return files


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.command in ("POST", "PUT"):
            hub.writes.append(path)
        if hub.drop and hub.drop in path:
            return
        status, answer, *headers = hub.answer(
            self.command, path, body, self.headers.get("Authorization") == f"Bearer {TOKEN}"
        )
        data = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        for name, value in {"Content-Length": str(len(data)), **(headers[0] if headers else {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_POST = do_PUT = do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@contextmanager
def serving_hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hub = hub = Hub()
        hub.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()
