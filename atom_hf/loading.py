"""`atom_hf.load`: a model and its tokenizer, from wherever and however they are stored."""

from pathlib import Path
from typing import Any

import torch
from transformers import LlamaForCausalLM

from atom_hf.formats import adapters
from atom_hf.formats.configs import BUNDLED, is_stock, locate, read_config
from atom_hf.formats.tokenizer_files import load_tokenizer
from atom_hf.memory import count_values, require_memory
from atom_hf.modeling.modeling_atom import AtomForCausalLM
from atom_hf.modeling.prompts import check_vocabulary
from atom_hf.modeling.strict_loading import find_file, load_strictly, read_json, weight_files

# Files by which a folder loads as a model, whoever wrote them.
MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "adapter_model.safetensors",
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*-of-*.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)


def load(source: str | Path = BUNDLED, **options: Any) -> tuple[Any, Any]:
    """Returns (model, tokenizer) for an Atom, a Llama or a LoRA adapter, in a folder or on the hub.

    Options go to `from_pretrained`; `dtype` is float32 unless given. No code in the source is run.
    """
    source = locate(source, **options)
    options.setdefault("dtype", torch.float32)
    if adapter_file := find_file(source, "adapter_config.json", **options):
        adapter = read_json(adapter_file)
        base_options = options | {"revision": adapter.get("revision"), "subfolder": ""}
        role = f"The base model of {source}, "
        base = locate(adapters.find_base(source, adapter), role, **base_options)
        adapters.check_base(source, base, base_options, **options)
        model, tokenizer = load(base, **base_options)
        model = adapters.attach_adapter(
            adapters.merge_adapter(model), source, adapter_file, **options
        )
        if find_file(source, "tokenizer.json", **options):
            tokenizer = load_tokenizer(source, **options)
    else:
        config, size = read_config(source, **options), getattr(options["dtype"], "itemsize", 2)
        if not options.get("device_map"):
            values = count_values(weight_files(source, **options))
            require_memory(values, size, "Loading", "Use a smaller model.")
        if is_stock(source, config, **options) and config["model_type"] == "llama":
            model = load_strictly(LlamaForCausalLM.from_pretrained, source, **options)
        else:
            model = AtomForCausalLM.from_pretrained(source, **options)
        tokenizer = load_tokenizer(source, **options)
    check_vocabulary(model.config, tokenizer)
    return model, tokenizer
