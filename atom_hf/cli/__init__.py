"""The `atom-hf` command."""

import argparse
import gc
import sys
import time
from collections.abc import Sequence
from functools import cache

import psutil

from atom_hf.cli import (
    annotate,
    convert,
    evaluate,
    export,
    generate,
    playground,
    story,
    tokenizer,
    train,
    upload,
)
from atom_hf.cli.console import log_to_console, plain_errors
from atom_hf.cli.options import note_repeats
from atom_hf.validation import unknown_flag


def main(arguments: Sequence[str] | None = None) -> None:
    _freeze_imports()
    log_to_console()
    began = time.monotonic()
    if arguments is None:  # so this process is the command, and its imports count too
        arguments, began = sys.argv[1:], began - (time.time() - psutil.Process().create_time())
    with plain_errors():
        for task in train.SUMMARIES:
            if arguments and arguments[0] == task:
                return train.run(task, arguments[1:], began)
        options, unknown = _parser().parse_known_args(arguments)
        if unknown:
            raise unknown_flag(unknown[0], options.parser._option_string_actions)
        note_repeats(options.parser, arguments)
        options.run(options)


@cache
def _freeze_imports() -> None:
    gc.freeze()  # they stay to the end, so no collection need go through them


def _parser() -> argparse.ArgumentParser:
    summary = "Train, run and publish tiny language models."
    parser = argparse.ArgumentParser("atom-hf", description=summary)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (story, generate, playground):
        command.add_to(commands)
    for name, summary in train.SUMMARIES.items():
        commands.add_parser(name, help=summary)
    for command in (tokenizer, annotate, evaluate, convert, export, upload):
        command.add_to(commands)
    return parser
