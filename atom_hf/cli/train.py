"""`atom-hf pretrain` and `atom-hf sft`."""

import sys
from argparse import SUPPRESS, ArgumentParser, HelpFormatter
from collections.abc import Sequence
from itertools import groupby
from typing import NoReturn

from atom_hf.cli.options import add_fields, note_repeats
from atom_hf.modeling.errors import AtomError
from atom_hf.training.config import GROUPS, Task, TrainerConfig
from atom_hf.training.recipe import make_config, recipe_names
from atom_hf.validation import unknown_flag

SUMMARIES: dict[Task, str] = {
    "pretrain": "train on plain text, from scratch or from weights",
    "sft": "fine-tune on prompts and responses",
}
EXAMPLES = {
    "pretrain": "--data my-text/ --max_tokens 5M --output_dir runs/base",
    "sft": "--model runs/base --data faq.csv --prompt_column Q --response_column A",
}
# Left out of a command's help, since they serve the other one.
FOR_THE_OTHER = {
    "pretrain": {"prompt_column", "response_column", "word_weight"},
    "sft": {"text_column", "sample_by", "tokenizer_data", "tokenizer_documents", "special_tokens"},
}
INDENT = 38  # of the descriptions in the help


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise AtomError(f"{message}.")


def run(task: Task, arguments: Sequence[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        return print(_help(task))
    recipe, settings = parse_flags(task, arguments)
    config = make_config(task, recipe, settings)

    # The Trainer is slow to import.
    from atom_hf.hardware import tune_process
    from atom_hf.training.checkpoints import Interrupted
    from atom_hf.training.harness import train

    tune_process()
    try:
        result = train(config)
    except Interrupted as stop:
        sys.exit(128 + stop.signal_number)
    if result.sample is not None:
        if not config.preview:
            print("A sample:", file=sys.stderr)
        print(result.sample)


def parse_flags(task: Task, arguments: Sequence[str]) -> tuple[str | None, dict[str, object]]:
    """Returns (the recipe, the settings that were given)."""
    parser = _Parser(add_help=False, allow_abbrev=False, argument_default=SUPPRESS)
    parser.add_argument("--recipe")
    for group in (*GROUPS, TrainerConfig):
        add_fields(parser, group)
    own, others = parser.parse_known_args(arguments)
    note_repeats(parser, arguments)
    settings = vars(own)
    if others:
        settings |= _trainer_flags(task, others, list(parser._option_string_actions))
    return settings.pop("recipe", None), settings


def _trainer_flags(task: Task, arguments: list[str], ours: list[str]) -> dict[str, object]:
    from transformers import HfArgumentParser, TrainingArguments  # slow to import

    class Parser(HfArgumentParser):
        error = _Parser.error

    usage = f"atom-hf {task} [our flags] [these flags]"
    parser = Parser(
        TrainingArguments, usage=usage, allow_abbrev=False, formatter_class=HelpFormatter
    )
    parser.add_argument("--help_trainer", action="help", help="show this list")
    for action in parser._actions:
        action.default = SUPPRESS
    given, unknown = parser.parse_known_args(arguments)
    if unknown:
        raise unknown_flag(unknown[0], [*ours, *parser._option_string_actions])
    note_repeats(parser, arguments)
    return dict(vars(given))


def _help(task: Task) -> str:
    lines = [f"atom-hf {task}: {SUMMARIES[task]}", "", f"  atom-hf {task} {EXAMPLES[task]}", ""]
    for group in GROUPS:
        lines.append(f"{group.__doc__}:")
        fields = [item for item in group.model_fields.items() if item[0] not in FOR_THE_OTHER[task]]
        for description, alike in groupby(fields, lambda item: item[1].description):
            flags = ", ".join(f"--{name}" for name, _ in alike)
            gap = f"\n{'':{INDENT}}" if len(flags) + 4 > INDENT else ""
            lines.append(f"  {flags}{gap}".ljust(INDENT) + str(description))
    recipes = ", ".join(name for name in recipe_names() if ("sft" in name) == (task == "sft"))
    lines += [
        "",
        f"--recipe takes settings from a YAML file, or from {recipes}.",
        "The flags of transformers' TrainingArguments work too: --help_trainer lists them.",
    ]
    return "\n".join(lines)
