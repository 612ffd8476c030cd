"""What a run was asked to do: a recipe, overridden by flags."""

import argparse
import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import yaml
from transformers import HfArgumentParser, TrainingArguments

from atom_hf.data.sources import Source
from atom_hf.modeling.errors import AtomError
from atom_hf.validation import count, unknown_flag

RECIPES = Path(__file__).parent / "recipes"

# Ways to say one thing: giving any of them replaces all that the recipe gave.
ALTERNATIVES = [
    {"model", "shape"},
    {"max_tokens", "max_steps", "num_train_epochs"},
    {"bf16", "fp16"},
]
# Giving the key also drops these, which the recipe chose to suit its own value.
DEPENDANTS = {
    "data": {"eval_data", "tokenizer_data"},
    "model": {"tokenizer", "license"},
    "lr_scheduler_type": {"lr_scheduler_kwargs"},
}
UNSUPPORTED = {
    "auto_find_batch_size": "lower --per_device_train_batch_size; the batch size stays as it is",
    "batch_eval_metrics": "validation measures only the loss",
    "deepspeed": "use FSDP for a model that one device cannot hold",
    "enable_jit_checkpoint": "SIGTERM already saves a checkpoint",
    "ignore_data_skip": "a resumed run would see some data twice",
    "push_to_hub": "it would publish the whole run folder; upload the finished model instead",
    "resume_from_checkpoint": "run the same command again, and it resumes by itself",
    "save_only_model": "such a checkpoint cannot be resumed",
    "train_sampling_strategy": "batches hold no padding, so the order is always a seeded shuffle",
}


def _entry(text: str) -> Any:
    try:
        return yaml.safe_load(text) if text.startswith("{") else text
    except yaml.YAMLError as error:
        raise ValueError(text) from error


def _flag(help: str, default: Any = None, **argument: Any) -> Any:
    return field(default=default, metadata={"help": help, **argument})


@dataclass(frozen=True)
class Settings:
    task: str
    trainer: dict[str, Any]  # the `TrainingArguments` that were given
    flags: frozenset[str]  # the names that came from the command line
    revisions: dict[str, str] = field(default_factory=dict)  # for hub data sets that name none

    model: str | None = _flag("start from these weights: a folder, a repo id or atom-mini")
    shape: str | None = _flag("start from scratch: mini, horizon, atom or a config.json")
    tokenizer: str | None = _flag(
        "a folder, repo id or tokenizer.json; from scratch, one is trained"
    )
    tokenizer_data: list[Any] | None = _flag(
        "text for a new tokenizer (default: --data)", type=_entry, nargs="+", action="extend"
    )
    tokenizer_documents: int | None = _flag("how many documents a new tokenizer sees", type=count)
    special_tokens: list[str] | None = _flag(
        "special tokens of a new tokenizer", nargs="+", action="extend"
    )
    data: list[Any] | None = _flag(
        "files, folders, globs or hub data sets", type=_entry, nargs="+", action="extend"
    )
    eval_data: list[Any] | None = _flag(
        "validation data (default: 5%% held out)", type=_entry, nargs="+", action="extend"
    )
    text_column: str | None = _flag("the column that holds the text")
    prompt_column: list[str] | None = _flag(
        "the column(s) that hold the prompt", nargs="+", action="extend"
    )
    response_column: str | None = _flag("the column that holds the response")
    sample_by: str | None = _flag(
        "what a document is in a text file", choices=["file", "paragraph", "line"]
    )
    encoding: str | None = _flag("the encoding of text files (default: utf-8)")
    exclude: list[str] | None = _flag(
        "leave out training documents that hold this text", nargs="+", action="extend"
    )
    dataset_config: str | None = _flag("the configuration of a hub data set")
    dataset_split: str | None = _flag("the split of a hub data set to train on (default: train)")
    dataset_revision: str | None = _flag("the branch, tag or commit of a hub data set")
    streaming: bool = _flag("read hub data without downloading it all", False, action="store_true")
    max_tokens: int | None = _flag("how many tokens to train on, such as 20M", type=count)
    eval_tokens: int | None = _flag("the most tokens to validate on", type=count)
    sequence_length: int | None = _flag("tokens per window, or the longest example", type=count)
    batch_size: int | None = _flag("sequences per optimizer step, over all processes", type=count)
    optimizer: str | None = _flag("default: muon from scratch", choices=["muon", "adamw"])
    moments: str | None = _flag("how adamw stores its state", choices=["fp32", "bf16"])
    embedding_learning_rate: float | None = _flag("with muon, AdamW's rate", type=float)
    word_weight: int | None = _flag(
        "a requested word's first use counts this many times", type=count
    )
    lora_rank: int | None = _flag("train a LoRA adapter of this rank", type=count)
    lora_alpha: float | None = _flag("LoRA's scale (default: twice the rank)", type=float)
    license: str | None = _flag("for the model card, such as apache-2.0 (default: unknown)")
    threads: int | None = _flag("CPU threads per process (default: all cores)", type=count)
    preview: bool = _flag("show a few examples and train nothing", False, action="store_true")
    overwrite: bool = _flag("replace the run in --output_dir", False, action="store_true")

    @property
    def lora_scale(self) -> float | None:
        return self.lora_rank and (self.lora_alpha or 2.0 * self.lora_rank)

    def sources(self, entries: Sequence[Any] | None, training: bool = True) -> list[Source]:
        defaults = {
            "text_column": self.text_column,
            "prompt_column": self.prompt_column,
            "response_column": self.response_column,
            "sample_by": self.sample_by,
            "encoding": self.encoding,
            "config": self.dataset_config,
            "revision": self.dataset_revision,
            "streaming": self.streaming or None,
            "split": self.dataset_split if training else None,
            "exclude": self.exclude if training else None,
        }
        sources = [Source.parse(entry, **defaults) for entry in entries or ()]
        return [
            dataclasses.replace(source, revision=source.revision or self.revisions.get(source.path))
            for source in sources
        ]


