"""`atom_hf.pretrain` and `atom_hf.sft`."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from transformers import TrainerCallback

from atom_hf.data.in_memory import Data, as_entries
from atom_hf.model_source import ModelSource, stored_model
from atom_hf.training.config import Task
from atom_hf.training.harness import TrainingRun, train
from atom_hf.training.recipe import make_config


def pretrain(
    data: Data | None = None,
    *,
    model: ModelSource | None = None,
    recipe: str | Path | None = None,
    callbacks: Sequence[TrainerCallback] = (),
    **settings: object,
) -> TrainingRun:
    """Trains on plain text, from scratch or from `model`. Calling it again resumes the run.

    `data` is paths, hub ids, a `datasets.Dataset`, a `DataFrame`, or a list of texts or rows.
    `model` is a folder, a repo id or a (model, tokenizer) pair, which is left as it is.
    The other keywords are the flags of `atom-hf pretrain`: the fields of `TrainingConfig`.
    """
    return _train("pretrain", model, recipe, callbacks, settings | {"data": data})


def sft(
    data: Data | None = None,
    *,
    model: ModelSource | None = None,
    recipe: str | Path | None = None,
    callbacks: Sequence[TrainerCallback] = (),
    **settings: object,
) -> TrainingRun:
    """Fine-tunes on prompts and responses, with loss on the responses. See `pretrain`."""
    return _train("sft", model, recipe, callbacks, settings | {"data": data})


def _train(
    task: Task,
    model: ModelSource | None,
    recipe: str | Path | None,
    callbacks: Sequence[TrainerCallback],
    settings: dict[str, object],
) -> TrainingRun:
    for name in ("data", "eval_data", "tokenizer_data"):
        if settings.get(name) is not None:
            settings[name] = as_entries(settings[name])
    with ExitStack() as stack:
        if model is not None:
            settings["model"] = stack.enter_context(stored_model(model))
        config = make_config(task, recipe, settings)
        return train(config.changed(model_was_loaded=isinstance(model, tuple)), callbacks)
