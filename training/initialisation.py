"""Starting weights for a Muon run from scratch."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from atom_hf.training.data.corpus import Corpus

COUNTED_TOKENS = 8_000_000
EMBEDDING_SCALE = 0.07


@torch.no_grad()
def initialise(model: Any, corpus: Corpus) -> None:
    """Each layer starts as the identity, and tokens that keep like company start alike."""
    for name, weight in model.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight.zero_()
        elif name.endswith("proj.weight"):
            weight.normal_(std=0.5 * weight.shape[1] ** -0.5)
    vectors = token_vectors(corpus.sample(COUNTED_TOKENS), *model.lm_head.weight.shape)
    for table in (model.model.embed_tokens, model.lm_head):
        table.weight.copy_(vectors * EMBEDDING_SCALE)
    # With one matrix at both ends and identity layers, each token would predict itself.
    model.model.norm.weight[::2] = -1


def token_vectors(tokens: np.ndarray, vocabulary: int, width: int) -> Tensor:
    """[vocabulary, width] vectors of unit variance, from which tokens stand next to which.

    Gradient descent meets a rare token a few times in a short run. Counting the corpus takes
    seconds and meets it every time. The vectors factorise a smoothed pointwise mutual information.
    """
    tokens = tokens.astype(np.int64)
    seen = torch.from_numpy(np.bincount(tokens, minlength=vocabulary)).double() + 1
    pairs, together = map(
        torch.from_numpy, np.unique(tokens[:-1] * vocabulary + tokens[1:], return_counts=True)
    )
    left, right = pairs // vocabulary, pairs % vocabulary
    affinity = (together * len(tokens) / seen[left] / seen[right]).log1p()
    # A row per token, and a column for each neighbour on either side. Common ones weigh more.
    rows, neighbours = torch.cat([right, left]), torch.cat([left, right])
    columns = torch.cat([left, right + vocabulary])
    values = affinity.repeat(2) * seen[neighbours] ** 0.25
    matrix = _Sparse(rows, columns, values, vocabulary)
    transpose = _Sparse(columns, rows, values, 2 * vocabulary)

    # A randomised SVD, in fp64 and without naming singular vectors: either shortcut would let
    # the thread count's rounding change the result.
    rank = min(width, vocabulary)
    basis = _orthonormal(matrix @ _noise(2 * vocabulary, rank))
    basis = _orthonormal(matrix @ (transpose @ basis))
    projected = transpose @ basis
    energies, directions = torch.linalg.eigh(projected.T @ projected)
    energies = energies.where(energies > 1e-10 * energies.max(), 0)
    vectors = basis @ (directions * energies**0.25 @ directions.T)

    vectors = normalize(vectors, eps=1e-3) * (seen / (seen + 10))[:, None]  # trust rare ones less
    frequency = seen.log()
    vectors[:, 0] = 0.3 * (frequency - frequency.mean()) / (frequency.std() + 1e-9)
    # Spread evenly over the dimensions, with enough noise to tell synonyms apart.
    vectors = vectors @ _orthonormal(_noise(width, rank)).T
    vectors += 0.3 * width**-0.5 * _noise(vocabulary, width)
    return vectors / vectors.std()


class _Sparse:
    def __init__(self, rows: Tensor, columns: Tensor, values: Tensor, height: int) -> None:
        order = rows.argsort(stable=True)
        self.columns, self.values = columns[order], values[order]
        self.starts = torch.searchsorted(rows[order], torch.arange(height))

    def __matmul__(self, dense: Tensor) -> Tensor:
        return embedding_bag(
            self.columns,
            dense.contiguous(),
            self.starts,
            mode="sum",
            per_sample_weights=self.values,
        )


def _noise(rows: int, columns: int) -> Tensor:
    return torch.randn(rows, columns).double()


def _orthonormal(matrix: Tensor) -> Tensor:
    basis: Tensor = torch.linalg.qr(matrix).Q
    return basis
