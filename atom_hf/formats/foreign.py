"""Loads checkpoints that are not in Llama's layout: the published Atom, Horizon and their kin."""

import copy
import logging
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, load_file
from transformers import CONFIG_MAPPING, GenerationConfig, PreTrainedTokenizerFast

from atom_hf.formats.aliases import CONFIG_KEYS, NEUTRAL
from atom_hf.formats.configs import ModelFolder, story_generation_config
from atom_hf.formats.options import ASSUMED, CHOICES
from atom_hf.formats.roles import QKV, Checkpoint, WeightLayout
from atom_hf.formats.scoring import detect_layout
from atom_hf.formats.sources import HUB_OPTIONS, locate, set_name
from atom_hf.formats.tokenizer_files import read_tokenizer
from atom_hf.modeling.configuration_atom import AtomConfig, is_published
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.prompts import check_vocabulary
from atom_hf.modeling.strict_loading import load_strictly

logger = logging.getLogger(__name__)

MAY_BE_ZERO = ("tie_word_embeddings", "eos_token_id")
# A model keeps its file mapped, and Windows lets no one replace or remove a mapped file.
MAPS_FILES = sys.platform != "win32"


def load_any_layout(
    from_pretrained: Callable[..., Any], source: str | Path | None, **options: Any
) -> Any:
    """The loader behind `AtomForCausalLM.from_pretrained`."""
    if source is None:
        return load_strictly(from_pretrained, None, **options)
    hub = {key: options.pop(key) for key in HUB_OPTIONS if key in options}
    folder = locate(source, **hub)
    if options.get("config") is None:
        loaded = load_folder(from_pretrained, ModelFolder.open(folder), **options)
    else:
        loaded = load_strictly(from_pretrained, folder, **options)
    model = loaded[0] if options.get("output_loading_info") else loaded
    set_name(source, model, model.config)
    return loaded


def load_folder(from_pretrained: Callable[..., Any], folder: ModelFolder, **options: Any) -> Any:
    """Loads it through a stock `from_pretrained`, translating it first if it is not a Llama's."""
    source, stored = str(folder.path), folder.config
    if folder.is_stock:
        unmapped = {} if MAPS_FILES else {"disable_mmap": True}
        return load_strictly(from_pretrained, source, **unmapped | options)
    kind = stored.get("model_type")
    if kind in CONFIG_MAPPING and kind not in ("atom", "llama") and "auto_map" not in stored:
        raise AtomError(f"{source} is a {kind} model. Only Atom and Llama-style models are read.")
    overrides = {name: options.pop(name) for name in ASSUMED if name in options}
    chosen = {name: options.pop(name) for name in CHOICES if name in options}
    for name, choice in chosen.items():
        if choice not in CHOICES[name]:
            raise AtomError(f"{name} must be {' or '.join(CHOICES[name])}, not {choice!r}.")
    shards = [load_file(file) if MAPS_FILES else load(file.read_bytes()) for file in folder.weights]
    tensors = {name: tensor for shard in shards for name, tensor in shard.items()}
    checkpoint = Checkpoint(source, tensors)
    # The Atom card gives its code, so there is nothing to find out or to assume.
    documented = (
        is_published(stored) and checkpoint.names.get((0, QKV)) == "blocks.0.attn.qkv.weight"
    )
    known = {"tie_word_embeddings": True} | ASSUMED if documented else {}
    config = _translate_config(checkpoint, known | _settings(source, stored) | overrides)
    checkpoint.check(config)

    def build(layout: WeightLayout, **more: Any) -> Any:
        weights = checkpoint.as_llama(config, layout)
        own = {"config": copy.deepcopy(config), "state_dict": weights}
        return load_strictly(from_pretrained, None, **more | own)

    layout = WeightLayout(**chosen)
    if documented:
        generation = story_generation_config(config.eos_token_id)
    else:
        tokenizer = read_tokenizer(folder.path, stored)
        generation = _generation_config(folder, tokenizer)
        config.eos_token_id, config.bos_token_id = generation.eos_token_id, tokenizer.bos_token_id
        check_vocabulary(config, tokenizer)
        if unknown := [name for name in checkpoint.ambiguities(config) if name not in chosen]:
            in_fp32 = partial(build, dtype=torch.float32)
            layout = detect_layout(source, unknown, chosen, in_fp32, tokenizer)
    config.name_or_path = source
    return build(layout, **{"generation_config": generation} | options)


