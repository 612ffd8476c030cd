from unittest.mock import patch

import numpy as np
import torch
import transformers as hf

from atom_hf.engine.lockstep import Lockstep
from benchmarks.accuracy import engine_of


def compressing():
    """Has even a small model's bf16 weights held in 12 bits."""
    return patch("atom_hf.engine.weights.COMPRESSED_FROM", 0)


def random_llama(heads=6, num_kv_heads=2, head_dim=12, width=72, mlp=100, **more):
    torch.manual_seed(0)
    config = hf.LlamaConfig(
        hidden_size=width, intermediate_size=mlp, num_hidden_layers=2, num_attention_heads=heads,
        num_key_value_heads=num_kv_heads, head_dim=head_dim, vocab_size=301, initializer_range=0.1,
        max_position_embeddings=300, **more,
    )  # fmt: skip
    model = hf.LlamaForCausalLM(config).eval().requires_grad_(False)
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.uniform_(0.5, 1.5)
    return model


def worst_error(model, lengths, quantised=False, steps=3):
    prompts = [torch.randint(model.config.vocab_size, (n,)).tolist() for n in lengths]
    worst = 0
    with Lockstep(engine_of(model, quantised), prompts) as batch:
        for _ in range(steps):
            expected = torch.cat([model(torch.tensor([ids])).logits[:, -1] for ids in prompts])
            gap = np.abs(batch.forward() - expected.numpy()).max()
            worst = max(worst, gap / expected.std().item())
            batch.append(tokens := torch.randint(model.config.vocab_size, (len(prompts),)).tolist())
            for ids, token in zip(prompts, tokens, strict=True):
                ids.append(token)
    return worst


def next_logits(engine, prompts):
    with Lockstep(engine, prompts) as batch:
        return batch.forward()
