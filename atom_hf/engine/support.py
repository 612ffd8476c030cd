"""Whether the kernels compute what a model's own `forward` would, and which tensors they need."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks
from transformers.activations import ACT2CLS
from transformers.models.llama import modeling_llama as llama

STOCK = (llama.LlamaForCausalLM, llama.LlamaModel, llama.LlamaDecoderLayer, llama.LlamaAttention)
STOCK_PARTS = (llama.LlamaMLP, llama.LlamaRMSNorm, llama.LlamaRotaryEmbedding, ACT2CLS["silu"])
KINDS = (*STOCK, *STOCK_PARTS, nn.Linear, nn.Embedding, nn.ModuleList, nn.SiLU)
FORWARDS = {  # less any that a program has already replaced
    kind.forward
    for kind in KINDS
    if kind.forward.__module__.startswith(("torch.", "transformers."))
}
# These stay on a model once hidden states have been asked of it, and change nothing.
RECORDERS = "transformers.utils.output_capturing"
FIXED_ROPE = ("default", "linear", "llama3", "yarn")  # the others change with the length
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Shape:
    width: int
    mlp: int
    heads: int
    key_heads: int
    head_width: int
    vocabulary: int
    context: int
    epsilon: float
    attention_scale: float
    rope_scale: float


@dataclass(frozen=True)
class Llama:
    shape: Shape
    embedding: Tensor
    frequencies: Tensor
    layers: list[list[Tensor]]  # norm, query, key, value, output, norm, gate, up, down
    norm: Tensor
    head: Tensor

    def tensors(self) -> list[Tensor]:
        inner = [tensor for layer in self.layers for tensor in layer]
        head = [] if self.head is self.embedding else [self.head]
        return [self.embedding, self.frequencies, *inner, self.norm, *head]


def read_llama(model: Any) -> Llama | None:
    """None for anything but a stock Llama on the CPU: an adapter, a hook, a bias, dropout..."""
    patched = hooks._global_forward_hooks or hooks._global_forward_pre_hooks
    if patched or torch.is_autocast_enabled("cpu") or not isinstance(model, STOCK[0]):
        return None
    if not all(map(_is_stock, model.modules())):
        return None
    config, decoder = model.config, model.model
    layers, rope = decoder.layers[: config.num_hidden_layers], decoder.rotary_emb
    if not layers or rope.rope_type not in FIXED_ROPE or not getattr(config, "is_causal", True):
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
            {norm.variance_epsilon for norm in norms} != {shape.epsilon}
            or attention.scaling != shape.attention_scale
            or (attention.training and attention.attention_dropout)
        ):
            return None
        parts = (norms[0], attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj)
        parts += (norms[1], mlp.gate_proj, mlp.up_proj, mlp.down_proj)  # type: ignore[assignment]
        weights.append([part.weight for part in parts])
    ends = decoder.norm.weight, model.lm_head.weight
    found = Llama(shape, decoder.embed_tokens.weight, rope.inv_freq, weights, *ends)
    return found if _fits(found) and all(map(_is_plain, found.tensors())) else None


def _is_stock(module: nn.Module) -> bool:
    state = vars(module)
    hooked = any(
        getattr(hook, "__module__", "") != RECORDERS for hook in module._forward_hooks.values()
    )
    changed = hooked or "forward" in state or module._forward_pre_hooks
    extras = module._parameters.get("bias") is not None or state.get("max_norm")
    return type(module).forward in FORWARDS and not changed and not extras


def _is_plain(tensor: Tensor) -> bool:
    dense = type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.is_contiguous()
    return dense and tensor.dtype in DTYPES and tensor.nbytes % 4 == 0


def _fits(found: Llama) -> bool:
    """The kernels trust the shape, so every tensor is held to it."""
    shape = found.shape
    width, mlp = shape.width, shape.mlp
    queries, keys = shape.heads * shape.head_width, shape.key_heads * shape.head_width
    layer = [(width,), (queries, width), (keys, width), (keys, width), (width, queries)]
    layer += [(width,), (mlp, width), (mlp, width), (width, mlp)]
    return (
        all([tensor.shape for tensor in tensors] == layer for tensors in found.layers)
        and found.embedding.shape == found.head.shape == (shape.vocabulary, width)
        and (found.norm.shape, 2 * len(found.frequencies)) == ((width,), shape.head_width)
        and shape.heads % shape.key_heads == 0
    )
