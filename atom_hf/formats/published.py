"""Reads the layout in which Atom is published: a D/L/H/T/VOCAB config and a fused qkv."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import GenerationConfig

from atom_hf.modeling.configuration_atom import PUBLISHED_KEYS, AtomConfig
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.strict_loading import (
    HUB_OPTIONS,
    find_file,
    load_strictly,
    read_json,
    refuse_misfits,
    weight_files,
)


def story_generation_config(end_id: int) -> GenerationConfig:
    """The sampling settings of the Atom card."""
    settings = {"do_sample": True, "temperature": 0.7, "top_k": 50, "max_new_tokens": 400}
    return GenerationConfig(**settings, eos_token_id=end_id, pad_token_id=end_id)


def read_config(source: str | Path, **options: Any) -> dict[str, Any]:
    if not (file := find_file(source, "config.json", **options)):
        raise AtomError(f"{source} has no config.json, so it is not a model.")
    return dict(read_json(file))


def is_published(config: dict[str, Any]) -> bool:
    return "hidden_size" not in config and bool(config.keys() & PUBLISHED_KEYS)


def load_any_layout(from_pretrained: Callable[..., Any], source: Any, **options: Any) -> Any:
    """The loader behind `AtomForCausalLM.from_pretrained`."""
    if source is None or options.get("config") is not None:
        return load_strictly(from_pretrained, source, **options)
    stored = read_config(source, **options)
    if not is_published(stored):
        if stored.get("model_type") not in ("atom", "llama"):
            raise AtomError(
                f"{source} is neither an Atom nor a Llama model: its config.json has model_type "
                f"{stored.get('model_type')!r} and none of {', '.join(PUBLISHED_KEYS)}."
            )
        return load_strictly(from_pretrained, source, **options)
    config = _translate_config(source, stored)
    tensors: dict[str, Tensor] = {}
    for file in weight_files(source, **options):
        tensors |= load_file(file)
    weights = _translate_weights(source, tensors, config)
    options = {key: value for key, value in options.items() if key not in HUB_OPTIONS}
    options.setdefault("generation_config", story_generation_config(stored["eos_token_id"]))
    config.name_or_path = str(source)
    return load_strictly(from_pretrained, None, **options, config=config, state_dict=weights)


def _translate_config(source: str | Path, stored: dict[str, Any]) -> AtomConfig:
    for key in (*PUBLISHED_KEYS, "eos_token_id"):
        if not isinstance(stored.get(key), int) or stored[key] < (key in PUBLISHED_KEYS):
            raise AtomError(f"{source}: config.json needs a whole number for {key}.")
    if stored["D"] % (2 * stored["H"]):
        raise AtomError(f"{source}: config.json's D must be a multiple of twice H.")
    return AtomConfig(**{key: stored[key] for key in (*PUBLISHED_KEYS, "eos_token_id")})


def _translate_weights(
    source: str | Path, tensors: dict[str, Tensor], config: AtomConfig
) -> dict[str, Tensor]:
    # The tied matrix is stored under either name, or both.
    if (head := tensors.pop("head.weight", None)) is not None and not torch.equal(
        tensors.setdefault("emb.weight", head), head
    ):
        raise AtomError(f"{source}: head.weight differs from emb.weight, but Atom ties them.")

    # Published name -> (shape, the Llama modules that it holds, stacked by rows).
    width, mlp = config.hidden_size, config.intermediate_size
    block: dict[str, tuple[tuple[int, ...], list[str]]] = {
        "n1.w": ((width,), ["input_layernorm"]),
        "n2.w": ((width,), ["post_attention_layernorm"]),
        "attn.qkv.weight": ((3 * width, width), [f"self_attn.{part}_proj" for part in "qkv"]),
        "attn.o.weight": ((width, width), ["self_attn.o_proj"]),
        "mlp.w1.weight": ((mlp, width), ["mlp.gate_proj"]),
        "mlp.w3.weight": ((mlp, width), ["mlp.up_proj"]),
        "mlp.w2.weight": ((width, mlp), ["mlp.down_proj"]),
    }
    layout = {
        f"blocks.{layer}.{name}": (shape, [f"layers.{layer}.{module}" for module in modules])
        for layer in range(config.num_hidden_layers)
        for name, (shape, modules) in block.items()
    }
    layout["emb.weight"] = ((config.vocab_size, width), ["embed_tokens"])
    layout["norm.w"] = ((width,), ["norm"])

    misshapen = [
        (name, tensors[name].shape, shape)
        for name, (shape, _) in layout.items()
        if name in tensors and tensors[name].shape != shape
    ]
    refuse_misfits(source, layout.keys() - tensors, tensors.keys() - layout, misshapen)
    return {
        f"model.{module}.weight": part.clone()
        for name, (_, modules) in layout.items()
        for module, part in zip(modules, tensors[name].chunk(len(modules)), strict=True)
    }
