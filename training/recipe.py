"""Recipes: YAML files of settings, which flags and keywords override."""

from collections.abc import Mapping
from pathlib import Path

import yaml

from atom_hf.data.sources import Source
from atom_hf.modeling.errors import AtomError
from atom_hf.training.config import LENGTHS, ShapeConfig, Task, TrainingConfig
from atom_hf.validation import validated

RECIPES = Path(__file__).parent / "recipes"
Settings = dict[str, object]

# Ways to say one thing: giving any of them replaces all that the recipe gave.
ALTERNATIVES = [{"model", "shape"}, {*LENGTHS, "timed_lengths"}, {"bf16", "fp16"}]
# Giving the key also drops these, which the recipe chose to suit its own value.
DEPENDANTS = {
    "data": {"eval_data", "tokenizer_data"},
    "model": {"tokenizer", "license", *ShapeConfig.model_fields},
    "shape": set(ShapeConfig.model_fields),
    "lr_scheduler_type": {"lr_scheduler_kwargs", "timed_lengths"},
    "lr_scheduler_kwargs": {"timed_lengths"},
}
# A recipe of format 1 may name these. They said how a run was computed, not what it learnt.
RETIRED = {"moments", "fsdp", "fsdp_config", "use_liger_kernel", "save_on_each_node"}


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def make_config(
    task: Task, recipe: str | Path | None, settings: Mapping[str, object]
) -> TrainingConfig:
    base = _read_recipe(str(recipe), task) if recipe else {}
    overrides = _given(settings)
    merged = _override(base, overrides)
    if overrides.keys() & ShapeConfig.model_fields.keys() and "model" not in overrides:
        merged.pop("model", None)
    if {"per_device_train_batch_size", "gradient_accumulation_steps"} <= overrides.keys():
        merged["batch_size"] = overrides.get("batch_size")  # the two set it, as in the Trainer
    config = _checked(task, merged | {"from_recipe": merged.keys() - overrides})
    budget = _checked(task, base).max_tokens
    if budget and config.max_tokens and config.data and "data" not in overrides:
        share = config.max_tokens / budget
        return config.changed(data=[_scaled(entry, share) for entry in config.data])
    return config


def _checked(task: Task, settings: Settings) -> TrainingConfig:
    return validated(TrainingConfig, settings | {"task": task})


def _given(settings: Mapping[str, object]) -> Settings:
    given = {str(name).replace("-", "_"): value for name, value in settings.items()}
    return {name: value for name, value in given.items() if value is not None}


def _override(base: Settings, changes: Settings) -> Settings:
    replaced = {name for group in ALTERNATIVES if group & changes.keys() for name in group}
    replaced |= {name for key in changes.keys() & DEPENDANTS for name in DEPENDANTS[key]}
    return {name: value for name, value in base.items() if name not in replaced} | changes


def _scaled(entry: str | Settings, share: float) -> str | Settings:
    """A mixture keeps its proportions when the run is made shorter or longer."""
    if isinstance(entry, dict) and (budget := Source.parse(entry).tokens):
        return entry | {"tokens": max(1, round(budget * share))}
    return entry


def _read_recipe(name: str, task: Task, within: tuple[Path, ...] = ()) -> Settings:
    """`within` holds the recipes that extend this one."""
    path = (within[-1].parent if within else Path()) / Path(name).expanduser()
    if name in recipe_names():
        path = RECIPES / f"{name}.yaml"
    if not path.is_file():
        known = ", ".join(recipe_names())
        raise AtomError(f"No recipe {name}. Give a YAML file, or one of {known}.")
    if path.resolve() in within:
        raise AtomError(f"The recipe {path} extends itself.")
    try:
        values = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise AtomError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(values, dict):
        raise AtomError(f"{path} must hold `setting: value` lines.")
    if (wanted := values.pop("task", task)) != task:
        raise AtomError(f"{name} is a recipe for {wanted}. Run it with `atom-hf {wanted}`.")
    values = {key: value for key, value in values.items() if key not in RETIRED}
    parent = values.pop("extends", None)
    base = _read_recipe(str(parent), task, (*within, path.resolve())) if parent else {}
    own = _given(values)
    try:
        _checked(task, own)
    except AtomError as error:
        raise AtomError(f"{path}: {error}") from error
    return _override(base, own)