OWN = {item.name: item.metadata for item in dataclasses.fields(Settings) if item.metadata}


class _Parser(HfArgumentParser):
    """Returns only what was given, and raises instead of printing a usage text of many screens."""

    def __init__(self, task: str) -> None:
        super().__init__(
            TrainingArguments,
            prog=f"atom-hf {task}",
            usage="%(prog)s [--recipe NAME] [--model M | --shape S] [--data D ...] [flags]",
            allow_abbrev=False,
            formatter_class=argparse.HelpFormatter,
        )
        own = self.add_argument_group("atom-hf")
        own.add_argument("--recipe", help=f"a YAML file, or one of {', '.join(recipe_names())}")
        for name, argument in OWN.items():
            spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
            own.add_argument(*spellings, **argument)
        self._action_groups.insert(0, self._action_groups.pop())
        for action in self._actions:
            action.default = argparse.SUPPRESS

    def error(self, message: str) -> NoReturn:
        raise AtomError(f"{message}.")

    def read(self, arguments: Sequence[str]) -> dict[str, Any]:
        given, unknown = self.parse_known_args(arguments)
        if unknown:
            raise unknown_flag(unknown[0], self._option_string_actions)
        return dict(vars(given))


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def parse_settings(task: str, arguments: Sequence[str]) -> Settings:
    parser = _Parser(task)
    flags = parser.read(arguments)
    recipe = _read_recipe(flags.pop("recipe"), task, parser) if "recipe" in flags else {}
    given = _override(recipe, flags)
    if {"per_device_train_batch_size", "gradient_accumulation_steps"} <= flags.keys() and (
        "batch_size" not in flags
    ):
        given.pop("batch_size", None)
    if "data" not in flags and flags.get("max_tokens") and recipe.get("max_tokens"):
        share = flags["max_tokens"] / recipe["max_tokens"]
        given["data"] = [_scaled(entry, share) for entry in given.get("data", ())]
    if given.keys() >= {"model", "shape"}:
        raise AtomError("Give --model (start from weights) or --shape (from scratch), not both.")
    if len(budgets := sorted(given.keys() & ALTERNATIVES[1])) > 1:
        raise AtomError(f"--{budgets[0]} and --{budgets[1]} both set the run's length. Give one.")
    for name, reason in UNSUPPORTED.items():
        if given.get(name) not in (None, False, "random"):
            raise AtomError(f"--{name} is not supported: {reason}.")
    for name in ("seed", "data_seed"):
        if not 0 <= given.get(name, 0) < 2**32:
            raise AtomError(f"--{name} must be from 0 to {2**32 - 1}.")
    own = {name: given.pop(name) for name in given.keys() & OWN}
    return Settings(task, given, frozenset(flags), **own)


def _override(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    replaced = {name for group in ALTERNATIVES if group & changes.keys() for name in group}
    replaced |= {name for key in changes.keys() & DEPENDANTS for name in DEPENDANTS[key]}
    return {name: value for name, value in base.items() if name not in replaced} | changes


def _scaled(entry: Any, share: float) -> Any:
    """A mixture keeps its proportions when the run is made shorter or longer."""
    budget = Source.parse(entry).tokens
    return entry | {"tokens": max(1, round(budget * share))} if budget else entry


def _read_recipe(
    name: str, task: str, parser: _Parser, within: tuple[Path, ...] = ()
) -> dict[str, Any]:
    path = (within[-1].parent if within else Path()) / Path(name).expanduser()
    if name in recipe_names():
        path = RECIPES / f"{name}.yaml"
    if not path.is_file():
        raise AtomError(
            f"No recipe {name}. Give a YAML file, or one of {', '.join(recipe_names())}."
        )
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
    parent = values.pop("extends", None)
    base = _read_recipe(str(parent), task, parser, (*within, path.resolve())) if parent else {}
    # Through the same parser as flags, so that both are checked and converted alike.
    arguments = [word for key, value in values.items() for word in _as_flag(key, value)]
    try:
        return _override(base, parser.read(arguments))
    except AtomError as error:
        raise AtomError(f"{path}: {error}") from error


def _as_flag(name: str, value: Any) -> list[str]:
    if name in OWN and OWN[name].get("action") == "store_true" and isinstance(value, bool):
        return [f"--{name}"] * value
    if value is False and name.endswith("_strategy"):
        value = "no"  # which YAML reads as false
    items = [] if value is None else value if isinstance(value, list) else [value]
    words = [json.dumps(item) if isinstance(item, dict) else str(item) for item in items]
    return [f"--{name}", *words] if words else []
