"""`atom-hf tokenizer`."""

import logging
from argparse import Namespace
from pathlib import Path

from atom_hf.cli.options import Commands, add_command, add_data, sources
from atom_hf.files import new_folder
from atom_hf.validation import count

logger = logging.getLogger(__name__)


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "tokenizer", "train a BPE tokenizer", _tokenizer)
    add_data(parser, required=True)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--vocab_size", type=count, default=8192)
    parser.add_argument("--special_tokens", nargs="+", action="extend")
    parser.add_argument("--documents", type=count, help="how many to learn from (100,000)")


def _tokenizer(options: Namespace) -> None:
    from atom_hf.data.bpe import train_tokenizer

    with new_folder(options.output_dir) as staging:
        tokenizer = train_tokenizer(
            sources(options), options.vocab_size, options.special_tokens, options.documents
        )
        tokenizer.save_pretrained(staging)
    logger.info(f"Saved a tokenizer of {len(tokenizer):,} tokens to {options.output_dir}.")
