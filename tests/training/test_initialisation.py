import numpy as np
import torch

from atom_hf.training.initialisation import pmi_embeddings


def test_tokens_with_the_same_neighbours_get_similar_embeddings():
    # Each kind of token is followed by one of the next kind, and a kind has ten members.
    kinds = np.arange(50_000) % 12
    tokens = 10 * kinds + np.random.default_rng(0).integers(10, size=len(kinds))
    torch.manual_seed(0)
    vectors = torch.nn.functional.normalize(pmi_embeddings(tokens, 120, 48))
    likeness = (vectors @ vectors.T).fill_diagonal_(0).view(120, 12, 10).mean(-1)
    assert likeness.argmax(1).tolist() == [token // 10 for token in range(120)]
