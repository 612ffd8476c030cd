"""Flags that several commands share."""

import dataclasses
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

import torch

from atom_hf.data.sources import READING_FLAGS, Source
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


def add_data(parser: ArgumentParser, required: bool = False) -> None:
    summary = "files, folders, globs or hub data sets"
    parser.add_argument("--data", nargs="+", action="extend", required=required, help=summary)
    for name in READING_FLAGS:
        many: dict[str, Any] = {"nargs": "+", "action": "extend"}
        parser.add_argument(f"--{name}", **many if name in ("exclude", "prompt_column") else {})


def reading(options: Namespace) -> dict[str, Any]:
    return {name: getattr(options, name) for name in READING_FLAGS}


def sources(options: Namespace) -> list[Source]:
    defaults = {READING_FLAGS[name]: value for name, value in reading(options).items()}
    return [Source.parse(path, streaming=True, **defaults).locate() for path in options.data]
