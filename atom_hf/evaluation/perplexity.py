"""Perplexity and bits per byte, on documents joined by the end token and cut into windows."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from atom_hf.data.sources import Source
from atom_hf.data.store import labelled_records
from atom_hf.evaluation.intervals import ratio_interval
from atom_hf.modeling.errors import AtomError
from atom_hf.packed.collator import collate
from atom_hf.packed.forward import PackedForward
from atom_hf.packed.loss import summed_loss

BATCH_TOKENS = 2048
UNPAIRED = (
    "The model and --baseline tokenise the data differently, so their perplexities cannot be "
    "paired. Evaluate each alone, and compare bits per byte."
)


@dataclass(frozen=True)
class Scores:
    """One entry per window. A window's first token is given, not scored."""

    nats: np.ndarray
    tokens: np.ndarray
    text_bytes: np.ndarray
    fingerprint: str  # of the token ids

    def summary(self) -> dict[str, Any]:
        per_byte = ratio_interval(self.nats / math.log(2), self.text_bytes)
        return {
            "perplexity": math.exp(self.nats.sum() / self.tokens.sum()),
            "perplexity_interval": _mapped(math.exp, ratio_interval(self.nats, self.tokens)),
            "bits_per_byte": float(self.nats.sum() / math.log(2) / max(1, self.text_bytes.sum())),
            "bits_per_byte_interval": per_byte,
            "tokens": int(self.tokens.sum()),
            "windows": len(self.tokens),
        }

    def against(self, baseline: "Scores") -> dict[str, Any]:
        """The relative change in perplexity, paired window by window."""
        if self.fingerprint != baseline.fingerprint:
            raise AtomError(UNPAIRED)
        gaps = self.nats - baseline.nats
        return {
            "baseline": baseline.summary(),
            "change": math.expm1(gaps.sum() / self.tokens.sum()),
            "change_interval": _mapped(math.expm1, ratio_interval(gaps, self.tokens)),
        }


def _mapped(function: Any, interval: list[float] | None) -> list[float] | None:
    return interval and [function(bound) for bound in interval]


def windows_of(source: Source, tokenizer: Any, length: int) -> Iterator[list[int]]:
    records = labelled_records(source, tokenizer, None, Counter())
    ids = chain.from_iterable(record.ids for record in records)
    while len(window := list(islice(ids, length))) > 1:
        yield window


@torch.no_grad()
def score_source(
    model: Any,
    tokenizer: Any,
    source: Source,
    window: int,
    max_windows: int | None = None,
    batch_size: int | None = None,
) -> Scores:
    if not 2 <= window <= (context := model.config.max_position_embeddings):
        raise AtomError(f"--window must be from 2 to the model's context, {context}.")
    windows = islice(windows_of(source, tokenizer, window), max_windows)
    forward, rows, fingerprint = PackedForward(model.eval()), [], hashlib.sha256()
    with tqdm(total=max_windows, unit=" windows", leave=False, disable=None) as bar:
        while batch := list(islice(windows, batch_size or max(1, BATCH_TOKENS // window))):
            packed = collate([{"input_ids": ids} for ids in batch])
            fingerprint.update(packed["input_ids"].numpy().tobytes())
            ids, positions = (
                packed[key][0].to(model.device) for key in ("input_ids", "position_ids")
            )
            wanted, counts = positions[1:].nonzero().flatten(), [len(row) - 1 for row in batch]
            hidden = forward.hidden_states(ids, positions, wanted).split(counts)
            for row, states, targets in zip(
                batch, hidden, ids[wanted + 1].split(counts), strict=True
            ):
                text = tokenizer.backend_tokenizer.decode(row[1:])
                loss = summed_loss(states, model.lm_head.weight, targets).item()
                rows.append((loss, len(targets), len(text.encode())))
            bar.update(len(batch))
    if not rows:
        raise AtomError(f"{source.path} has no usable text: it is empty.")
    nats, tokens, text_bytes = np.transpose(rows)
    if not np.isfinite(nats).all():
        raise AtomError("The model's loss is not finite: its weights are damaged.")
    return Scores(nats, tokens, text_bytes, fingerprint.hexdigest())
