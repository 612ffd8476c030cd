"""Runs `atom-hf` in a process of its own, with a fault that strikes at an exact moment."""

import gc
import multiprocessing
import os
import signal
from pathlib import Path
from subprocess import CompletedProcess
from tempfile import NamedTemporaryFile

from transformers import Trainer

from atom_hf.cli import main

# Each process is forked with these imported, which takes longer than any of the runs.
FORK_SERVER = multiprocessing.get_context("forkserver" if os.name == "posix" else "spawn")
FORK_SERVER.set_forkserver_preload(["atom_hf.training.harness", "atom_hf.cli.train"])


def faulty_run(fault, step, *command):
    with NamedTemporaryFile("r") as errors:
        arguments = fault, step, [str(word) for word in command], dict(os.environ), errors.name
        process = FORK_SERVER.Process(target=_run, args=arguments)
        process.start()
        process.join(600)
        return CompletedProcess(command, process.exitcode, stderr=errors.read())


def _run(fault, step, command, environment, errors):
    gc.freeze()  # or each collection would copy all the pages that the fork shares
    os.environ.update(environment)
    os.dup2(os.open(errors, os.O_WRONLY), 2)
    if fault in ("mid-save", "full-disk"):
        method, steps_done = "_save_optimizer_and_scheduler", step
    else:  # between the backward pass and the update
        method, steps_done = "_clip_grad_norm", step - 1
    original = getattr(Trainer, method)

    def patched(self, *arguments, **options):
        if self.state.global_step == steps_done:
            _strike(fault, arguments[0] if fault == "mid-save" else None)
        return original(self, *arguments, **options)

    setattr(Trainer, method, patched)
    main(command)


def _strike(fault, folder):
    if fault == "full-disk":
        import resource  # which Windows lacks

        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    else:
        if folder:
            Path(folder, "optimizer.pt").write_bytes(b"torn")
        os.kill(os.getpid(), getattr(signal, fault, signal.SIGKILL))
