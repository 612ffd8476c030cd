"""`convert`, `export` and `upload`."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from atom_hf.commands.options import add_command
from atom_hf.console import note
from atom_hf.formats.foreign import ASSUMED, READING_OPTIONS
from atom_hf.formats.roles import CHOICES
from atom_hf.formats.writing import DTYPES, TOLERANCES, Finish, convert, export_gguf, export_llama
from atom_hf.hub.upload import upload

EXPORTS = {"llama": export_llama, "gguf": export_gguf}


def add_to(commands: Any) -> None:
    parser = add_command(commands, "convert", "write any layout as a standard folder", _convert)
    parser.add_argument("source", help="a folder or repo id; a LoRA adapter is merged")
    parser.add_argument("output", type=Path)
    parser.add_argument("--dtype", choices=DTYPES, default="float32")
    summary = "run the source's own model code, and compare logits with it"
    parser.add_argument("--trust_remote_code", action="store_true", help=summary)
    for name, choices in CHOICES.items():
        parser.add_argument(f"--{name}", choices=choices, help="default: found by scoring")
    for name, value in ASSUMED.items():
        parser.add_argument(f"--{name}", type=float, help=f"default: the source's, or {value:g}")

    parser = add_command(commands, "export", "write a stock Llama folder, or GGUF", _export)
    parser.add_argument("model")
    parser.add_argument("output", type=Path, help="a new folder, or NAME.gguf")
    parser.add_argument("--format", choices=EXPORTS, required=True)
    parser.add_argument("--quantize", type=str.lower, choices=TOLERANCES, default="f32")

    parser = add_command(commands, "upload", "send a model to the Hugging Face hub", _upload)
    parser.add_argument("model", help="a checkpoint, an adapter or an export")
    parser.add_argument("repo_id", help="OWNER/NAME")
    parser.add_argument("--public", action="store_true", help="default: a private repo")
    parser.add_argument("--dry_run", action="store_true", help="show the files and card, offline")
    parser.add_argument(
        "--base_model", help="for an adapter of a local model, that model's repo id"
    )


def _convert(options: Namespace) -> None:
    reading = {name: value for name in READING_OPTIONS if (value := getattr(options, name))}
    trust, finish = options.trust_remote_code, _card_writer(options.source)
    convert(options.source, options.output, options.dtype, trust, finish, **reading)
    note(f"Saved the model to {options.output}.")


def _export(options: Namespace) -> None:
    finish = _card_writer(options.model)
    EXPORTS[options.format](options.model, options.output, options.quantize, finish)
    note(f"Exported the model to {options.output}.")


def _card_writer(source: str) -> Finish:
    from atom_hf.training.run_folder import RunFolder  # slow to import

    return RunFolder(Path(source).expanduser()).describe_copy


def _upload(options: Namespace) -> None:
    print(
        upload(options.model, options.repo_id, options.public, options.dry_run, options.base_model)
    )
