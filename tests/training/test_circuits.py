"""The wired heads, as stock Llama runs them before any training."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import LlamaConfig, LlamaForCausalLM

from atom_hf.training.initialisation import initialise

VOCABULARY = 500
SHAPES = {
    "the planner's": {"hidden_size": 128, "num_attention_heads": 2},
    "shared keys": {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 1},
    "untied": {"hidden_size": 192, "num_attention_heads": 3, "tie_word_embeddings": False},
    "slow RoPE": {"hidden_size": 128, "num_attention_heads": 2, "rope_theta": 1e5},
}


def wired(**shape):
    defaults = {"num_hidden_layers": 2, "intermediate_size": 8, "tie_word_embeddings": True}
    config = LlamaConfig(vocab_size=VOCABULARY, attn_implementation="eager", **defaults | shape)
    torch.manual_seed(0)
    model = LlamaForCausalLM(config)
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=20_000)
    initialise(model, SimpleNamespace(sample=lambda count: tokens))
    return model.requires_grad_(False)


@pytest.mark.parametrize("name", SHAPES)
def test_an_untrained_model_looks_back_one_token_and_copies_a_repeated_passage(name):
    model, passage = wired(**SHAPES[name]), torch.randperm(VOCABULARY)[:40]
    result = model(passage.repeat(2)[None], output_attentions=True)
    first, second = (layer[0] for layer in result.attentions)
    places = torch.arange(41, 79)
    assert first[0, places].argmax(-1).tolist() == (places - 1).tolist()
    nearby = first[1].tril().triu(-4)[places].sum(-1)
    assert nearby.mean() > 0.8
    assert (second[0, places].argmax(-1) == places - 39).float().mean() > 0.8
    losses = -result.logits[0, :-1].log_softmax(-1)[range(79), passage.repeat(2)[1:]]
    assert losses[41:].mean() < losses[:39].mean() - 2


@settings(max_examples=15)
@given(st.integers(1, 3), st.integers(1, 3), st.integers(1, 2), st.integers(1, 12))
def test_any_shape_starts_with_finite_logits(layers, kv_heads, groups, pairs):
    heads = {"num_attention_heads": kv_heads * groups, "num_key_value_heads": kv_heads}
    model = wired(num_hidden_layers=layers, hidden_size=2 * pairs * kv_heads * groups, **heads)
    assert model(torch.arange(9)[None]).logits.isfinite().all()
