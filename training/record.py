"""What a run writes down about itself: enough to repeat it, and to know it again."""

import dataclasses
import enum
import platform
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments

from atom_hf.training.config import LENGTHS, ShapeConfig, TrainingConfig
from atom_hf.training.inputs import Inputs
from atom_hf.training.plan import Plan
from atom_hf.training.run_folder import FORMAT, RunFolder
from atom_hf.training.shapes import PRESETS

PACKAGES = ("atom-hf", "transformers", "accelerate", "tokenizers", "datasets", "peft")
SHORTCUTS = ("grow_layers", "sampled_softmax")
OFF_UNLESS_SET = ("input_noise", *SHORTCUTS)  # so an identity names them only where they are on
# The settings that change the weights. Any other may differ when a run is resumed.
DECISIVE = (
    "task",
    "sequence_length",
    "batch_size",
    "max_steps",
    "optimizer",
    "optim",
    "optim_args",
    "learning_rate",
    "embedding_learning_rate",
    "lr_scheduler_type",
    "lr_scheduler_kwargs",
    "timed_lengths",
    "warmup_steps",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "max_grad_norm",
    "label_smoothing_factor",
    "neftune_noise_alpha",
    *OFF_UNLESS_SET,
    "word_weight",
    "lora_rank",
    "lora_alpha",
    "seed",
    "data_seed",
    "dataloader_drop_last",
)
# The identity's entries that an extended run changes.
LENGTH = ("time", "max_steps", "timed_lengths", "lr_scheduler_kwargs")
# What the plan chooses by the run's length or the machine, and so chooses only once.
PLANNED = (
    "batch_size",
    "warmup_steps",
    "eval_steps",
    "eval_tokens",
    *SHORTCUTS,
    *ShapeConfig.model_fields,
)
# A secret, and what belongs to one machine or one launch.
LEFT_OUT = ("hub_token", "output_dir", "local_rank", "use_cpu", "gradient_accumulation_steps")
# Kept only if they were asked for, so that another machine chooses them anew.
FITTED = ("bf16", "fp16", "torch_compile", "per_device_train_batch_size")


def resolved_recipe(config: TrainingConfig, plan: Plan, inputs: Inputs) -> dict[str, Any]:
    """Every setting as it was settled, in the form of a recipe."""
    recipe: dict[str, Any] = {"task": config.task}
    for name in ("model", "shape", "tokenizer"):
        place = getattr(config, name)
        is_path = place and place not in PRESETS and Path(place).expanduser().exists()
        recipe[name] = str(Path(place).expanduser().absolute()) if is_path else place
    if config.model_was_loaded:
        recipe["model"] = "(a model in memory)"
    # A named shape stands as it was given. Any other is spelled out.
    sizes = config if config.shape else inputs.start.shape or config
    recipe |= sizes.model_dump(include=set(ShapeConfig.model_fields))
    recipe |= {
        "tokenizer_data": [source.describe() for source in inputs.sources.tokenizer],
        "tokenizer_documents": config.tokenizer_documents,
        "special_tokens": config.special_tokens,
        "data": [source.describe() for source in inputs.sources.train],
        "eval_data": [source.describe() for source in inputs.sources.validation],
        "eval_tokens": plan.eval_tokens,
        "sequence_length": inputs.length,
        "batch_size": plan.batch_size,
        "optimizer": plan.config.optimizer,
        "embedding_learning_rate": plan.config.embedding_learning_rate,
        "timed_lengths": [list(item) for item in config.timed_lengths or ()],
        **{name: getattr(plan.config, name) for name in OFF_UNLESS_SET},
        "word_weight": config.word_weight,
        "lora_rank": config.lora_rank,
        "lora_alpha": config.lora_scale,
        "license": config.license,
    }
    arguments = plan.config.training_arguments()
    unused = {*LEFT_OUT, *(name for name in FITTED if getattr(config, name) is None)}
    if plan.config.optimizer == "muon":
        unused.add("optim")
    for item in dataclasses.fields(TrainingArguments):
        if item.name not in unused and (item.name in arguments or item.name in DECISIVE):
            recipe[item.name] = _plain(arguments.get(item.name, item.default))
    if "num_decay_steps" in (schedule := recipe["lr_scheduler_kwargs"]):
        # As a share, which still fits when the recipe is run shorter or longer.
        share = schedule["num_decay_steps"] / plan.steps
        recipe["lr_scheduler_kwargs"] = schedule | {"num_decay_steps": share}
    return {name: value for name, value in recipe.items() if value not in (None, [], {})}


def new_record(
    config: TrainingConfig, recipe: dict[str, Any], inputs: Inputs, facts: dict[str, Any]
) -> dict[str, Any]:
    identity = {name: recipe[name] for name in DECISIVE if name in recipe}
    for name in OFF_UNLESS_SET:
        if not identity.get(name):
            identity.pop(name, None)
    if config.time:
        identity["time"] = config.time
    data, identity["starting model"] = inputs.data, inputs.start.fingerprint[:16]
    identity["data"] = [
        f"{item['fingerprint'][:16]} ({item['counts']['tokens']} tokens)" for item in data.reports
    ]
    return {
        "format": FORMAT,
        "finished": False,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        **facts,
        "versions": {"python": platform.python_version()}
        | {name: version(name) for name in PACKAGES}
        | {"torch": str(torch.__version__)},  # which also names its CUDA build
        "data": data.reports,
        "planned": {
            name: recipe[name]
            for name in PLANNED
            if name in recipe and getattr(config, name) is None
        },
        "identity": identity,
    }


def as_planned_before(config: TrainingConfig, earlier: RunFolder) -> TrainingConfig:
    """With the choices that were made for an earlier run, where this command leaves them open."""
    record = earlier.record()
    if record["format"] == 1:  # which had fixed defaults, and no regularisation
        if config.task == "pretrain" and not any(getattr(config, name) for name in LENGTHS):
            config = config.changed(num_train_epochs=1)
        recipe = earlier.recipe()
        if not config.per_device_train_batch_size:
            config = config.with_defaults(batch_size=recipe.get("batch_size"))
        if not config.model and recipe.get("optimizer") == "muon":
            config = config.with_defaults(
                learning_rate=0.01, embedding_learning_rate=0.003, adam_beta1=0.9
            )
        return config.with_defaults(
            shape=None if config.model else "mini",
            weight_decay=recipe.get("weight_decay"),
            load_best_model_at_end=False,
            **dict.fromkeys(OFF_UNLESS_SET, 0),
        )
    decided = {*ShapeConfig.model_fields} if config.shape or config.model else set()
    if config.per_device_train_batch_size:
        decided.add("batch_size")
    planned = record.get("planned", {})
    return config.with_defaults(**{name: planned[name] for name in planned.keys() - decided})


def extends(new: dict[str, Any], old: dict[str, Any]) -> bool:
    """Whether a record is of the same run as a finished one, but longer."""
    ours, theirs = new["identity"], old["identity"]
    if old["format"] == 1 or not old["finished"] or ours == theirs:
        return False
    if any(ours.get(name) != theirs.get(name) for name in (ours | theirs).keys() - LENGTH):
        return False
    if "time" in ours and "time" in theirs:
        return bool(ours["time"] > theirs["time"])
    return bool(new["steps"] > old["steps"])


def _plain(value: object) -> object:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.value if isinstance(value, enum.Enum) else value
