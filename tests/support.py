"""Files and subprocesses that several test modules use."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile
from urllib.request import urlopen

import pytest
from safetensors.torch import load_file

from atom_hf.data.sources import EXAMPLES_FILE

ROOT = Path(__file__).parents[1]
PUBLISHED = ROOT / "tests" / "fixtures" / "published"
FORMAT_1 = ROOT / "tests" / "fixtures" / "format-1"
RECORDS = [json.loads(line) for line in EXAMPLES_FILE.read_text().splitlines()]
STORIES = [record["story"] for record in RECORDS]
LAST_WEIGHTS = ("--load_best_model_at_end", "false")  # for a run that is meant to overfit
TIMEOUT = 600  # seconds, for a subprocess
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork or POSIX signals")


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
    """Runs a new interpreter, for a test of what a program imports or does to its process."""
    command = [sys.executable, *map(str, words)]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | (env or {}), timeout=TIMEOUT
    )
    assert not check or done.returncode == 0, done.stderr[-4000:]
    return done


def forked_python(*words, env=None, check=True):
    """Like `python`, in a third of the time, for a program that imports torch anyway."""
    if not hasattr(os, "fork"):
        return python(*words, env=env, check=check)
    with NamedTemporaryFile("r") as output, NamedTemporaryFile("r") as errors:
        request = {
            "words": [str(word) for word in words],
            "environment": os.environ | (env or {}),
            "folder": str(Path.cwd()),
            "streams": [output.name, errors.name],
            "seconds": TIMEOUT,
        }
        print(json.dumps(request), file=_fork_server().stdin, flush=True)
        status = int(_fork_server().stdout.readline())
        done = subprocess.CompletedProcess(words, status, output.read(), errors.read())
    assert not check or done.returncode == 0, done.stderr[-4000:]
    return done


@cache
def _fork_server():
    """It ends with this process, which closes its stdin."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, ROOT / "tests" / "fork_server.py"], **pipes)


def weights(folder):
    (file,) = folder.glob("*.safetensors")
    return load_file(file)


def logged(folder, name="loss"):
    entries = map(json.loads, (folder / "log.jsonl").read_text().splitlines())
    return [entry[name] for entry in entries if name in entry]


def record_of(folder):
    return json.loads((folder / "run.json").read_text())


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(*command, health="/health"):
    """Starts a server on a free loopback port, and yields its address once it answers."""
    port = free_port()
    with subprocess.Popen([*map(str, command), "--port", str(port)]) as server:
        try:
            for _ in range(1200):
                assert server.poll() is None, "the server stopped"
                with suppress(OSError), urlopen(f"http://127.0.0.1:{port}{health}"):
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def interrupt_after(seconds, work):
    """Ctrl-C, pressed again if Python drops it, as it does in a finalizer or a `gc` callback."""
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, seconds, 5)
            work()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def through_torch(model):
    """A context in which a hook keeps the model off the CPU engine."""
    return model.lm_head.register_forward_hook(lambda *unused: None)
