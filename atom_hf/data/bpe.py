"""Trains a byte-level BPE tokenizer (Sennrich et al., 2016; Radford et al., 2019)."""

import logging
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from atom_hf.data.cache import cached
from atom_hf.data.documents import SEPARATOR
from atom_hf.data.holdout import UNIT, Unit, hold_out, longest_part, read_parts
from atom_hf.data.rows import Report
from atom_hf.data.sources import Source
from atom_hf.formats.pre_tokenizers import marks_pre_tokenizer
from atom_hf.formats.tokenizer_files import SPELLINGS, load_tokenizer, wrap_tokenizer
from atom_hf.modeling.errors import AtomError

logger = logging.getLogger(__name__)

DOCUMENTS = 100_000  # more hardly changes a small vocabulary
BYTES_AN_ENTRY = 1024  # nor does more text than this, for each entry of any vocabulary
LARGEST_VOCABULARY = 1_000_000  # the trainer reserves room for every token before it starts
# A rarer pair is not merged: the token could not be learned, and would publish a name or a number.
MIN_FREQUENCY = 10
MARK_SHARE = 0.001  # of the characters, from which combining marks are part of the script


def train_tokenizer(
    sources: list[Source],
    vocab_size: int,
    special_tokens: Sequence[str] | None = None,
    documents: int | None = None,
    eval_sources: Sequence[Source] = (),
    data_seed: int = 0,
) -> PreTrainedTokenizerFast:
    """Learns from the training side of each source's first documents, and remembers the result."""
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

    def build(folder: Path) -> None:
        logger.info(f"Training a tokenizer of {vocab_size:,} tokens")
        longest = longest_part(sources)
        units = np.fromiter((unit for _, unit in _parts(sources, longest, share, True)), UNIT)
        if eval_sources:
            validation = np.fromiter((u for _, u in _parts(eval_sources, longest, share)), UNIT)
            held = np.isin(units["key"], validation["key"])
        else:
            held = hold_out(units, data_seed)
        taken = ~held if documents else _thinned(units, ~held, BYTES_AN_ENTRY * vocab_size)

        def texts() -> Iterator[str]:
            return compress((text for text, _ in _parts(sources, longest, share)), taken)

        backend = Tokenizer(models.BPE())
        backend.add_special_tokens(special)  # so that no merge is spent on their spellings
        gpt2 = pre_tokenizers.ByteLevel(add_prefix_space=False)  # which cuts a word at each mark
        backend.pre_tokenizer = marks_pre_tokenizer() if _has_marks(texts()) else gpt2
        backend.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size,
            min_frequency=MIN_FREQUENCY,
            special_tokens=special,
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator(texts(), trainer)
        wrap_tokenizer(backend).save_pretrained(folder)

    content = [[source.identity() for source in side] for side in (sources, eval_sources)]
    key = (content, vocab_size, special, documents, data_seed)
    tokenizer = load_tokenizer(cached("tokenizer", key, build))
    if len(tokenizer) < vocab_size:
        logger.info(f"The text is too small for {vocab_size:,} tokens; it gave {len(tokenizer):,}.")
    return tokenizer


def _thinned(units: np.ndarray, wanted: np.ndarray, size: int) -> np.ndarray:
    """Those of the wanted units that make about `size` bytes, evenly spread over them all."""
    sizes = np.where(wanted, units["size"], 0)
    share = size / max(size, int(sizes.sum(dtype=np.int64)))
    return wanted & (np.diff(np.ceil(share * wanted.cumsum()), prepend=0) > 0)


def _parts(
    sources: Sequence[Source], longest: int, documents: int, announce: bool = False
) -> Iterator[tuple[str, Unit]]:
    for source in sources:
        report, read, size = Report(), 0, 0
        for passage, unit in read_parts(source, longest, report):
            yield passage.text, unit
            read, size = read + passage.closes, size + unit.size
            # Long documents count as several, which bounds the trainer's memory.
            if read == min(documents, source.records or documents) or size > documents * 2**15:
                break
        if not size:
            raise AtomError(f"{source.path} has no usable text: it is empty.")
        if announce:
            logger.info(f"{source.path}: {report}")


def _has_marks(texts: Iterator[str]) -> bool:
    marks = characters = 0
    for text in texts:
        start = text[:200]
        characters += len(start)
        if not start.isascii():
            marks += sum(unicodedata.category(character)[0] == "M" for character in start)
    return marks > MARK_SHARE * characters
