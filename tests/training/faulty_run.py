"""Runs `atom-hf` with a fault that strikes at an exact moment: FAULT STEP COMMAND..."""

import os
import resource
import signal
import sys
from pathlib import Path

from transformers import Trainer

from atom_hf.cli import main

fault, step, *command = sys.argv[1:]


def strike(folder):
    if fault == "full-disk":
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    else:
        if folder:
            Path(folder, "optimizer.pt").write_bytes(b"torn")
        os.kill(os.getpid(), getattr(signal, fault, signal.SIGKILL))


def before(name, condition):
    original = getattr(Trainer, name)

    def patched(self, *arguments, **options):
        if condition(self):
            strike(arguments[0] if fault == "mid-save" else None)
        return original(self, *arguments, **options)

    setattr(Trainer, name, patched)


if fault in ("mid-save", "full-disk"):
    before("_save_optimizer_and_scheduler", lambda self: self.state.global_step == int(step))
else:  # between the backward pass and the update
    before("_clip_grad_norm", lambda self: self.state.global_step + 1 == int(step))
main(command)
