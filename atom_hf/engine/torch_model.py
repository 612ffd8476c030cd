"""Runs a loaded torch model on the engine, if the kernels compute what its `forward` would."""

import ctypes
import os
import threading
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from atom_hf.architecture import is_unmodified_llama
from atom_hf.engine.fingerprint import fingerprint
from atom_hf.engine.llama import Llama, Shape
from atom_hf.engine.scheduler import Engine
from atom_hf.engine.weights import Weights
from atom_hf.modeling.locks import holding

STATIC_ROPE = ("default", "linear", "llama3", "yarn")  # the others change with the length
DTYPES = {torch.float32: np.float32, torch.float16: np.float16, torch.bfloat16: np.uint16}

# For each model: what its engines were built from, and the engines by `quantize`.
_ENGINES: WeakKeyDictionary[PreTrainedModel, tuple[object, dict[bool, Engine]]]
_ENGINES = WeakKeyDictionary()
_lock = threading.RLock()  # so that callers who arrive together share one engine


def engine_for(model: PreTrainedModel, quantize: str | None = None) -> Engine | None:
    """The same engine for as long as the weights are the same, or None if torch must run them."""
    if not (found := read_llama(model)):
        return None
    shape, tensors, inv_freq = found

    def shared_engine() -> Engine:
        current = fingerprint([*tensors.values(), inv_freq])
        if model not in _ENGINES or _ENGINES[model][0] != (shape, current):
            _ENGINES[model] = (shape, current), {}
        engines, quantised = _ENGINES[model][1], quantize == "int8"
        if quantised not in engines:
            places = dict(zip(tensors, (place for (place, _), _ in current), strict=False))
            arrays = {name: _view(tensor, places[name]) for name, tensor in tensors.items()}
            llama = Llama(shape, arrays, inv_freq.float().clone().numpy())
            engines[quantised] = Engine(Weights(llama, quantised))
        return engines[quantised]

    engine = holding(_lock, shared_engine)
    # A hook that generates cannot wait for the step that it is part of.
    return Engine(engine.weights) if engine.is_calling_hook() else engine


def _view(tensor: Tensor, place: int) -> np.ndarray:
    """By address, since `Tensor.numpy` counts as a write."""
    memory = (ctypes.c_char * tensor.nbytes).from_address(place)
    return np.frombuffer(memory, DTYPES[tensor.dtype]).reshape(tensor.shape)


def read_llama(model: PreTrainedModel) -> tuple[Shape, dict[str, Tensor], Tensor] | None:
    """The shape, the named weights and RoPE's frequencies.

    None for anything but a stock Llama on the CPU: an adapter, a hook, a bias, dropout...
    """
    if torch.is_autocast_enabled("cpu") or not is_unmodified_llama(model):
        return None
    config, decoder = model.config, model.model
    layers, rope = list(decoder.layers)[: config.num_hidden_layers], decoder.rotary_emb
    if not layers or rope.rope_type not in STATIC_ROPE:
        return None
    if config._attn_implementation not in (None, "eager", "sdpa"):
        return None
    attention = layers[0].self_attn
    shape = Shape(
        config.hidden_size, config.intermediate_size, len(layers), config.num_attention_heads,
        config.num_key_value_heads, attention.head_dim, config.vocab_size,
        config.max_position_embeddings, decoder.norm.variance_epsilon, attention.scaling,
        rope.attention_scaling,
    )  # fmt: skip
    weights = [decoder.embed_tokens.weight, decoder.norm.weight, model.lm_head.weight]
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
        weights += [part.weight for part in parts]
    tensors = dict(zip(shape.tensors(), weights, strict=True))
    if shape.mismatch({name: tensor.shape for name, tensor in tensors.items()}):
        return None
    fits = rope.inv_freq.shape == (shape.head_dim // 2,)
    is_plain = all(map(_is_plain, [*weights, rope.inv_freq]))
    return (shape, tensors, rope.inv_freq) if fits and is_plain else None


def _is_plain(tensor: Tensor) -> bool:
    dense = type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.is_contiguous()
    return dense and tensor.dtype in DTYPES and tensor.nbytes % 4 == 0


def _unlock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock)
