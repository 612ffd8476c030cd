"""A Llama as the engine takes it: a shape, and NumPy arrays under the stock tensor names."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

EMBEDDING, NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"


@dataclass(frozen=True)
class Shape:
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    vocab_size: int
    max_positions: int
    rms_norm_eps: float
    attention_scale: float
    rope_scale: float = 1.0

    def layer_tensors(self, index: int) -> dict[str, tuple[int, ...]]:
        """Names and shapes, in the order of use."""
        hidden, mlp = self.hidden_size, self.intermediate_size
        queries, keys = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        parts = {
            "input_layernorm": (hidden,),
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "post_attention_layernorm": (hidden,),
            "mlp.gate_proj": (mlp, hidden),
            "mlp.up_proj": (mlp, hidden),
            "mlp.down_proj": (hidden, mlp),
        }
        return {f"model.layers.{index}.{part}.weight": size for part, size in parts.items()}

    def tensors(self) -> dict[str, tuple[int, ...]]:
        table = (self.vocab_size, self.hidden_size)
        sizes = {EMBEDDING: table, NORM: (self.hidden_size,), HEAD: table}
        for index in range(self.num_layers):
            sizes |= self.layer_tensors(index)
        return sizes

    def mismatch(self, found: Mapping[str, tuple[int, ...]]) -> str | None:
        """What keeps tensors of these names and shapes from the kernels, which trust this shape."""
        if self.head_dim % 2 or self.num_heads % self.num_kv_heads:
            return "its heads have an odd size, or do not divide among the key-value heads"
        expected = self.tensors()
        for name, size in expected.items():
            if name not in found:
                return f"{name} is missing"
            if found[name] != size:
                return f"{name} has the shape {tuple(found[name])}, and the config implies {size}"
        extra = found.keys() - expected.keys()
        return f"{min(extra)} is not a tensor of a Llama" if extra else None


@dataclass(frozen=True)
class Llama:
    shape: Shape
    arrays: Mapping[str, np.ndarray]  # float32, float16, or bfloat16 as uint16 bits
    inv_freq: np.ndarray  # [head_dim / 2], RoPE's frequencies


def as_float32(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.uint16:
        return (array.astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float32, copy=False)
