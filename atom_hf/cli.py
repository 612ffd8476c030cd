"""The `atom-hf` command."""

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from atom_hf.console import note, plain_errors
from atom_hf.files import new_folder
from atom_hf.formats.convert import convert
from atom_hf.loading import BUNDLED, load
from atom_hf.modeling.generation import stream_text
from atom_hf.modeling.sampling import Sampling
from atom_hf.training.data.bpe import train_tokenizer
from atom_hf.training.data.sources import Source, count

TRAINING = {
    "pretrain": "train on plain text, from scratch or from weights",
    "sft": "fine-tune on prompts and responses",
}


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    with plain_errors():
        if arguments and arguments[0] in TRAINING:
            from atom_hf.training.harness import train  # the Trainer is slow to import

            train(arguments[0], arguments[1:])
        else:
            options = _parser().parse_args(arguments)
            options.run(options)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("atom-hf", description="Train and run tiny language models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("generate", help="continue a text", allow_abbrev=False)
    command.set_defaults(run=_generate)
    command.add_argument("prompt", nargs="?", default="")
    command.add_argument("--model", default=BUNDLED, help="a folder or repo id")
    for setting in dataclasses.fields(Sampling):
        command.add_argument(f"--{setting.name}", type=type(setting.default))
    command.add_argument("--seed", type=int)
    command.add_argument("--stop", action="append", help="end before this text; may be repeated")

    for name, summary in TRAINING.items():
        commands.add_parser(name, help=summary)

    command = commands.add_parser("tokenizer", help="train a BPE tokenizer", allow_abbrev=False)
    command.set_defaults(run=_tokenizer)
    command.add_argument("--data", nargs="+", required=True)
    command.add_argument("--output_dir", type=Path, required=True)
    command.add_argument("--vocab_size", type=count, default=8192)
    command.add_argument("--special_tokens", nargs="+")
    command.add_argument("--documents", type=count, help="how many to learn from (100,000)")
    command.add_argument("--text_column")
    command.add_argument("--encoding")

    summary = "write a standard folder, merging a LoRA adapter"
    command = commands.add_parser("convert", help=summary, allow_abbrev=False)
    command.set_defaults(run=_convert)
    command.add_argument("source")
    command.add_argument("output", type=Path)
    command.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    return parser


def _generate(options: argparse.Namespace) -> None:
    model, tokenizer = load(options.model)
    model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    names = [setting.name for setting in dataclasses.fields(Sampling)] + ["seed", "stop"]
    pieces = stream_text(
        model, tokenizer, options.prompt, **{n: getattr(options, n) for n in names}
    )
    print(options.prompt, end="")
    for piece in pieces:
        print(piece, end="", flush=True)
    print()


def _tokenizer(options: argparse.Namespace) -> None:
    reading = {"text_column": options.text_column, "encoding": options.encoding, "streaming": True}
    sources = [Source(path, **reading).pinned() for path in options.data]
    with new_folder(options.output_dir) as staging:
        tokenizer = train_tokenizer(
            sources, options.vocab_size, options.special_tokens, options.documents
        )
        tokenizer.save_pretrained(staging)
    note(f"Saved a tokenizer of {len(tokenizer):,} tokens to {options.output_dir}.")


def _convert(options: argparse.Namespace) -> None:
    convert(options.source, options.output, options.dtype)
    note(f"Saved the model to {options.output}.")
