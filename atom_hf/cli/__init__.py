"""The `atom-hf` command. It imports only the module of the command that was named."""

import argparse
import atexit
import gc
import sys
import time
from collections.abc import Sequence
from importlib import import_module

from atom_hf.cli.console import log_to_console, plain_errors, use_utf8_in_pipes

# Each command's module, and its line in `--help`.
COMMANDS = {
    "story": ("story", "write a story that uses your words"),
    "generate": ("generate", "answer a prompt or each row of a file, or continue a text"),
    "chat": ("chat", "talk to a model"),
    "serve": ("serve", "serve a model through OpenAI's API"),
    "playground": ("playground", "try a model in the browser"),
    "pretrain": ("train", "train on plain text, from scratch or from weights"),
    "sft": ("train", "fine-tune on prompts and responses"),
    "tokenizer": ("tokenizer", "train a BPE tokenizer"),
    "annotate": ("annotate", "turn plain stories into SFT data"),
    "eval": ("evaluate", "measure a model"),
    "convert": ("convert", "write any layout as a standard folder"),
    "export": ("export", "write a stock Llama folder, or GGUF"),
    "upload": ("upload", "send a model to the Hugging Face hub"),
}


def main(arguments: Sequence[str] | None = None) -> None:
    began = time.monotonic()
    log_to_console()
    if arguments is None:  # so this process is the command
        arguments = sys.argv[1:]
        use_utf8_in_pipes()
        atexit.register(gc.freeze)  # the last collections would go through every import
    parser = argparse.ArgumentParser(
        "atom-hf", description="Train, run and publish tiny language models."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    if not arguments or arguments[0] not in COMMANDS:
        for name, (_, summary) in COMMANDS.items():
            commands.add_parser(name, help=summary)
        parser.parse_args(arguments[:1])  # exits, with the help or the list of commands
    from atom_hf.cli.options import parse

    module, summary = COMMANDS[arguments[0]]
    with plain_errors():
        command = import_module(f"atom_hf.cli.{module}")
        if module == "train":  # its flags include the Trainer's, which need a parser of their own
            return command.run(arguments[0], summary, arguments[1:], began)
        command.add_to(commands)
        options = parse(parser, arguments)
        options.run(options)
