"""Reads the shape and tensors of a model, if the kernels compute what its `forward` would."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from atom_hf.architecture import is_unmodified_llama

STATIC_ROPE = ("default", "linear", "llama3", "yarn")  # the others change with the length
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Shape:
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    vocab_size: int
    max_positions: int
    rms_norm_eps: float
    attention_scale: float
    rope_scale: float


@dataclass(frozen=True)
class Llama:
    shape: Shape
    embedding: Tensor
    inv_freq: Tensor
    layers: list[list[Tensor]]  # norm, query, key, value, output, norm, gate, up, down
    norm: Tensor
    head: Tensor

    def tensors(self) -> list[Tensor]:
        inner = [tensor for layer in self.layers for tensor in layer]
        head = [] if self.head is self.embedding else [self.head]
        return [self.embedding, self.inv_freq, *inner, self.norm, *head]


def read_llama(model: PreTrainedModel) -> Llama | None:
    """None for anything but a stock Llama on the CPU: an adapter, a hook, a bias, dropout..."""
    if torch.is_autocast_enabled("cpu") or not is_unmodified_llama(model):
        return None
    config, decoder = model.config, model.model
    layers, rope = decoder.layers[: config.num_hidden_layers], decoder.rotary_emb
    if not layers or rope.rope_type not in STATIC_ROPE:
        return None
    if config._attn_implementation not in (None, "eager", "sdpa"):
        return None
    attention = layers[0].self_attn
    shape = Shape(
        config.hidden_size, config.intermediate_size, config.num_attention_heads,
        config.num_key_value_heads, attention.head_dim, config.vocab_size,
        config.max_position_embeddings, decoder.norm.variance_epsilon, attention.scaling,
        rope.attention_scaling,
    )  # fmt: skip
    weights = []
    for layer in layers:
        attention, mlp = layer.self_attn, layer.mlp
        norms = layer.input_layernorm, layer.post_attention_layernorm
        if (
            {norm.variance_epsilon for norm in norms} != {shape.rms_norm_eps}
            or attention.scaling != shape.attention_scale
            or (attention.training and attention.attention_dropout)
        ):
            return None
        parts = [norms[0], attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj]
        parts += [norms[1], mlp.gate_proj, mlp.up_proj, mlp.down_proj]
        weights.append([part.weight for part in parts])
    embedding, head = decoder.embed_tokens.weight, model.lm_head.weight
    llama = Llama(shape, embedding, rope.inv_freq, weights, decoder.norm.weight, head)
    return llama if _matches_shape(llama) and all(map(_is_plain, llama.tensors())) else None


def _is_plain(tensor: Tensor) -> bool:
    dense = type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.is_contiguous()
    return dense and tensor.dtype in DTYPES and tensor.nbytes % 4 == 0


def _matches_shape(llama: Llama) -> bool:
    """The kernels trust the shape, so every tensor is held to it."""
    shape = llama.shape
    hidden, mlp = shape.hidden_size, shape.intermediate_size
    queries, keys = shape.num_heads * shape.head_dim, shape.num_kv_heads * shape.head_dim
    layer = [(hidden,), (queries, hidden), (keys, hidden), (keys, hidden), (hidden, queries)]
    layer += [(hidden,), (mlp, hidden), (mlp, hidden), (hidden, mlp)]
    return (
        all([tensor.shape for tensor in tensors] == layer for tensors in llama.layers)
        and llama.embedding.shape == llama.head.shape == (shape.vocab_size, hidden)
        and llama.norm.shape == (hidden,)
        and 2 * len(llama.inv_freq) == shape.head_dim
        and shape.num_heads % shape.num_kv_heads == 0
    )
