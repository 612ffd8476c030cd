"""Sequences to batches, in an order that depends only on the seed and the step."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from atom_hf.training.data.encoding import STRESSED
from atom_hf.training.step.forward import IGNORED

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


@dataclass
class StepSampler:
    """One process's micro-batches for an epoch.

    A step holds the same sequences however it is split among processes and micro-batches, and
    none is repeated to fill a gap.
    """

    sequences: int
    batch_size: int
    steps_per_epoch: int
    steps: int
    accumulation: int
    processes: int
    process: int
    seed: int
    epoch: int = 0

    def __len__(self) -> int:
        return self.steps_per_epoch * self.accumulation

    def __iter__(self) -> Iterator[list[int]]:
        order = np.random.default_rng([self.seed, self.epoch]).permutation(self.sequences)
        # Ending at the last step keeps the Trainer from taking another when it resumes there.
        for step in range(
            min(self.steps_per_epoch, self.steps - self.epoch * self.steps_per_epoch)
        ):
            batch = order[step * self.batch_size : (step + 1) * self.batch_size]
            shares = np.array_split(batch, self.accumulation * self.processes)
            for share in shares[self.process :: self.processes]:
                yield share.tolist()
