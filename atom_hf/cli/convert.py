"""`atom-hf convert`."""

import logging
from argparse import Namespace
from pathlib import Path

import atom_hf
from atom_hf.cli.options import Commands, add_command
from atom_hf.formats.options import ASSUMED, CHOICES, LAYOUT_OPTIONS, PRECISIONS

logger = logging.getLogger(__name__)


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "convert", "write any layout as a standard folder", _convert)
    parser.add_argument("source", help="a folder or repo id; a LoRA adapter is merged")
    parser.add_argument("output", type=Path)
    parser.add_argument("--dtype", choices=PRECISIONS, default="float32")
    summary = "run the source's own model code, and compare logits with it"
    parser.add_argument("--trust_remote_code", action="store_true", help=summary)
    for name, choices in CHOICES.items():
        parser.add_argument(f"--{name}", choices=choices, help="default: found by scoring")
    for name, value in ASSUMED.items():
        parser.add_argument(f"--{name}", type=float, help=f"default: the source's, or {value:g}")


def _convert(options: Namespace) -> None:
    names = ("dtype", "trust_remote_code", *LAYOUT_OPTIONS)
    keywords = {name: getattr(options, name) for name in names}
    result = atom_hf.convert(options.source, options.output, **keywords)
    logger.info(f"Saved the model to {result.path}.")
