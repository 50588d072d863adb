"""A stand-in for the Hugging Face Hub on localhost, which the real client talks to."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.hf_api import api


def files_of(folder, *left_out):
    """A folder's contents by name, without hidden files and those that begin with `left_out`."""
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*")}
    return {
        name: path.read_bytes()
        for name, path in paths.items()
        if path.is_file() and not name.startswith((".", *left_out))
    }


class MockHub(ThreadingHTTPServer):
    def __init__(self, cache, monkeypatch):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.cache, self.commits, self.refs = cache, {}, {}
        self.requests, self.fetched = [], []
        self.gated, self.tokens, self.broken = set(), {"hf_member", "hf_stranger"}, set()
        self.is_silent = False  # takes connections, and never answers
        self.stalled = set()  # files of which only the first half ever comes
        self.has_stalled, self.closing = threading.Event(), threading.Event()
        url = f"http://127.0.0.1:{self.server_port}"
        self.environment = {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(cache), "NO_PROXY": "127.0.0.1"}
        for name, value in self.environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in (
            ("ENDPOINT", url),
            ("HUGGINGFACE_CO_URL_TEMPLATE", template),
            ("HF_HUB_CACHE", str(cache)),
            ("HF_TOKEN_PATH", str(cache / "no-token")),
            ("HF_HUB_OFFLINE", False),
            ("HF_HUB_DISABLE_TELEMETRY", True),
        ):
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(api, "endpoint", url)
        huggingface_hub.close_session()  # which may have been made with other proxies
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()
        huggingface_hub.close_session()

    def push(self, repository, files, branch="main"):
        """Returns the new commit, which holds just these files."""
        commit = hashlib.sha1(f"{self.server_port} {len(self.commits)}".encode()).hexdigest()
        self.commits[repository, commit] = dict(files)
        self.refs[repository, branch] = commit
        return commit

    def go_silent(self):
        self.is_silent = True
        self.requests.clear()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        if hub.is_silent:
            return hub.closing.wait()
        found = re.fullmatch(
            r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path
        )
        repository, action, revision, name = found.groups() if found else [None] * 4
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if token and token not in hub.tokens:
            return self.refuse(401, message="Invalid credentials in Authorization header")
        if (repository, "main") not in hub.refs:
            return self.refuse(404, "RepoNotFound") if token else self.refuse(401)
        if action == "resolve" and repository in hub.gated and token != "hf_member":
            return self.refuse(403 if token else 401, "GatedRepo")
        commit = hub.refs.get((repository, revision or "main"), revision)
        if (files := hub.commits.get((repository, commit))) is None:
            return self.refuse(404, "RevisionNotFound")

        if action == "tree":
            tree = [
                {"type": "file", "path": each, "size": len(data), "oid": _oid(data)}
                for each, data in files.items()
            ]
            return self.answer(200, json.dumps(tree).encode())
        if action != "resolve":
            info = {"id": repository, "sha": commit, "siblings": [{"rfilename": x} for x in files]}
            return self.answer(200, json.dumps(info).encode())
        if name not in files:
            return self.refuse(404, "EntryNotFound")
        if self.command == "GET":
            if name in hub.broken:
                return self.refuse(410)
            hub.fetched.append(name)
        data = files[name]
        headers = {"X-Repo-Commit": commit, "ETag": f'"{_oid(data)}"', "Content-Length": len(data)}
        stalls = self.command == "GET" and name in hub.stalled
        self.answer(200, data[: len(data) // 2] if stalls else data, headers)
        if stalls:
            hub.has_stalled.set()
            hub.closing.wait()

    do_HEAD = do_GET

    def refuse(self, status, code="", message="Refused"):
        self.answer(status, b"{}", {"X-Error-Code": code, "X-Error-Message": message})

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def _oid(data):
    return hashlib.sha1(data).hexdigest()