def _settings(source: str, stored: dict[str, Any]) -> dict[str, Any]:
    """What the config says, under our names."""
    rope = stored.get("rope_parameters") or stored.get("rope_scaling") or {}
    plain = isinstance(rope, dict) and rope.get("factor", 1) == 1
    if not plain or rope.get("rope_type", rope.get("type", "default")) != "default":
        raise AtomError(f"{source}: config.json scales RoPE, which is read only in a stock Llama.")
    stored, settings = stored | rope, {}
    for key, neutral in NEUTRAL.items():
        if stored.get(key) not in (None, neutral):
            raise AtomError(f"{source}: config.json sets {key}, which no Llama has.")
    for name, keys in CONFIG_KEYS.items():
        if found := [key for key in keys.split() if stored.get(key) is not None]:
            value = settings[name] = stored[found[0]]
            if name == "hidden_act":
                fits = str(value).lower() in ("silu", "swiglu", "swish")
            elif name == "eos_token_id" and isinstance(value, list):
                fits = all(isinstance(token, int) for token in value)
            else:
                kinds = int | float if name in ASSUMED else int
                fits = isinstance(value, kinds) and (value > 0 or name in MAY_BE_ZERO)
            if not fits:
                raise AtomError(f"{source}: config.json's {found[0]} cannot be {value!r}.")
    settings.pop("hidden_act", None)
    return settings


def _translate_config(checkpoint: Checkpoint, settings: dict[str, Any]) -> AtomConfig:
    """The tensors' shapes fill in what the config leaves out."""
    source, embedding = checkpoint.source, checkpoint.get(None, "embed_tokens")
    queries = checkpoint.get(0, "o_proj").shape[-1]
    if "head_dim" in settings:
        settings.setdefault("num_attention_heads", max(1, queries // settings["head_dim"]))
    for name in ("num_attention_heads", "max_position_embeddings"):
        if name not in settings:
            raise AtomError(f"{source}: the tensors cannot tell {name}. Add it to config.json.")
    heads, head = settings["num_attention_heads"], checkpoint.names.get((None, "lm_head"))
    head_dim = settings.setdefault("head_dim", queries // heads)
    fused = (0, QKV) in checkpoint.names
    keys = (
        (len(checkpoint.get(0, QKV)) - queries) // 2 if fused else len(checkpoint.get(0, "k_proj"))
    )
    num_kv_heads = settings.setdefault("num_key_value_heads", max(1, keys // max(1, head_dim)))
    if not head_dim or head_dim % 2 or heads % num_kv_heads:
        raise AtomError(f"{source}: config.json's {heads} heads do not fit the attention's width.")
    same = head is None or torch.equal(checkpoint.tensors[head], embedding)
    if settings.setdefault("tie_word_embeddings", same) and not same:
        raise AtomError(f"{source}: {head} differs from the embedding, but the model ties them.")
    if "rope_theta" not in settings and (base := checkpoint.rope_base(head_dim)):
        settings["rope_theta"] = base
        logger.warning(f"{source}: read rope_theta={base:g} from its stored RoPE table.")
    if assumed := [f"{name}={value:g}" for name, value in ASSUMED.items() if name not in settings]:
        logger.warning(f"{source}: assumed {', '.join(assumed)}, which its files do not give.")
    shape = {
        "vocab_size": len(embedding),
        "hidden_size": embedding.shape[-1],
        "num_hidden_layers": checkpoint.layers,
        "intermediate_size": checkpoint.get(0, "down_proj").shape[-1],
    }
    settings = shape | ASSUMED | settings
    floats = {name: float(settings[name]) for name in ASSUMED}
    tied = {"tie_word_embeddings": bool(settings["tie_word_embeddings"])}
    return AtomConfig(**settings | floats | tied)


def _generation_config(folder: ModelFolder, tokenizer: PreTrainedTokenizerFast) -> GenerationConfig:
    has_one = (folder.path / "generation_config.json").exists()
    generation = GenerationConfig.from_pretrained(folder.path) if has_one else GenerationConfig()
    # A list is deliberate. A single id may be a library's default, so the tokenizer's stands.
    ends = [tokenizer.eos_token_id]
    for ids in (generation.eos_token_id, folder.config.get("eos_token_id")):
        if isinstance(ids, list):
            ends += [token for token in ids if token not in ends]
    generation.eos_token_id = ends if len(ends) > 1 else ends[0]
    generation.bos_token_id = tokenizer.bos_token_id
    generation.pad_token_id = tokenizer.pad_token_id
    return generation
