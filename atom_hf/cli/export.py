"""`atom-hf export`."""

import logging
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from atom_hf.cli.options import add_command
from atom_hf.exporting import TOLERANCES, export_gguf, export_llama
from atom_hf.hub.card import describe_copy

logger = logging.getLogger(__name__)

EXPORTS = {"llama": export_llama, "gguf": export_gguf}


def add_to(commands: Any) -> None:
    parser = add_command(commands, "export", "write a stock Llama folder, or GGUF", _export)
    parser.add_argument("model")
    parser.add_argument("output", type=Path, help="a new folder, or NAME.gguf")
    parser.add_argument("--format", choices=EXPORTS, required=True)
    parser.add_argument("--quantize", type=str.lower, choices=TOLERANCES, default="f32")


def _export(options: Namespace) -> None:
    finish = partial(describe_copy, Path(options.model).expanduser())
    EXPORTS[options.format](options.model, options.output, options.quantize, finish)
    logger.info(f"Exported the model to {options.output}.")
