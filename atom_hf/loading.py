"""`atom_hf.load`: a model and its tokenizer, from wherever and however they are stored."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from transformers import PreTrainedModel, PreTrainedTokenizerFast
from transformers.utils.logging import set_tqdm_hook

from atom_hf import prompt_formats
from atom_hf.devices import choose_device
from atom_hf.formats import adapters
from atom_hf.formats.configs import ModelFolder
from atom_hf.formats.foreign import load_folder
from atom_hf.formats.recorded_prompts import infer_prompt_format
from atom_hf.formats.sources import BUNDLED, HUB_OPTIONS, locate, set_name
from atom_hf.formats.tokenizer_files import load_tokenizer, read_tokenizer
from atom_hf.memory import require_memory
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.modeling_atom import AtomForCausalLM, EngineGenerationMixin
from atom_hf.modeling.prompts import check_vocabulary
from atom_hf.modeling.strict_loading import read_json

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


class LlamaForCausalLM(EngineGenerationMixin, hf.LlamaForCausalLM):
    """A stock Llama whose `generate` uses the engine. It has the name that a save records."""


def load(
    source: str | Path = BUNDLED, *, device: str | torch.device | None = None, **options: Any
) -> tuple[PreTrainedModel, PreTrainedTokenizerFast]:
    """Returns (model, tokenizer) for an Atom, a Llama or a LoRA adapter, in a folder or on the hub.

    The model is on the CPU unless `device` names another; "auto" is a GPU if there is one. Other
    options go to `from_pretrained`; `dtype` is float32 unless given. No code in the source is run.
    """
    if device is not None and options.get("device_map"):
        raise AtomError("Pass device or device_map, not both.")
    target = None if device is None else choose_device(device)
    hub = {key: options.pop(key) for key in HUB_OPTIONS if key in options}
    model, tokenizer = _load(source, Path(locate(source, **hub)), hub, options)
    return (model if target is None else model.to(target)), tokenizer


def load_merged(
    source: str | Path, folder: Path, device: str
) -> tuple[PreTrainedModel, PreTrainedTokenizerFast]:
    """From where `locate` found it, with any adapter merged for the fast decoders."""
    model, tokenizer = _load(source, folder, {}, {})
    return adapters.merge_adapter(model).to(device), tokenizer


@contextmanager
def without_progress_bars() -> Iterator[None]:
    earlier = set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(earlier)


@without_progress_bars()
def _load(
    source: str | Path, folder: Path, hub: dict[str, Any], options: dict[str, Any]
) -> tuple[PreTrainedModel, PreTrainedTokenizerFast]:
    options = {"dtype": torch.float32} | options
    if (folder / "adapter_config.json").exists():
        adapter = read_json(folder / "adapter_config.json")
        base = adapters.find_base(folder, adapter)
        hub = hub | {"revision": adapter.get("revision"), "subfolder": ""}
        base_folder = locate(base, f"The base model of {source}, ", **hub)
        adapters.check_base(folder, base_folder, base)
        model, tokenizer = _load(base, Path(base_folder), hub, options)
        model = adapters.attach_adapter(adapters.merge_adapter(model), folder)
        if (folder / "tokenizer.json").exists():
            tokenizer = load_tokenizer(folder)
            set_name(source, tokenizer)
    else:
        stored = ModelFolder.open(folder)
        if not options.get("device_map"):
            bytes_each = getattr(options["dtype"], "itemsize", 2)
            require_memory(stored.parameters, bytes_each, "Loading", "Use a smaller model.")
        if stored.is_stock and stored.config["model_type"] == "llama":
            from_pretrained = LlamaForCausalLM.from_pretrained
        else:  # the stock method, since Atom's own would locate and open the folder again
            from_pretrained = super(AtomForCausalLM, AtomForCausalLM).from_pretrained
        model = load_folder(from_pretrained, stored, **options)
        tokenizer = read_tokenizer(folder, stored.config)
        set_name(source, model, model.config, tokenizer)
    check_vocabulary(model.config, tokenizer)
    if prompt_formats.KEY not in tokenizer.init_kwargs:
        infer_prompt_format(tokenizer, folder)
    return model, tokenizer
