"""Flags that several commands share."""

import dataclasses
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

import torch

from atom_hf.data.sources import Source
from atom_hf.formats.adapters import merge_adapter
from atom_hf.formats.configs import BUNDLED
from atom_hf.loading import load
from atom_hf.modeling.sampling import Sampling


def add_command(
    commands: Any, name: str, summary: str, run: Callable[[Namespace], None]
) -> ArgumentParser:
    parser: ArgumentParser = commands.add_parser(
        name, help=summary, description=summary, allow_abbrev=False
    )
    parser.set_defaults(run=run, flags=parser._option_string_actions)
    return parser


def add_model(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--model", default=BUNDLED, help=f"a folder or repo id (default: {BUNDLED})"
    )


def open_model(source: str) -> tuple[Any, Any]:
    """On the best device, with any adapter merged so that the CPU engine can run it."""
    model, tokenizer = load(source)
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    return merge_adapter(model).to(device), tokenizer


def add_sampling(parser: ArgumentParser) -> None:
    for setting in dataclasses.fields(Sampling):
        parser.add_argument(f"--{setting.name}", type=type(setting.default))
    parser.add_argument(
        "--quantize", choices=["int8"], help="round the weights, for speed on a CPU"
    )
    parser.add_argument("--seed", type=int)


def sampling(options: Namespace) -> dict[str, Any]:
    names = [setting.name for setting in dataclasses.fields(Sampling)]
    return {name: getattr(options, name) for name in (*names, "quantize", "seed")}


def add_data(parser: ArgumentParser, **data: Any) -> None:
    parser.add_argument(
        "--data", nargs="+", action="extend", help="files, folders, globs or hub data sets", **data
    )
    parser.add_argument("--text_column")
    parser.add_argument("--encoding", help="of text files (default: utf-8)")
    parser.add_argument("--exclude", help="leave out documents that hold this text")
    parser.add_argument("--dataset_config", dest="config")
    parser.add_argument("--dataset_split", dest="split", help="of hub data sets (default: train)")


def sources(options: Namespace) -> list[Source]:
    names = ("text_column", "encoding", "exclude", "config", "split")
    reading = {name: getattr(options, name) for name in names}
    return [Source(path, **reading, streaming=True).pinned() for path in options.data]
