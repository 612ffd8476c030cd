"""Starts Python programs by forking a process that has imported torch, which takes most of a start.

It imports neither this package, transformers nor the hub's client, so a program can do without
them, choose their versions and set their variables. A line of stdin is a request, and a line of
stdout is its exit status.
"""

import gc
import json
import os
import runpy
import signal
import sys
from importlib import import_module
from pathlib import Path

PRELOADED = ("torch._dynamo", "torch.distributed.tensor", "sklearn.metrics", "pandas")


def serve():
    """Returns a request, in each child."""
    gc.disable()
    for name in PRELOADED:
        import_module(name)
    gc.freeze()
    gc.enable()
    assert not sys.modules.keys() & {"atom_hf", "transformers", "huggingface_hub", "tokenizers"}
    while line := sys.stdin.buffer.readline():  # which leaves a child free to recode its stdin
        if not (child := os.fork()):
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    os._exit(0)


def run(words, environment, folder, streams, seconds):
    """As `python WORDS` would."""
    signal.alarm(seconds)
    for descriptor, file in enumerate([os.devnull, *streams]):
        os.dup2(os.open(file, os.O_RDWR), descriptor)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    first = folder if words[0] in ("-c", "-m") else str(Path(words[0]).parent)
    sys.path[:1] = [first, *filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))]
    match words:
        case ["-c", code, *arguments]:
            sys.argv = ["-c", *arguments]
            exec(code, {"__name__": "__main__"})
        case ["-m", *arguments]:
            sys.argv = arguments
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        case _:
            sys.argv = words
            runpy.run_path(words[0], run_name="__main__")


if __name__ == "__main__":
    run(**serve())
