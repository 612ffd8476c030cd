"""Checkpoints that can be trusted: when to save one, and how to know that it is whole."""

import json
import logging
import math
import re
import signal
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from types import FrameType

import torch
from accelerate.utils import reduce
from torch.nn.modules.module import _IncompatibleKeys
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from atom_hf.files import write_whole
from atom_hf.modeling.errors import AtomError
from atom_hf.training import hosts
from atom_hf.training.manifest import STAGING, Manifest, matches, move_in, remove_unchanged, seal
from atom_hf.training.trainer import AtomTrainer

logger = logging.getLogger(__name__)

MANIFEST = "complete.json"
SECONDS_BETWEEN_SAVES = 300
SECONDS_AT_RISK = 30  # of training, should saving the final model fail
SECONDS_WORTH_KEEPING = 5  # of training before the decay, should the run be extended
# The Trainer's warnings about what is normal when a run goes on with another device or machine.
EXPECTED_ON_RESUMING = (
    "do not match the ones in the `trainer_state.json`",
    "recorded in the resumed state does not exist",
    "RNG states of the CUDA because of the following error:\n 'cuda'",  # none was saved
)


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, which saved a checkpoint first."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


def checkpoint_folders(run: Path) -> list[Path]:
    """Oldest first. A folder that is only named like a checkpoint is not one."""
    found = [
        path
        for path in run.glob("checkpoint-*")
        if re.fullmatch(r"checkpoint-\d+", path.name)
        and ((path / MANIFEST).exists() or (path / "trainer_state.json").exists())
    ]
    return sorted(found, key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def _manifest(checkpoint: Path) -> Manifest:
    try:
        return dict(json.loads((checkpoint / MANIFEST).read_bytes()))
    except FileNotFoundError, TypeError, ValueError:
        return {}


def damaged_file(checkpoint: Path) -> Path | None:
    """A file that is missing or has changed since the checkpoint was saved."""
    if not (manifest := _manifest(checkpoint)):
        return checkpoint / MANIFEST
    files = {checkpoint / name: entry for name, entry in manifest.items()}
    return next((file for file, entry in files.items() if not matches(file, entry)), None)


def checkpoint_to_resume(run: Path) -> Path | None:
    """The newest whole one. If there are only damaged ones, the run does not start over them."""
    damaged = []
    for checkpoint in reversed(checkpoint_folders(run)):
        if not (file := damaged_file(checkpoint)):
            return checkpoint
        logger.warning(f"Passing over {checkpoint.name}: {file.name} is missing or has changed.")
        damaged.append(file)
    if damaged:
        raise AtomError(
            f"The run cannot resume, since {damaged[0]} is missing or has changed. Restore that "
            "file, or move the checkpoints away to train from the start."
        )
    return None


@contextmanager
def shared_checkpoint(run: Path) -> Iterator[Path | None]:
    """The first process's checkpoint to resume, or a copy where this one cannot see it."""
    with hosts.sharing_errors():
        checkpoint = hosts.from_first(lambda: checkpoint_to_resume(run))
    if not checkpoint:
        yield None
        return
    manifest = hosts.from_first(lambda: _manifest(checkpoint))
    has_it = hosts.is_first() or (
        _manifest(checkpoint) == manifest and not damaged_file(checkpoint)
    )
    with TemporaryDirectory(prefix="atom-hf-") as scratch:
        copy = None if has_it else Path(scratch, checkpoint.name)
        if not all(hosts.gather(has_it)):
            hosts.copy_from_first(checkpoint, copy)
        yield copy or checkpoint


def remove_checkpoint(checkpoint: Path) -> None:
    """Leaves the files that someone has added or edited."""
    if not checkpoint.is_symlink() and (manifest := _manifest(checkpoint)):
        remove_unchanged(checkpoint, manifest)
        (checkpoint / MANIFEST).unlink()
        with suppress(OSError):  # not empty
            checkpoint.rmdir()


class CheckpointingTrainer(AtomTrainer):
    """The Trainer writes a checkpoint in place. This one's appears only once it is whole."""

    def _save_checkpoint(self, model: torch.nn.Module, trial: object) -> None:
        run, name = Path(self.args.output_dir), f"checkpoint-{self.state.global_step}"
        self.args.output_dir = str(run / STAGING)
        try:
            super()._save_checkpoint(model, trial)
        finally:
            self.args.output_dir = str(run)
        self.accelerator.wait_for_everyone()
        if self.args.should_save:
            staged = run / STAGING / name
            write_whole(staged / MANIFEST, json.dumps(seal(staged), indent=1))
            remove_checkpoint(run / name)  # a damaged one, which this run passed over
            move_in(staged, run / name)
        self.accelerator.wait_for_everyone()
        _locate_best(self.state, run)

    def _save_rng_state(self, output_dir: str) -> None:
        """Each process has its own, and only the first has the folder."""
        if self.args.world_size == 1:
            return super()._save_rng_state(output_dir)
        with TemporaryDirectory(prefix="atom-hf-") as scratch:
            super()._save_rng_state(scratch)
            (file,) = Path(scratch).iterdir()
            states = hosts.gather((file.name, file.read_bytes()))
        for name, content in states if self.args.should_save else ():
            Path(output_dir, name).write_bytes(content)

    def resume(self, checkpoint: Path | None) -> None:
        """Trains from the checkpoint, if there is one."""

        def is_news(record: logging.LogRecord) -> bool:
            return not any(note in record.getMessage() for note in EXPECTED_ON_RESUMING)

        with ExitStack() as stack, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`broadcast_buffers`")  # accelerate has no other way
            for module in ("trainer", "trainer_utils", "trainer_pt_utils"):
                (source := logging.getLogger(f"transformers.{module}")).addFilter(is_news)
                stack.callback(source.removeFilter, is_news)
            self.train(resume_from_checkpoint=checkpoint and str(checkpoint))

    def _issue_warnings_after_load(self, load_result: _IncompatibleKeys) -> None:
        if self.model.config.tie_word_embeddings:  # so the head is saved as the embedding
            missing = [name for name in load_result.missing_keys if name != "lm_head.weight"]
            load_result = load_result._replace(missing_keys=missing)
        super()._issue_warnings_after_load(load_result)

    def _load_scaler(self, checkpoint: str | None) -> None:
        if self.accelerator.scaler is not None:  # a run begun in fp16 may go on without it
            super()._load_scaler(checkpoint)


def _locate_best(state: TrainerState, run: Path) -> None:
    """The state names the best checkpoint by the path where it was written."""
    best = run / f"checkpoint-{state.best_global_step}"
    state.best_model_checkpoint = str(best) if hosts.from_first(best.exists) else None


class Checkpointer(TrainerCallback):
    """Saves on a timer and on a signal, removes old checkpoints, and stops a run that diverges."""

    def __init__(self, keep: int, timed: bool) -> None:
        self.began = time.monotonic()
        self.keep, self.timed = keep, timed
        self.signal = 0  # the one that this process received
        self.stop_with = 0  # the one that all processes act on
        self.saved_at = time.monotonic()

    def _extension_step(self, args: TrainingArguments, state: TrainerState) -> int | None:
        """The last step at the full rate, from which a longer run could go on."""
        decay_steps = args.lr_scheduler_kwargs.get("num_decay_steps")
        return state.max_steps - decay_steps if decay_steps and self.keep != 1 else None

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        def ask_to_stop(number: int, frame: FrameType | None) -> None:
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

    def on_train_begin(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        **unused: object,
    ) -> None:
        _locate_best(state, Path(args.output_dir))
        state.compute_steps(args, args.max_steps)  # or a checkpoint's intervals would hold

    def on_step_end(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        **unused: object,
    ) -> None:
        patience = SECONDS_BETWEEN_SAVES
        if state.global_step == state.max_steps:
            patience = min(patience, SECONDS_AT_RISK)
        due = self.timed and time.monotonic() - self.saved_at > patience
        if self.timed and state.global_step == self._extension_step(args, state):
            due |= time.monotonic() - self.began > SECONDS_WORTH_KEEPING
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
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, float],
        **unused: object,
    ) -> None:
        # Under fp16 an infinite gradient is routine: the scaler skips that step.
        for name in ("loss",) if args.fp16 else ("loss", "grad_norm"):
            if not math.isfinite(logs.get(name, 0)):
                raise AtomError(
                    f"The {name} is {logs[name]} at step {state.global_step}, so the run stopped "
                    "and kept its earlier checkpoints. Try a lower --learning_rate."
                )

    def on_save(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        **unused: object,
    ) -> None:
        if args.should_save and self.keep > 0:
            folders = checkpoint_folders(Path(args.output_dir))
            reached = [path for path in folders if step_of(path) <= state.global_step]
            spared = state.best_global_step, self._extension_step(args, state)
            for old in reached[: -self.keep]:
                if step_of(old) not in spared:
                    remove_checkpoint(old)
        self.saved_at = time.monotonic()
