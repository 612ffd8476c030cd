"""`atom-hf export`."""

import logging
from argparse import Namespace
from pathlib import Path
from typing import Any

from atom_hf.cli.options import add_command
from atom_hf.exporting import TOLERANCES, Finish, export_gguf, export_llama

logger = logging.getLogger(__name__)

EXPORTS = {"llama": export_llama, "gguf": export_gguf}


def add_to(commands: Any) -> None:
    parser = add_command(commands, "export", "write a stock Llama folder, or GGUF", _export)
    parser.add_argument("model")
    parser.add_argument("output", type=Path, help="a new folder, or NAME.gguf")
    parser.add_argument("--format", choices=EXPORTS, required=True)
    parser.add_argument("--quantize", type=str.lower, choices=TOLERANCES, default="f32")


def _export(options: Namespace) -> None:
    finish = _card_writer(options.model)
    EXPORTS[options.format](options.model, options.output, options.quantize, finish)
    logger.info(f"Exported the model to {options.output}.")


def _card_writer(source: str) -> Finish:
    from atom_hf.training.run_folder import RunFolder  # slow to import

    return RunFolder(Path(source).expanduser()).describe_copy
