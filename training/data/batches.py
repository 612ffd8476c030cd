"""Sequences to batches, in an order that depends only on the seed and the step."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from atom_hf.packed.collator import collate

__all__ = ["StepSampler", "collate"]  # the manual names the collator here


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
        order += self.epoch * self.sequences  # indices run on from epoch to epoch
        # Ending at the last step keeps the Trainer from taking another when it resumes there.
        for step in range(
            min(self.steps_per_epoch, self.steps - self.epoch * self.steps_per_epoch)
        ):
            batch = order[step * self.batch_size : (step + 1) * self.batch_size]
            shares = np.array_split(batch, self.accumulation * self.processes)
            for share in shares[self.process :: self.processes]:
                yield share.tolist()
