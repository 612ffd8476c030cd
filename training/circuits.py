"""Attention heads that are wired by hand at the start, in a stock Llama's own weights.

A short run never finds these circuits, and a long one pays for them: a head on the previous token,
one near the token before that, and an induction head, which finds where the current token stood
before and copies what followed (Olsson et al. 2022, arXiv 2209.11895). All of it then trains.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaAttention

CONSTANT_SHARE = 1 / 16  # of an embedding's squared length
CONSTANT_GAIN = 2.0  # in the first norm, where weight decay cannot reach it
# For each: tokens back, the share of RoPE's frequencies that it uses, and the logit from each.
POSITIONAL_HEADS = ((1, 1 / 3, 4.0), (2, 1 / 2, 1.0))
MATCH_LOGIT = 8.0  # of the induction head, where the tokens are the same
WRITE_GAIN = 1.5  # of what a head writes, over an embedding's size


@dataclass(frozen=True)
class Stream:
    """The residual stream's layout: a constant, which stands in for the biases that Llama lacks,
    then the token's vector, and then `scratch` dimensions for the token before it."""

    width: int
    scratch: int
    scale: float  # the root mean square of an embedding

    @classmethod
    def of(cls, config: LlamaConfig, scale: float) -> Self:
        pairs = min(config.head_dim // 4, config.hidden_size // 8)
        return cls(config.hidden_size, 2 * pairs if config.num_hidden_layers > 1 else 0, scale)

    @property
    def token_width(self) -> int:
        return self.width - self.scratch - 1

    @property
    def constant(self) -> float:
        """As it leaves a norm."""
        return float((CONSTANT_SHARE * self.width) ** 0.5)

    def embeddings(self, vectors: Tensor) -> Tensor:
        """From [vocab_size, token_width]. With one length, all keep the same constant."""
        length = ((1 - CONSTANT_SHARE) * self.width) ** 0.5
        table = vectors.new_zeros(len(vectors), self.width)
        table[:, 0] = self.constant
        table[:, 1 : 1 + self.token_width] = length * torch.nn.functional.normalize(vectors)
        return self.scale * table


@torch.no_grad()
def wire_heads(model: LlamaForCausalLM, stream: Stream) -> None:
    layers = model.model.layers
    layers[0].input_layernorm.weight[0] = CONSTANT_GAIN
    constant = CONSTANT_GAIN * stream.constant
    _wire_positional_heads(layers[0].self_attn, model.model.rotary_emb.inv_freq, constant)
    if stream.scratch:
        signs = model.model.norm.weight.sign()
        _wire_induction_head(layers[0].self_attn, layers[1].self_attn, stream, signs)


def _wire_positional_heads(attention: LlamaAttention, frequencies: Tensor, constant: float) -> None:
    """RoPE turns a constant query and key into a sum of cosines of their distance. A query that is
    turned back by some tokens has its peak there."""
    queries, keys = _by_rope_pair(attention)
    attention.v_proj.weight[:, 0] = queries[..., 0] = keys[..., 0] = 0
    # Query heads may share a key, so only the queries differ.
    key = (POSITIONAL_HEADS[0][2] / attention.scaling) ** 0.5
    for head, (back, share, logit) in enumerate(POSITIONAL_HEADS[: len(queries)]):
        kv_head = head // attention.num_key_value_groups
        angles = -back * frequencies[: int(share * len(frequencies))]
        queries[head] *= 0.3
        keys[kv_head, ..., 1:] *= 0.3
        keys[kv_head, 0, : len(angles), 0] = key / constant
        query = logit / attention.scaling / key * torch.stack([angles.cos(), angles.sin()])
        queries[head, :, : len(angles), 0] = query / constant


def _wire_induction_head(
    first: LlamaAttention, second: LlamaAttention, stream: Stream, signs: Tensor
) -> None:
    size, token = stream.scratch, slice(1, 1 + stream.token_width)
    directions = torch.nn.init.orthogonal_(torch.empty(stream.token_width, stream.token_width))
    identity, digest, copied = torch.eye(size), directions[:size], directions[-second.head_dim :]
    write = 2 * WRITE_GAIN * stream.scale  # of values that are read at half their size

    # The previous-token head leaves a digest of that token in the scratch dimensions.
    first.v_proj.weight[:size] = 0
    first.v_proj.weight[:size, token] = digest / 2
    first.o_proj.weight[-size:, :size] = write * identity

    # The induction head matches the current token's digest to those, where RoPE turns slowest.
    queries, keys = (heads[0].mul_(0.1) for heads in _by_rope_pair(second))
    gain = (MATCH_LOGIT / second.scaling / size / WRITE_GAIN) ** 0.5
    queries[:, -size // 2 :, token] = gain * digest.unflatten(0, (2, -1))
    keys[:, -size // 2 :, -size:] = gain * identity.unflatten(0, (2, -1))

    # It writes the token that it finds so that the head, behind the final norm, predicts it.
    second.v_proj.weight[: len(copied)] = 0
    second.v_proj.weight[: len(copied), token] = copied / 2
    second.o_proj.weight[token, : len(copied)] = write * signs[token, None] * copied.T


def _by_rope_pair(attention: LlamaAttention) -> tuple[Tensor, Tensor]:
    """Views of the query and key weights: [heads, cosine or sine, frequency, hidden_size]."""
    shape = (-1, 2, attention.head_dim // 2)
    return attention.q_proj.weight.unflatten(0, shape), attention.k_proj.weight.unflatten(0, shape)
