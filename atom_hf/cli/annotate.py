"""`atom-hf annotate`."""

from argparse import Namespace
from pathlib import Path

from atom_hf.cli.options import Commands, add_command, add_data, sources


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "annotate", "turn plain stories into SFT data", _annotate)
    add_data(parser, required=True)
    summary = "a new .jsonl file for sft, or .txt for pretrain"
    parser.add_argument("--output", type=Path, required=True, help=summary)
    summary = "how many words to draw; each number makes one example per story (default: 3)"
    parser.add_argument("--words", type=int, nargs="+", default=[3], help=summary)
    parser.add_argument("--seed", type=int, default=0)


def _annotate(options: Namespace) -> None:
    from atom_hf.stories.example_file import write_examples

    write_examples(sources(options), options.output, options.words, options.seed)
