"""Shows a run's progress, and keeps its per-step log and loss curve."""

import json
import logging
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm
from transformers import TrainerCallback

from atom_hf.files import write_whole
from atom_hf.hub.card import CURVE

logger = logging.getLogger(__name__)

LOG = "log.jsonl"
SECONDS_BETWEEN_LINES = 10  # where the output is a file or a pipe, which a bar would flood


class Progress(TrainerCallback):
    def __init__(self, folder: Path, tokens_seen: Callable[[], int]) -> None:
        self.folder, self.tokens_seen = folder, tokens_seen
        self.first_tokens, self.shown = 0, -math.inf

    def on_train_begin(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
        # From the checkpoint's history, so that steps lost in a crash are not logged twice.
        write_whole(self.folder / LOG, "".join(map(_line, state.log_history)))
        self.first_step, self.began = state.global_step, time.monotonic()
        self.bar = tqdm(
            total=state.max_steps,
            initial=state.global_step,
            bar_format="{bar:20} {desc}",
            disable=args.disable_tqdm or not sys.stderr.isatty(),
            leave=False,
        )

    def on_log(
        self, args: Any, state: Any, control: Any, logs: dict[str, Any], **unused: Any
    ) -> None:
        entry, step = state.log_history[-1], state.global_step
        entry["time"] = round(time.time(), 3)
        with (self.folder / LOG).open("a") as log:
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
                self.bar.set_description_str(status, refresh=False)
                self.bar.update(step - self.bar.n)
            elif step == state.max_steps or now - self.shown > SECONDS_BETWEEN_LINES:
                logger.info(status)
                self.shown = now

    def on_train_end(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
        self.bar.close()


def _line(entry: dict[str, Any]) -> str:
    return json.dumps(entry) + "\n"


def draw_curve(folder: Path) -> None:
    from matplotlib.figure import Figure  # slow to import, and needed only at the end

    entries = [json.loads(line) for line in (folder / LOG).read_text().splitlines()]
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, label, style in (("loss", "training", "-"), ("eval_loss", "validation", "o")):
        if points := [(entry["step"], entry[name]) for entry in entries if name in entry]:
            axes.plot(*np.transpose(points), style, label=label, linewidth=1)
    axes.set(xlabel="step", ylabel="loss (nats per token)")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(folder / CURVE, dpi=110)
