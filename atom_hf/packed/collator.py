"""Sequences to one packed batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from atom_hf.data.encoding import WEIGHTED
from atom_hf.packed.batch import IGNORED

LONGEST_DEFAULT_WINDOW = 1024  # tokens, in training and in evaluation
# Fills a micro-batch when a step has fewer sequences than micro-batches.
EMPTY_SEQUENCE = {"input_ids": np.zeros(2, np.int64), "trained": np.zeros(2, np.bool_)}


def collate(sequences: Sequence[Mapping[str, Any]], loss_weight: float = 1) -> dict[str, Any]:
    """The response-only collator: lays sequences end to end, with no padding.

    Each has `input_ids` and, unless all its tokens carry loss, a `trained` flag per token.
    Where its inputs have been noised, it has the clean ids as `targets`.
    A token flagged `WEIGHTED` counts `loss_weight` times in the gradient.
    A stock Llama takes the result too: with no mask and no cache, the positions keep them apart.
    """
    sequences = sequences or [EMPTY_SEQUENCE]
    ids = np.concatenate([sequence["input_ids"] for sequence in sequences]).astype(np.int64)
    lengths = [len(sequence["input_ids"]) for sequence in sequences]
    positions = np.concatenate([np.arange(length) for length in lengths])
    flags = np.concatenate([_loss_flags(sequence) for sequence in sequences])
    targets = np.concatenate([item.get("targets", item["input_ids"]) for item in sequences])
    labels = np.where((flags > 0) & (positions > 0), targets.astype(np.int64), IGNORED)
    batch = {"input_ids": ids, "position_ids": positions, "labels": labels}
    if loss_weight != 1:
        batch["weights"] = np.where(flags == WEIGHTED, loss_weight, 1).astype(np.float32)
    return {name: torch.from_numpy(row)[None] for name, row in batch.items()} | {"use_cache": False}


def _loss_flags(sequence: Mapping[str, ArrayLike]) -> ArrayLike:
    return sequence.get("trained", np.ones_like(sequence["input_ids"], np.bool_))
