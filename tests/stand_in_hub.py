"""Enough of the hub's HTTP interface, on loopback, for the real client to download and upload."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

COMMIT = "1234567890" * 4
TOKEN = "hf_stand_in"


class StandInHub(ThreadingHTTPServer):
    """Serves folders as repositories, and notes which files were fetched."""

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.home, self.address = home, f"http://127.0.0.1:{self.server_port}"
        self.repos, self.private, self.fetched, self.large = {}, set(), set(), {}
        self.requests, self.refuse_commits = 0, False
        self.faults = {}  # the end of a path -> the status that it is answered with
        self.env = {"HF_ENDPOINT": self.address, "HF_HOME": str(home), "HF_TOKEN": TOKEN}
        self.env |= {"HF_HUB_DISABLE_XET": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *details):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlparse(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.requests += 1
        for ending, status in hub.faults.items():
            if path.endswith(ending):
                return self.answer(status, b"{}", {})
        if path.startswith("/large/"):
            hub.large[path.removeprefix("/large/")] = body
            return self.reply({})
        if path == "/api/validate-yaml":
            return self.reply({})
        if path == "/api/repos/create":
            return self.create(json.loads(body))
        if path.endswith("/objects/batch"):
            objects = json.loads(body)["objects"]
            for item in objects:
                item["actions"] = {"upload": {"href": f"{hub.address}/large/{item['oid']}"}}
            return self.reply({"transfer": "basic", "objects": objects})
        match = re.match(r"(/api)?(?:/models|/datasets)?/([^/]+/[^/]+)/?([^/]*)/?[^/]*/?(.*)", path)
        api, repo, verb, name = match.groups() if match else (None,) * 4
        if repo not in hub.repos:
            return self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        if verb in ("preupload", "commit"):
            return getattr(self, verb)(repo, body)
        files = {file.name: file for file in sorted(hub.repos[repo].iterdir()) if file.is_file()}
        if name and name not in files:
            return self.answer(404, b"{}", {"X-Error-Code": "EntryNotFound"})
        if not api:
            if self.command == "GET":
                hub.fetched.add(name)
            return self.send_file(files[name].read_bytes())
        if verb in ("tree", "paths-info"):
            sizes = {name: file.stat().st_size for name, file in files.items()}
            return self.reply(
                [
                    {"type": "file", "path": n, "size": size, "oid": COMMIT}
                    for n, size in sizes.items()
                ]
            )
        siblings = [{"rfilename": name} for name in files]
        self.reply(
            {"id": repo, "sha": COMMIT, "private": repo in hub.private, "siblings": siblings}
        )

    do_HEAD = do_POST = do_PUT = do_GET

    def create(self, request):
        hub, repo = self.server, f"{request['organization']}/{request['name']}"
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer(401, b'{"error": "Invalid token"}', {})
        hub.repos[repo] = hub.home / "repos" / repo
        hub.repos[repo].mkdir(parents=True)
        if request.get("private") or request.get("visibility") == "private":
            hub.private.add(repo)
        self.reply({"url": f"{hub.address}/{repo}"})

    def preupload(self, repo, body):
        files = json.loads(body)["files"]
        for file in files:
            file.update(uploadMode="lfs" if file["size"] > 2**17 else "regular", shouldIgnore=False)
        self.reply({"files": files})

    def commit(self, repo, body):
        hub = self.server
        if hub.refuse_commits:
            return self.answer(400, b'{"error": "Try later"}', {})
        for line in map(json.loads, body.splitlines()[1:]):
            file = line["value"]
            if line["key"] == "deletedFile":
                (hub.repos[repo] / file["path"]).unlink()
                continue
            content = hub.large[file["oid"]] if "oid" in file else base64.b64decode(file["content"])
            (hub.repos[repo] / file["path"]).write_bytes(content)
        self.reply({"commitUrl": f"{hub.address}/{repo}/commit/{COMMIT}", "commitOid": COMMIT})

    def send_file(self, body):
        headers = {"ETag": f'"{hashlib.sha1(body).hexdigest()}"'}
        if span := re.match(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            return self.answer(206, body[int(span[1]) : int(span[2] or len(body)) + 1], headers)
        self.answer(200, body, headers)

    def reply(self, value):
        self.answer(200, json.dumps(value).encode(), {})

    def answer(self, status, body, headers):
        self.send_response(status)
        usual = {"X-Repo-Commit": COMMIT, "Content-Length": len(body)}
        for name, value in (headers | usual).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *words):
        pass
