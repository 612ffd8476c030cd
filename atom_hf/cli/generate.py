"""`atom-hf generate`."""

from argparse import Namespace

import atom_hf
from atom_hf.cli.options import Commands, add_command, add_model, add_sampling, open_model, sampling


def add_to(commands: Commands) -> None:
    generate = add_command(commands, "generate", "continue a text", _generate)
    generate.add_argument("prompt", nargs="?", default="")
    generate.add_argument("--stop", action="append", help="end before this text; may be repeated")
    add_model(generate)
    add_sampling(generate)


def _generate(options: Namespace) -> None:
    model, tokenizer = open_model(options.model)
    pieces = atom_hf.stream_text(
        model, tokenizer, options.prompt, stop=options.stop, **sampling(options)
    )
    print(options.prompt + next(pieces, ""), end="")  # so that a notice comes before the text
    for piece in pieces:
        print(piece, end="", flush=True)
    print()
