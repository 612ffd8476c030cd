"""Sampled softmax (Bengio and Senécal 2008): a target competes with a sample of the vocabulary.

The sample does not depend on the batch, so neither accumulation nor processes change a step.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, embedding, linear, pad


class Candidates(NamedTuple):
    ids: Tensor  # [size]
    corrections: Tensor  # [size]: minus the logarithm of each one's chance of being drawn
    columns: Tensor  # [vocab_size]: each token's place among them, or `size`


class CandidateSampler:
    """Draws `size` different tokens: the common ones always, and the rest by their counts."""

    def __init__(self, counts: np.ndarray, size: int) -> None:
        self.size, self.ids = size, np.argsort(-counts, kind="stable")
        weights = counts[self.ids] + 1.0
        # If the tokens before it are certain, this spreads the places that are left over the rest.
        scales = (size - np.arange(len(weights))) / weights[::-1].cumsum()[::-1]
        self.chances = np.minimum(1, weights * scales[np.argmax(weights * scales <= 1)])

    def draw(self, rng: np.random.Generator, device: torch.device) -> Candidates:
        """By systematic sampling (Madow 1949), which takes its share of each band of counts."""
        points = rng.random() + np.arange(self.size)
        drawn = self.chances[:-1].cumsum().searchsorted(points, "right")
        columns = np.full(len(self.ids), self.size)
        columns[self.ids[drawn]] = np.arange(self.size)
        arrays = self.ids[drawn], -np.log(self.chances[drawn], dtype=np.float32), columns
        return Candidates(*(torch.from_numpy(array).to(device) for array in arrays))


def sampled_losses(hidden: Tensor, head: Tensor, targets: Tensor, candidates: Candidates) -> Tensor:
    """Each target's cross-entropy, with an unbiased estimate of the other tokens' summed odds."""
    rows = embedding(torch.cat([candidates.ids, targets]), head)
    drawn, own = rows.split([len(candidates.ids), len(targets)])
    # A target counts exactly: in its own column if it was drawn, and otherwise in a spare one.
    corrections = pad(candidates.corrections, (0, 1), value=-torch.inf)
    logits = linear(hidden, pad(drawn, (0, 0, 0, 1)), corrections)
    columns = candidates.columns[targets]
    exact = (hidden * own).sum(-1).to(logits.dtype)
    logits[torch.arange(len(targets), device=targets.device), columns] = exact
    return cross_entropy(logits, columns, reduction="none")
