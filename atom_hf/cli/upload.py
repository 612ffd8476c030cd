"""`atom-hf upload`."""

from argparse import Namespace

from tqdm import tqdm

import atom_hf
from atom_hf.cli.options import Commands, add_command


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "upload", "send a model to the Hugging Face hub", _upload)
    parser.add_argument("model", help="a checkpoint, an adapter or an export")
    parser.add_argument("repo_id", help="OWNER/NAME")
    parser.add_argument("--public", action="store_true", help="default: a private repo")
    parser.add_argument("--dry_run", action="store_true", help="show the files and card, offline")
    parser.add_argument(
        "--base_model", help="for an adapter of a local model, that model's repo id"
    )


def _upload(options: Namespace) -> None:
    result = atom_hf.upload(
        options.model,
        options.repo_id,
        public=options.public,
        dry_run=options.dry_run,
        base_model=options.base_model,
    )
    if not options.dry_run:
        print(result.url)
        return
    print(f"Would send to {options.repo_id} ({'public' if options.public else 'private'}):")
    for name, size in result.files.items():
        print(f"{tqdm.format_sizeof(size, 'B'):>8}  {name}")
    print(f"\n{result.card}")
