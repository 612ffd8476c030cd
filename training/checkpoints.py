"""Checkpoints that can be trusted: when to save one, and how to know that it is whole."""

import json
import logging
import math
import re
import shutil
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import reduce
from transformers import TrainerCallback

from atom_hf.files import flush_to_disk, write_whole
from atom_hf.modeling.errors import AtomError

logger = logging.getLogger(__name__)

# Written last. It lists every file's size, so a torn or partly copied folder is not resumed.
MANIFEST = "complete.json"
SECONDS_BETWEEN_SAVES = 300
SECONDS_AT_RISK = 30  # of training, should saving the final model fail


def checkpoint_folders(run: Path) -> list[Path]:
    """Oldest first."""
    found = [
        path for path in run.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)
    ]
    return sorted(found, key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def is_complete(checkpoint: Path) -> bool:
    try:
        sizes = json.loads((checkpoint / MANIFEST).read_text())
        return all((checkpoint / name).stat().st_size == size for name, size in sizes.items())
    except (FileNotFoundError, ValueError):
        return False


class Checkpointer(TrainerCallback):
    """Saves on a timer and on a signal, seals each checkpoint, and never saves a diverged model."""

    def __init__(self, keep: int, timed: bool) -> None:
        self.keep, self.timed = keep, timed
        self.signal = 0  # the one that this process received
        self.stop_with = 0  # the one that all processes act on
        self.saved_at = time.monotonic()

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        def ask_to_stop(number: int, frame: Any) -> None:
            if self.signal == number == signal.SIGINT:
                raise KeyboardInterrupt
            self.signal = number

        in_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
        before = {number: signal.signal(number, ask_to_stop) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def on_step_end(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
        patience = SECONDS_BETWEEN_SAVES
        if state.global_step == state.max_steps:
            patience = min(patience, SECONDS_AT_RISK)
        due = self.timed and time.monotonic() - self.saved_at > patience
        if args.world_size > 1:  # every process must save, and stop, at the same step
            votes = [due, self.signal == signal.SIGINT, self.signal == signal.SIGTERM]
            due, interrupt, terminate = reduce(torch.tensor(votes, device=args.device).int(), "sum")
            self.stop_with = signal.SIGTERM if terminate else signal.SIGINT if interrupt else 0
        else:
            self.stop_with = self.signal
        if self.stop_with:
            logger.info("Saving before stopping. Ctrl-C again stops at once.")
            control.should_training_stop, control.should_evaluate = True, False
        if self.stop_with or due:
            control.should_save = True
        if control.should_save or control.should_training_stop:
            control.should_log = True  # so that the loss is checked first

    def on_log(
        self, args: Any, state: Any, control: Any, logs: dict[str, Any], **unused: Any
    ) -> None:
        # Under fp16 an infinite gradient is routine: the scaler skips that step.
        for name in ("loss",) if args.fp16 else ("loss", "grad_norm"):
            if not math.isfinite(logs.get(name, 0)):
                raise AtomError(
                    f"The {name} is {logs[name]} at step {state.global_step}, so the run stopped "
                    "and kept its earlier checkpoints. Try a lower --learning_rate."
                )

    def on_save(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
        PartialState().wait_for_everyone()
        if args.should_save:
            run = Path(args.output_dir)
            folder = run / f"checkpoint-{state.global_step}"
            files = [path for path in folder.rglob("*") if path.is_file() and path.name != MANIFEST]
            flush_to_disk(files)
            sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}
            write_whole(folder / MANIFEST, json.dumps(sizes, indent=1))
            # Only now, with the new one safe, do old ones go.
            for old in checkpoint_folders(run)[: -self.keep] if self.keep > 0 else ():
                if old.name != Path(state.best_model_checkpoint or "").name:
                    shutil.rmtree(old)
        self.saved_at = time.monotonic()
