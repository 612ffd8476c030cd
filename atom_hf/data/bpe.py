"""Trains a byte-level BPE tokenizer."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from atom_hf.data.documents import SEPARATOR, read_passages
from atom_hf.data.sources import Source
from atom_hf.data.store import cached
from atom_hf.formats.tokenizer_files import SPELLINGS, load_tokenizer, wrap_tokenizer
from atom_hf.modeling.errors import AtomError

logger = logging.getLogger(__name__)

DOCUMENTS = 100_000  # more hardly changes a small vocabulary
LARGEST_VOCABULARY = 1_000_000  # the trainer reserves room for every token before it starts


def train_tokenizer(
    sources: list[Source],
    vocab_size: int,
    special_tokens: Sequence[str] | None = None,
    documents: int | None = None,
) -> Any:
    """Learns from the first documents of each source, and remembers the result."""
    special = list(special_tokens or [SEPARATOR])
    if vocab_size < 256 + len(special):
        raise AtomError(
            f"--vocab_size must be at least {256 + len(special)}: each byte is a token."
        )
    if vocab_size > LARGEST_VOCABULARY:
        raise AtomError(f"--vocab_size can be at most {LARGEST_VOCABULARY:,}, not {vocab_size:,}.")
    if not set(special) & set(SPELLINGS["eos_token"]):
        raise AtomError(f"--special_tokens needs one of {', '.join(SPELLINGS['eos_token'])}.")
    share = max(1, (documents or DOCUMENTS) // len(sources))

    def texts(source: Source) -> Iterator[str]:
        passages = islice(read_passages(source, Counter()), min(share, source.records or share))
        return (passage.text for passage in passages)

    def build(folder: Path) -> None:
        logger.info(f"Training a tokenizer of {vocab_size:,} tokens")
        # An empty source, or a fault in a file, should not have to pass through the trainer.
        for source in sources:
            if not any(texts(source)):
                raise AtomError(f"{source.path} has no usable text: it is empty.")
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size,
            special_tokens=special,
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator(chain.from_iterable(map(texts, sources)), trainer)
        wrap_tokenizer(backend).save_pretrained(folder)

    key = ([source.identity() for source in sources], vocab_size, special, share)
    tokenizer = load_tokenizer(cached("tokenizer", key, build))
    if len(tokenizer) < vocab_size:
        logger.info(f"The text is too small for {vocab_size:,} tokens; it gave {len(tokenizer):,}.")
    return tokenizer
