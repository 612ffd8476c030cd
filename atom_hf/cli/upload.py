"""`atom-hf upload`."""

from argparse import Namespace
from typing import Any

from atom_hf.cli.options import add_command
from atom_hf.hub.upload import upload


def add_to(commands: Any) -> None:
    parser = add_command(commands, "upload", "send a model to the Hugging Face hub", _upload)
    parser.add_argument("model", help="a checkpoint, an adapter or an export")
    parser.add_argument("repo_id", help="OWNER/NAME")
    parser.add_argument("--public", action="store_true", help="default: a private repo")
    parser.add_argument("--dry_run", action="store_true", help="show the files and card, offline")
    parser.add_argument(
        "--base_model", help="for an adapter of a local model, that model's repo id"
    )


def _upload(options: Namespace) -> None:
    print(
        upload(options.model, options.repo_id, options.public, options.dry_run, options.base_model)
    )
