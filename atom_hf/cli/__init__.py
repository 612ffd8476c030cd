"""The `atom-hf` command."""

import argparse
import gc
import sys
from collections.abc import Sequence
from functools import cache

from atom_hf.cli import (
    annotate,
    convert,
    evaluate,
    export,
    generate,
    playground,
    story,
    tokenizer,
    upload,
)
from atom_hf.cli.console import log_to_console, plain_errors
from atom_hf.validation import unknown_flag

TRAINING = {
    "pretrain": "train on plain text, from scratch or from weights",
    "sft": "fine-tune on prompts and responses",
}


def main(arguments: Sequence[str] | None = None) -> None:
    _freeze_imports()
    log_to_console()
    arguments = sys.argv[1:] if arguments is None else arguments
    with plain_errors():
        if arguments and arguments[0] in TRAINING:
            _train(arguments[0], arguments[1:])
        else:
            options, unknown = _parser().parse_known_args(arguments)
            if unknown:
                raise unknown_flag(unknown[0], options.flags)
            options.run(options)


def _train(task: str, arguments: Sequence[str]) -> None:
    # The Trainer is slow to import.
    from atom_hf.training.checkpoints import Interrupted
    from atom_hf.training.harness import train
    from atom_hf.training.inputs import preview_inputs, with_default_inputs
    from atom_hf.training.settings import parse_settings

    settings = parse_settings(task, arguments)
    if settings.preview:
        print(preview_inputs(with_default_inputs(settings)))
        return
    try:
        run = train(settings)
    except Interrupted as stop:
        sys.exit(128 + stop.signal_number)
    if run.sample is not None:
        print("A sample:", file=sys.stderr)
        print(run.sample)


@cache
def _freeze_imports() -> None:
    gc.freeze()  # they stay to the end, so no collection need go through them


def _parser() -> argparse.ArgumentParser:
    summary = "Train, run and publish tiny language models."
    parser = argparse.ArgumentParser("atom-hf", description=summary)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (story, generate, playground):
        command.add_to(commands)
    for name, summary in TRAINING.items():
        commands.add_parser(name, help=summary)
    for command in (tokenizer, annotate, evaluate, convert, export, upload):
        command.add_to(commands)
    return parser
