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

from atom_hf.training.data.corpus import Data
from atom_hf.training.inputs import Inputs
from atom_hf.training.models import SHAPES
from atom_hf.training.plan import Plan
from atom_hf.training.run_folder import FORMAT
from atom_hf.training.settings import Settings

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


def resolved_recipe(settings: Settings, plan: Plan, inputs: Inputs) -> dict[str, Any]:
    """Every setting as it was settled, in the form of a recipe."""
    recipe: dict[str, Any] = {"task": settings.task}
    for name in ("model", "shape", "tokenizer"):
        place = getattr(settings, name)
        is_path = place and place not in SHAPES and Path(place).expanduser().exists()
        recipe[name] = str(Path(place).expanduser().absolute()) if is_path else place
    recipe |= {
        "tokenizer_data": [source.describe() for source in inputs.sources.tokenizer],
        "tokenizer_documents": settings.tokenizer_documents,
        "special_tokens": settings.special_tokens,
        "data": [source.describe() for source in inputs.sources.train],
        "eval_data": [source.describe() for source in inputs.sources.validation],
        "eval_tokens": plan.eval_tokens,
        "sequence_length": inputs.length,
        "batch_size": plan.batch_size,
        "optimizer": plan.optimizer,
        "moments": "bf16" if plan.lean_moments else settings.moments,
        "embedding_learning_rate": plan.embedding_learning_rate,
        "word_weight": settings.word_weight,
        "lora_rank": settings.lora_rank,
        "lora_alpha": settings.lora_scale,
        "license": settings.license,
    }
    for item in dataclasses.fields(TrainingArguments):
        unused = item.name in LEFT_OUT or (item.name == "optim" and plan.optimizer == "muon")
        unused |= item.name in FITTED and item.name not in settings.trainer
        if not unused and (item.name in plan.trainer or item.name in DECISIVE):
            recipe[item.name] = _plain(plan.trainer.get(item.name, item.default))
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


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.value if isinstance(value, enum.Enum) else value
