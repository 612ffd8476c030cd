"""What the commands that ask a model for replies share."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from atom_hf.json_text import parse_json
from atom_hf.modeling.errors import AtomError


def add_answers(parser: ArgumentParser) -> None:
    parser.add_argument("--system", help="a system prompt")
    parser.add_argument("--choices", nargs="+", action="extend", help="the only answers allowed")
    parser.add_argument("--json_schema", type=Path, help="a file with the schema that answers fit")


def answers(options: Namespace) -> dict[str, Any]:
    """The keywords for `--choices` and `--json_schema`, if they were given."""
    given = {"choices": options.choices} if options.choices else {}
    if path := options.json_schema:
        try:
            given["json_schema"] = parse_json(path.expanduser().read_text("utf-8-sig"))
        except (OSError, ValueError) as error:
            raise AtomError(f"--json_schema must name a JSON file. {path}: {error}.") from error
    return given


def print_pieces(pieces: Iterable[str]) -> str:
    """Prints each as it comes, and returns the whole."""
    printed = []
    for piece in pieces:
        print(piece, end="", flush=True)
        printed.append(piece)
    print(flush=True)
    return "".join(printed)
