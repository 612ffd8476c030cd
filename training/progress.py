"""Shows a run's progress, and keeps its per-step log and loss curve."""

import json
import logging
import math
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from atom_hf.files import write_whole

logger = logging.getLogger(__name__)

LOG = "log.jsonl"
SECONDS_BETWEEN_LINES = 10  # where the output is a file or a pipe, which a bar would flood


@dataclass
class Clock:
    """A run's time, over all the commands that have worked on it."""

    began: float  # this command, on the monotonic clock
    earlier: float = 0.0

    def elapsed(self) -> float:
        return self.earlier + time.monotonic() - self.began


class Progress(TrainerCallback):
    def __init__(self, folder: Path, clock: Clock, tokens_seen: Callable[[], int]) -> None:
        self.folder, self.clock, self.tokens_seen = folder, clock, tokens_seen
        self.first_tokens, self.shown = 0, -math.inf

    def on_train_begin(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        **unused: object,
    ) -> None:
        # From the checkpoint's history, so that steps lost in a crash are not logged twice.
        write_whole(self.folder / LOG, "".join(map(_line, state.log_history)))
        if state.log_history:
            self.clock.earlier = state.log_history[-1].get("elapsed", 0.0)
        self.first_step, self.began = state.global_step, time.monotonic()
        self.bar = tqdm(
            total=state.max_steps,
            initial=state.global_step,
            bar_format="{bar} {desc}",  # a notebook puts its widget in place of exactly "{bar}"
            disable=args.disable_tqdm or None,  # None: shown in a terminal or a notebook
            leave=False,
        )

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, float],
        **unused: object,
    ) -> None:
        entry, step = state.log_history[-1], state.global_step
        entry |= {"time": round(time.time(), 3), "elapsed": round(self.clock.elapsed(), 3)}
        with (self.folder / LOG).open("a", encoding="utf-8", newline="\n") as log:
            log.write(_line(entry))
        if "eval_loss" in logs:
            logger.info(f"step {step:,}: validation loss {logs['eval_loss']:.4f}")
        if "loss" in logs:
            now, done = time.monotonic(), step - self.first_step
            seconds, tokens = now - self.began, self.tokens_seen() - self.first_tokens
            left = seconds / done * (state.max_steps - step)
            if not self.first_tokens:  # from here on, leave out the start, which may compile
                self.began, self.first_step, self.first_tokens = now, step, tokens
            status = (
                f"step {step:,}/{state.max_steps:,}  loss {logs['loss']:.3f}  "
                f"{tokens / seconds:,.0f} tokens/s  "
                f"{tqdm.format_interval(left)} left"
            )
            if not self.bar.disable:
                self.bar.total = state.max_steps
                self.bar.set_description_str(status, refresh=False)
                self.bar.update(step - self.bar.n)
            elif step == state.max_steps or now - self.shown > SECONDS_BETWEEN_LINES:
                logger.info(status)
                self.shown = now

    def on_train_end(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        **unused: object,
    ) -> None:
        self.bar.close()


def _line(entry: dict[str, float]) -> str:
    """JSON has no NaN or infinity, so those are written as null."""
    finite = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in entry.items()
    }
    return json.dumps(finite) + "\n"


def read_history(folder: Path) -> list[dict[str, float]]:
    """The log's entries, with NaN for a value that was not finite."""
    lines = (folder / LOG).read_bytes().splitlines() if (folder / LOG).exists() else []
    return [
        {name: math.nan if value is None else value for name, value in json.loads(line).items()}
        for line in lines
    ]


def draw_curve(history: list[dict[str, float]], file: Path) -> None:
    _import_matplotlib()  # slow, and needed only at the end
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, label, style in (("loss", "training", "-"), ("eval_loss", "validation", "o")):
        if points := [(entry["step"], entry[name]) for entry in history if name in entry]:
            axes.plot(*np.transpose(points), style, label=label, linewidth=1)
    axes.set(xlabel="step", ylabel="loss (nats per token)")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(file, dpi=110)


def _import_matplotlib() -> None:
    """Its import fails if MPLBACKEND names a backend that only a notebook's kernel has."""
    if "matplotlib" in sys.modules or not (backend := os.environ.pop("MPLBACKEND", None)):
        return
    try:
        import matplotlib
    finally:
        os.environ["MPLBACKEND"] = backend
    with suppress(ValueError):
        matplotlib.rcParams["backend"] = backend  # as the import would have, for the user's plots
