"""`atom-hf pretrain` and `atom-hf sft`."""

import ast
import logging
import shlex
import subprocess
import sys
from argparse import SUPPRESS, ArgumentParser, HelpFormatter
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from textwrap import wrap
from typing import NoReturn

from atom_hf import prompt_formats
from atom_hf.cli.options import add_fields, note_repeats
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.strict_loading import read_json
from atom_hf.training.config import GROUPS, ShapeConfig, Task, TrainerConfig
from atom_hf.training.recipe import make_config, recipe_names
from atom_hf.validation import unknown_flag

logger = logging.getLogger(__name__)

EXAMPLES = {
    "pretrain": "--data my-text/ --time 10m --output_dir runs/base",
    "sft": "--model runs/base --data faq.csv --prompt_column Q --response_column A",
}
# Left out of a command's help, since they serve the other one.
FOR_THE_OTHER = {
    "pretrain": {"prompt_column", "response_column", "word_weight"},
    "sft": {
        "text_column",
        "sample_by",
        "tokenizer_data",
        "tokenizer_documents",
        "special_tokens",
        "input_noise",
        "grow_layers",
        "sampled_softmax",
        *ShapeConfig.model_fields,
    },
}
INDENT, WIDTH = 34, 100  # of the help's descriptions and lines


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise AtomError(f"{message}.")


def run(task: Task, summary: str, arguments: Sequence[str], began: float) -> None:
    """`began` is when the command did, on the monotonic clock."""
    if {"-h", "--help"} & set(arguments):
        return print(_help(task, summary))
    recipe, settings = parse_flags(task, arguments)
    config = make_config(task, recipe, settings)

    # The Trainer is slow to import.
    from atom_hf.hardware import tune_process
    from atom_hf.training.checkpoints import Interrupted
    from atom_hf.training.harness import train

    tune_process()
    try:
        result = train(config, began=began)
    except Interrupted as stop:
        sys.exit(128 + stop.signal_number)
    if config.preview or config.dry_run:
        print(result.sample)
    elif result.sample is not None:
        print("A sample:", file=sys.stderr)
        print(result.sample, flush=True)
        # cmd.exe takes single quotes as part of a word.
        join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
        logger.info(f"Next: atom-hf {join(_next_command(result.output_dir))}")


def _next_command(run: Path) -> list[str]:
    model = ("--model", str(run))
    trained_as = read_json(run / "tokenizer_config.json").get(prompt_formats.KEY)
    if trained_as == "story":
        return ["story", *model, "--words", "lantern,brave,river"]
    if trained_as == "raw":
        return ["generate", *model, "Your first words"]
    if trained_as == "prompt":
        return ["generate", *model, "Your prompt"]
    return ["chat", *model]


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
    if theirs := _declared_trainer_flags():
        for word in arguments:
            if word.startswith("--") and word.partition("=")[0] not in theirs:
                raise unknown_flag(word, [*ours, *theirs])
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


def _declared_trainer_flags() -> list[str]:
    """Read from the source of `TrainingArguments`, so that a typo need not wait for torch."""
    package = find_spec("transformers")
    file = Path(str(package and package.origin)).with_name("training_args.py")
    classes = ast.parse(file.read_bytes()).body if file.is_file() else []
    names = [
        ast.unparse(line.target)
        for node in classes
        if isinstance(node, ast.ClassDef) and node.name == "TrainingArguments"
        for line in node.body
        if isinstance(line, ast.AnnAssign)
    ]
    if not names:
        return []
    flags = [f"--{prefix}{name}" for name in names for prefix in ("", "no_")]
    return [*flags, *(flag.replace("_", "-") for flag in flags), "--help_trainer"]


def _help(task: Task, summary: str) -> str:
    lines = [f"atom-hf {task}: {summary}", "", f"  atom-hf {task} {EXAMPLES[task]}", ""]
    for group in GROUPS:
        fields = [item for item in group.model_fields.items() if item[0] not in FOR_THE_OTHER[task]]
        lines += [f"{group.__doc__}:"] if fields else []
        for description, alike in groupby(fields, lambda item: item[1].description):
            flags = ", ".join(f"--{name}" for name, _ in alike)
            lines += wrap(
                f"{flags:{INDENT}}  {description}",
                WIDTH,
                initial_indent="  ",
                subsequent_indent="  ",
            )
    recipes = ", ".join(name for name in recipe_names() if ("sft" in name) == (task == "sft"))
    lines += [
        "",
        f"--recipe takes settings from a YAML file, or from {recipes}.",
        "The flags of transformers' TrainingArguments work too: --help_trainer lists them.",
    ]
    return "\n".join(lines)
