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

from atom_hf.training.config import TrainingConfig
from atom_hf.training.data.corpus import Data
from atom_hf.training.inputs import Inputs
from atom_hf.training.models import SHAPES
from atom_hf.training.plan import Plan
from atom_hf.training.run_folder import FORMAT

PACKAGES = ("atom-hf", "transformers", "accelerate", "tokenizers", "datasets", "peft")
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
    "warmup_steps",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "max_grad_norm",
    "label_smoothing_factor",
    "neftune_noise_alpha",
    "word_weight",
    "lora_rank",
    "lora_alpha",
    "seed",
    "data_seed",
    "dataloader_drop_last",
)
# A secret, and what belongs to one machine or one launch.
LEFT_OUT = ("hub_token", "output_dir", "local_rank", "gradient_accumulation_steps")
# Kept only if they were asked for, so that another machine chooses them anew.
FITTED = ("bf16", "fp16", "torch_compile", "per_device_train_batch_size")


def resolved_recipe(config: TrainingConfig, plan: Plan, inputs: Inputs) -> dict[str, Any]:
    """Every setting as it was settled, in the form of a recipe."""
    recipe: dict[str, Any] = {"task": config.task}
    for name in ("model", "shape", "tokenizer"):
        place = getattr(config, name)
        is_path = place and place not in SHAPES and Path(place).expanduser().exists()
        recipe[name] = str(Path(place).expanduser().absolute()) if is_path else place
    if config.model_was_loaded:
        recipe["model"] = "(a model in memory)"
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
    recipe: dict[str, Any], start: str, data: Data, facts: dict[str, Any]
) -> dict[str, Any]:
    identity = {name: recipe[name] for name in DECISIVE if name in recipe}
    identity["starting model"] = start[:16]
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
        "identity": identity,
    }


def _plain(value: object) -> object:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.value if isinstance(value, enum.Enum) else value
