"""Sequences to one packed batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from atom_hf.data.encoding import STRESSED
from atom_hf.packed.forward import IGNORED

LONGEST_DEFAULT_WINDOW = 1024  # tokens, in training and in evaluation
# Fills a process's turn when a step has fewer sequences than there are turns.
NOTHING = {"input_ids": np.zeros(2, np.int64), "trained": np.zeros(2, np.bool_)}


def collate(sequences: Sequence[Mapping[str, Any]], word_weight: float = 1) -> dict[str, Any]:
    """The response-only collator: lays sequences end to end, with no padding.

    Each has `input_ids` and, unless all its tokens carry loss, a `trained` flag per token.
    A stock Llama takes the result too: with no mask and no cache, the positions keep them apart.
    """
    sequences = sequences or [NOTHING]
    ids = np.concatenate([sequence["input_ids"] for sequence in sequences]).astype(np.int64)
    lengths = [len(sequence["input_ids"]) for sequence in sequences]
    positions = np.concatenate([np.arange(length) for length in lengths])
    flags = [
        s.get("trained", np.ones(n, np.bool_)) for s, n in zip(sequences, lengths, strict=True)
    ]
    labels = np.where((np.concatenate(flags) > 0) & (positions > 0), ids, IGNORED)
    batch = {"input_ids": ids, "position_ids": positions, "labels": labels}
    options: dict[str, Any] = {"use_cache": False}
    if word_weight != 1:
        batch["stressed"], options["word_weight"] = np.concatenate(flags) == STRESSED, word_weight
    return {name: torch.from_numpy(row)[None] for name, row in batch.items()} | options
