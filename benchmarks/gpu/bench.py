"""The device, text and folder that the checks and the timings share."""

import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from atom_hf.data.bpe import train_tokenizer
from atom_hf.data.sources import Source


@dataclass
class Bench:
    device: str
    folder: Path

    @property
    def is_gpu(self) -> bool:
        return self.device == "cuda"

    @cached_property
    def text(self) -> Path:
        """Python's standard library, which every machine has."""
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        text = "".join(file.read_text("utf-8") for file in files)
        (self.folder / "text.txt").write_text(text if self.is_gpu else text[:50_000], "utf-8")
        return self.folder / "text.txt"

    @cached_property
    def tokenizer(self) -> Path:
        tokenizer = train_tokenizer([Source(str(self.text)).locate()], 8192)
        tokenizer.save_pretrained(self.folder / "tokenizer")
        return self.folder / "tokenizer"


class AfterSteps(TrainerCallback):
    """Calls each action once its step has ended."""

    def __init__(self, actions: dict[int, Callable[[], object]]) -> None:
        self.actions = actions

    def on_step_end(self, args: Any, state: Any, control: Any, **unused: object) -> None:
        if action := self.actions.get(state.global_step):
            action()
