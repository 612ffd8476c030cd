"""Files, subprocesses and a stand-in hub that several test modules use."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse

from safetensors.torch import load_file

from atom_hf.training.data.sources import EXAMPLES_FILE

ROOT = Path(__file__).parents[1]
PUBLISHED = ROOT / "tests" / "fixtures" / "published"
RECORDS = [json.loads(line) for line in EXAMPLES_FILE.read_text().splitlines()]
STORIES = [record["story"] for record in RECORDS]
COMMIT = "1234567890" * 4


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def pairs(count=14):
    """Rows that fit the tiny model's context, with responses of unequal length."""
    return [
        {"prompt": f"{record['words'][0]}:", "completion": record["story"][: 10 + 5 * index]}
        for index, record in enumerate(RECORDS[:count])
    ]


def python(*words, env=None, check=True):
    command = [sys.executable, *map(str, words)]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | (env or {}), timeout=600
    )
    assert not check or done.returncode == 0, done.stderr[-4000:]
    return done


def weights(folder):
    (file,) = folder.glob("*.safetensors")
    return load_file(file)


def logged(folder, name="loss"):
    entries = map(json.loads, (folder / "log.jsonl").read_text().splitlines())
    return [entry[name] for entry in entries if name in entry]


def record_of(folder):
    return json.loads((folder / "run.json").read_text())


class StandInHub(ThreadingHTTPServer):
    """Serves folders as hub repositories on loopback, and notes which files were fetched."""

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repos, self.fetched = {}, set()
        self.env = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HOME": str(home)}
        self.env |= {"HF_HUB_DISABLE_XET": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *details):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = unquote(urlparse(self.path).path)
        match = re.match(r"(/api)?(?:/models|/datasets)?/([^/]+/[^/]+)/?([^/]*)/?[^/]*/?(.*)", path)
        api, repo, verb, name = match.groups() if match else (None,) * 4
        if repo not in self.server.repos:
            return self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        folder = self.server.repos[repo]
        files = {file.name: file for file in sorted(folder.iterdir()) if file.is_file()}
        if name and name not in files:
            return self.answer(404, b"{}", {"X-Error-Code": "EntryNotFound"})
        if not api:
            if self.command == "GET":
                self.server.fetched.add(name)
            return self.send_file(files[name].read_bytes())
        if verb in ("tree", "paths-info"):
            body = [
                {"type": "file", "path": name, "size": file.stat().st_size, "oid": COMMIT}
                for name, file in files.items()
            ]
        else:
            body = {"id": repo, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
        self.answer(200, json.dumps(body).encode(), {})

    do_HEAD = do_POST = do_GET

    def send_file(self, body):
        headers = {"ETag": f'"{hashlib.sha1(body).hexdigest()}"'}
        if span := re.match(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            return self.answer(206, body[int(span[1]) : int(span[2] or len(body)) + 1], headers)
        self.answer(200, body, headers)

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (
            headers | {"X-Repo-Commit": COMMIT, "Content-Length": len(body)}
        ).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *words):
        pass
