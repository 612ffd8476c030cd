"""Initialisation for a Muon run from scratch, with embeddings from an SVD of PMI counts."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize
from transformers import LlamaForCausalLM

from atom_hf.training.circuits import Stream, wire_heads
from atom_hf.training.data.corpus import Corpus

COUNTED_TOKENS = 8_000_000
# Embeddings are large enough that the layers' first updates do not drown them. The final norm
# takes that back, so that the logits stay small.
EMBEDDING_SCALE, FINAL_GAIN = 0.3, 0.25


@torch.no_grad()
def initialise(model: LlamaForCausalLM, corpus: Corpus) -> None:
    """Zero output projections make each layer the identity, but for a few heads that are wired.
    Embeddings come from bigram counts."""
    for name, weight in model.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight.zero_()
        elif name.endswith("proj.weight"):
            weight.normal_(std=0.5 * weight.shape[1] ** -0.5)
    stream, tokens = Stream.of(model.config, EMBEDDING_SCALE), corpus.sample(COUNTED_TOKENS)
    vectors = stream.embeddings(pmi_embeddings(tokens, model.config.vocab_size, stream.token_width))
    for table in (model.model.embed_tokens, model.lm_head):
        table.weight.copy_(vectors)
    # With one matrix at both ends and identity layers, each token would predict itself.
    model.model.norm.weight.fill_(FINAL_GAIN)[::2] *= -1
    wire_heads(model, stream)


def pmi_embeddings(tokens: np.ndarray, vocab_size: int, hidden_size: int) -> Tensor:
    """[vocab_size, hidden_size] embeddings, from a truncated SVD of bigram PMI.

    Factorising pointwise mutual information gives word2vec-like vectors (Levy and Goldberg 2014,
    "Neural Word Embedding as Implicit Matrix Factorization"). Gradient descent meets a rare token
    a few times in a short run. Counting the corpus takes seconds and meets it every time.
    """
    tokens = tokens.astype(np.int64)
    counts = torch.from_numpy(np.bincount(tokens, minlength=vocab_size)).double() + 1
    bigrams, bigram_counts = np.unique(tokens[:-1] * vocab_size + tokens[1:], return_counts=True)
    left, right = torch.from_numpy(bigrams // vocab_size), torch.from_numpy(bigrams % vocab_size)
    lift = torch.from_numpy(bigram_counts) * len(tokens) / counts[left] / counts[right]
    pmi = lift.log1p()  # smoothed, so that it is never negative
    # A row per token, and a column for each neighbour on either side. Common ones weigh more.
    rows, neighbours = torch.cat([right, left]), torch.cat([left, right])
    columns = torch.cat([left, right + vocab_size])
    values = pmi.repeat(2) * counts[neighbours] ** 0.25
    matrix = _CsrMatrix(rows, columns, values, vocab_size)
    transpose = _CsrMatrix(columns, rows, values, 2 * vocab_size)

    # Randomised SVD with one power iteration (Halko et al. 2011, arXiv 0909.4061). It works in
    # fp64 and forms U sqrt(S) U^T, which does not depend on the singular vectors' signs: otherwise
    # the thread count's rounding would change the result.
    rank = min(hidden_size, vocab_size)
    basis = _orthonormal(matrix @ _gaussian(2 * vocab_size, rank))
    basis = _orthonormal(matrix @ (transpose @ basis))
    projected = transpose @ basis
    eigenvalues, eigenvectors = torch.linalg.eigh(projected.T @ projected)
    eigenvalues = eigenvalues.where(eigenvalues > 1e-10 * eigenvalues.max(), 0)
    vectors = basis @ (eigenvectors * eigenvalues**0.25 @ eigenvectors.T)

    shrinkage = counts / (counts + 10)  # a rare token's counts are less to be trusted
    vectors = normalize(vectors, eps=1e-3) * shrinkage[:, None]
    frequency = counts.log()
    vectors[:, 0] = 0.3 * (frequency - frequency.mean()) / (frequency.std() + 1e-9)
    # A random rotation spreads them over the dimensions, and noise tells synonyms apart.
    vectors = vectors @ _orthonormal(_gaussian(hidden_size, rank)).T
    return vectors + 0.3 * hidden_size**-0.5 * _gaussian(vocab_size, hidden_size)


class _CsrMatrix:
    """A matrix in compressed sparse rows."""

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


def _gaussian(rows: int, columns: int) -> Tensor:
    return torch.randn(rows, columns).double()


def _orthonormal(matrix: Tensor) -> Tensor:
    basis: Tensor = torch.linalg.qr(matrix).Q
    return basis
