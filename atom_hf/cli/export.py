"""`atom-hf export`."""

import logging
from argparse import Namespace
from pathlib import Path

import atom_hf
from atom_hf.cli.options import Commands, add_command
from atom_hf.formats.options import FORMATS, TOLERANCES

logger = logging.getLogger(__name__)


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "export", "write a stock Llama folder, or GGUF", _export)
    parser.add_argument("model")
    parser.add_argument("output", type=Path, help="a new folder, or NAME.gguf")
    parser.add_argument("--format", choices=FORMATS, required=True)
    parser.add_argument("--quantize", type=str.lower, choices=TOLERANCES, default="f32")


def _export(options: Namespace) -> None:
    result = atom_hf.export(
        options.model, options.output, format=options.format, quantize=options.quantize
    )
    logger.info(f"Exported the model to {result.path}.")
