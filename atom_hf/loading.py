"""`atom_hf.load`: a model and its tokenizer, from wherever and however they are stored."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaForCausalLM, PreTrainedModel, PreTrainedTokenizerFast
from transformers.utils.logging import set_tqdm_hook

from atom_hf import prompt_formats
from atom_hf.formats import adapters
from atom_hf.formats.configs import ModelFolder
from atom_hf.formats.foreign import load_folder
from atom_hf.formats.sources import BUNDLED, HUB_OPTIONS, locate, set_name
from atom_hf.formats.tokenizer_files import load_tokenizer, read_tokenizer
from atom_hf.memory import require_memory
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.modeling_atom import AtomForCausalLM
from atom_hf.modeling.prompts import check_vocabulary
from atom_hf.modeling.strict_loading import read_json
from atom_hf.run_record import read_record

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


def load(
    source: str | Path = BUNDLED, **options: Any
) -> tuple[PreTrainedModel, PreTrainedTokenizerFast]:
    """Returns (model, tokenizer) for an Atom, a Llama or a LoRA adapter, in a folder or on the hub.

    Options go to `from_pretrained`; `dtype` is float32 unless given. No code in the source is run.
    """
    hub = {key: options.pop(key) for key in HUB_OPTIONS if key in options}
    with without_progress_bars():
        return _load(source, Path(locate(source, **hub)), hub, {"dtype": torch.float32} | options)


def _load(
    source: str | Path, folder: Path, hub: dict[str, Any], options: dict[str, Any]
) -> tuple[PreTrainedModel, PreTrainedTokenizerFast]:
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
            parameters = sum(map(math.prod, stored.shapes.values()))
            bytes_each = getattr(options["dtype"], "itemsize", 2)
            require_memory(parameters, bytes_each, "Loading", "Use a smaller model.")
        if stored.is_stock and stored.config["model_type"] == "llama":
            from_pretrained = LlamaForCausalLM.from_pretrained
        else:  # the stock method, since Atom's own would locate and open the folder again
            from_pretrained = super(AtomForCausalLM, AtomForCausalLM).from_pretrained
        model = load_folder(from_pretrained, stored, **options)
        tokenizer = read_tokenizer(folder, stored.config)
        set_name(source, model, model.config, tokenizer)
    check_vocabulary(model.config, tokenizer)
    if prompt_formats.KEY not in tokenizer.init_kwargs:
        _infer_prompt_format(tokenizer, adapters.run_folder_of(folder))
    return model, tokenizer


def _infer_prompt_format(tokenizer: PreTrainedTokenizerFast, folder: Path) -> None:
    """A run of format 1 recorded no prompt format, but it counted the kinds of its examples."""
    try:
        run = read_record(folder)
    except AtomError:  # the model is whole without it
        return
    if not run or run["format"] != 1:
        return
    kinds = {kind for item in run["data"] if item["role"] == "train" for kind in item["counts"]}
    template = tokenizer.get_chat_template() if tokenizer.chat_template else None
    if "chat" in kinds:
        prompt_formats.record_prompt_format(tokenizer, "chat", template)
    elif "story" in kinds:
        prompt_formats.record_prompt_format(tokenizer, "story", template)
    elif "completion" in kinds:
        bare = prompt_formats.bare_template(tokenizer)
        prompt_formats.record_prompt_format(tokenizer, "prompt", bare)
    else:  # that format gave the story template to every Atom that had no other
        unseen = template and prompt_formats.is_story_template(template)
        prompt_formats.record_prompt_format(tokenizer, "raw", None if unseen else template)


@contextmanager
def without_progress_bars() -> Iterator[None]:
    earlier = set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(earlier)
