"""A stand-in for the Hugging Face hub on loopback, which the real client talks to."""

import hashlib
import json
import re
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, file_download

from tests.support.running import in_thread

REPOSITORY = "someone/fine-tune"


class Hub:
    def __init__(self):
        self.commits = {}  # each a {file name: bytes}
        self.main = None
        self.gated = False
        self.downloaded = []
        self.on_download = lambda name: None

    def push(self, folder):
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        self.main = f"{len(self.commits) + 1:040x}"
        self.commits[self.main] = files

    def reply(self, method, path):
        """The status, the headers and the body."""
        asked = re.fullmatch(rf"(?:/api/models)?/{REPOSITORY}(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        if not asked:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        kind, revision, name = asked.groups()
        commit = self.main if revision in (None, "main") else revision
        if commit not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = self.commits[commit]
        digests = {each: hashlib.sha1(data).hexdigest() for each, data in files.items()}
        if kind == "tree":
            tree = [{"type": "file", "path": each, "size": len(files[each]), "oid": digests[each]} for each in files]
            return 200, {}, json.dumps(tree).encode()
        if kind != "resolve":
            siblings = [{"rfilename": each} for each in files]
            return 200, {}, json.dumps({"id": REPOSITORY, "sha": commit, "siblings": siblings}).encode()
        if self.gated:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if method == "GET":
            self.downloaded.append(name)
            self.on_download(name)
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{digests[name]}"'}, files[name]


@contextmanager
def standin_hub(monkeypatch, cache):
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = hub.reply(self.command, unquote(urlsplit(self.path).path))
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with in_thread(ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        for module in (constants, file_download):  # before version 1, the second has its own copy
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        yield hub
