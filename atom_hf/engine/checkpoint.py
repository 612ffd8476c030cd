"""Builds an engine from a checkpoint's config and safetensors files, without torch."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from atom_hf.engine.llama import EMBEDDING, HEAD, Llama, Shape
from atom_hf.engine.scheduler import Engine
from atom_hf.engine.weights import Weights
from atom_hf.modeling.errors import AtomError

Config = Mapping[str, Any]  # as read from config.json

DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}
SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "vocab_size",
    "max_position_embeddings",
)
VARIANTS = ("attention_bias", "mlp_bias", "quantization_config")
DEFAULT_THETA = 10000.0


def supports(config: Config) -> bool:
    """Whether the config spells out a stock Llama with plain RoPE. Torch has to load any other."""
    rope = _rope(config)
    given = [config[name] for name in ("num_key_value_heads", "head_dim") if config.get(name)]
    constants = config.get("rms_norm_eps"), rope.get("rope_theta")
    return (
        config.get("model_type") in ("llama", "atom")
        and all(type(size) is int and size > 0 for size in [*map(config.get, SIZES), *given])
        and all(isinstance(value, int | float) and value > 0 for value in constants)
        and config.get("hidden_act", "silu") in ("silu", "swish")
        and bool(config.get("is_causal", True))
        and not any(map(config.get, VARIANTS))
        and rope.get("rope_type", rope.get("type", "default")) == "default"
        and rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1)) == 1
    )


def _rope(config: Config) -> Config:
    """Version 5 of transformers nests the settings, and version 4 does not."""
    nested = config.get("rope_scaling") or config.get("rope_parameters") or {}
    outer = {"rope_theta": config.get("rope_theta", DEFAULT_THETA)}
    return outer | dict(nested) if isinstance(nested, Mapping) else {}


def open_engine(
    config: Config, arrays: Mapping[str, np.ndarray], quantize: str | None = None
) -> Engine:
    """Takes arrays under Llama's tensor names, with bf16 as uint16. It keeps none of them."""
    if not supports(config):
        raise AtomError("The config is not that of a stock Llama with plain RoPE.")
    hidden, mlp, layers, heads, vocab_size, positions = (config[name] for name in SIZES)
    head_dim = config.get("head_dim") or hidden // heads
    shape = Shape(
        hidden, mlp, layers, heads, config.get("num_key_value_heads") or heads, head_dim,
        vocab_size, positions, config["rms_norm_eps"], head_dim**-0.5,
    )  # fmt: skip
    arrays = dict(arrays)
    if config.get("tie_word_embeddings") and (kept := arrays.keys() & {EMBEDDING, HEAD}):
        arrays = dict.fromkeys((EMBEDDING, HEAD), arrays[min(kept)]) | arrays
    if cause := shape.mismatch({name: array.shape for name, array in arrays.items()}):
        raise AtomError(f"The model's weights do not fit its config: {cause}.")
    for name, array in arrays.items():
        if array.dtype not in DTYPES.values():
            raise AtomError(f"{name} is {array.dtype}, and not float32, float16 or bfloat16.")
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    powers = float(_rope(config)["rope_theta"]) ** exponents.astype(np.float64)
    llama = Llama(shape, arrays, 1 / powers.astype(np.float32))
    return Engine(Weights(llama, quantised=quantize == "int8"))


def read_safetensors(path: str | Path) -> dict[str, np.ndarray]:
    """Views of the memory-mapped file, with bf16 as uint16. The library has no NumPy bf16."""
    try:
        with safe_open(path, "numpy"):  # which checks the header against the file
            file = np.asarray(np.memmap(path, mode="r"))
    except (SafetensorError, OSError) as error:
        raise AtomError(f"{path} is not a whole safetensors file: {error}") from error
    start = 8 + int.from_bytes(file[:8].tobytes(), "little")
    header = json.loads(file[8:start].tobytes())
    header.pop("__metadata__", None)
    arrays = {}
    for name, entry in header.items():
        if entry["dtype"] not in DTYPES:
            raise AtomError(f"{name} in {path} is {entry['dtype']}, and not F32, F16 or BF16.")
        count, offset = math.prod(entry["shape"]), start + entry["data_offsets"][0]
        values = np.frombuffer(file, DTYPES[entry["dtype"]], count, offset)
        arrays[name] = values.reshape(entry["shape"])
    return arrays
