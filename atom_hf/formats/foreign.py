"""Loads checkpoints that are not in Llama's layout: the published Atom, Horizon and their kin."""

import copy
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import CONFIG_MAPPING, GenerationConfig

from atom_hf.formats.configs import is_published, is_stock, read_config, story_generation_config
from atom_hf.formats.roles import CHOICES, QKV, Checkpoint, Reading
from atom_hf.formats.scoring import settle
from atom_hf.formats.spellings import CONFIG_KEYS, NEUTRAL
from atom_hf.formats.tokenizer_files import load_tokenizer
from atom_hf.modeling.configuration_atom import AtomConfig
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.prompts import check_vocabulary
from atom_hf.modeling.strict_loading import HUB_OPTIONS, find_file, load_strictly, weight_files

logger = logging.getLogger(__name__)

ASSUMED = {"rms_norm_eps": 1e-6, "rope_theta": 10000.0}  # as in Atom
READING_OPTIONS = (*CHOICES, *ASSUMED)


def load_any_layout(from_pretrained: Callable[..., Any], source: Any, **options: Any) -> Any:
    """The loader behind `AtomForCausalLM.from_pretrained`."""
    if source is None or options.get("config") is not None:
        return load_strictly(from_pretrained, source, **options)
    stored = read_config(source, **options)
    if is_stock(source, stored, **options):
        return load_strictly(from_pretrained, source, **options)
    kind = stored.get("model_type")
    if kind in CONFIG_MAPPING and kind not in ("atom", "llama") and "auto_map" not in stored:
        raise AtomError(f"{source} is a {kind} model. Only Atom and Llama-style models are read.")
    given = {name: options.pop(name) for name in READING_OPTIONS if name in options}
    answers = {name: given.pop(name) for name in CHOICES if name in given}
    for name, answer in answers.items():
        if answer not in CHOICES[name]:
            raise AtomError(f"{name} must be {' or '.join(CHOICES[name])}, not {answer!r}.")
    hub = {key: options.pop(key) for key in HUB_OPTIONS if key in options}
    tensors = {k: v for file in weight_files(source, **hub) for k, v in load_file(file).items()}
    checkpoint = Checkpoint(str(source), tensors)
    # The Atom card gives its code, so there is nothing to find out or to assume.
    documented = (
        is_published(stored) and checkpoint.names.get((0, QKV)) == "blocks.0.attn.qkv.weight"
    )
    known = {"tie_word_embeddings": True} | ASSUMED if documented else {}
    config = _translate_config(checkpoint, known | _settings(source, stored) | given)
    checkpoint.check(config)

    def build(reading: Reading, **more: Any) -> Any:
        weights = checkpoint.as_llama(config, reading)
        own = {"config": copy.deepcopy(config), "state_dict": weights}
        return load_strictly(from_pretrained, None, **more, **own)

    reading = Reading(**answers)
    if documented:
        generation = story_generation_config(config.eos_token_id)
    else:
        tokenizer = load_tokenizer(source, **hub)
        generation = _generation_config(source, tokenizer, stored.get("eos_token_id"), hub)
        config.eos_token_id, config.bos_token_id = generation.eos_token_id, tokenizer.bos_token_id
        check_vocabulary(config, tokenizer)
        if questions := [name for name in checkpoint.open_questions(config) if name not in answers]:
            exact = {"dtype": torch.float32}
            reading = settle(
                str(source), questions, answers, lambda r: build(r, **exact), tokenizer
            )
    config.name_or_path = str(source)
    return build(reading, **{"generation_config": generation} | options)


def _settings(source: str | Path, stored: dict[str, Any]) -> dict[str, Any]:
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
                fits = isinstance(value, kinds) and (value > 0 or name[:3] in ("tie", "eos"))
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
    width = settings.setdefault("head_dim", queries // heads)
    fused = (0, QKV) in checkpoint.names
    keys = (
        (len(checkpoint.get(0, QKV)) - queries) // 2 if fused else len(checkpoint.get(0, "k_proj"))
    )
    key_heads = settings.setdefault("num_key_value_heads", max(1, keys // max(1, width)))
    if not width or width % 2 or heads % key_heads:
        raise AtomError(f"{source}: config.json's {heads} heads do not fit the attention's width.")
    same = head is None or torch.equal(checkpoint.tensors[head], embedding)
    if settings.setdefault("tie_word_embeddings", same) and not same:
        raise AtomError(f"{source}: {head} differs from the embedding, but the model ties them.")
    if "rope_theta" not in settings and (base := checkpoint.rope_base(width)):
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


def _generation_config(source: str | Path, tokenizer: Any, end: Any, hub: dict[str, Any]) -> Any:
    stored = find_file(source, "generation_config.json", **hub)
    generation = GenerationConfig.from_pretrained(stored.parent) if stored else GenerationConfig()
    # A list is deliberate. A single id may be a library's default, so the tokenizer's stands.
    listed = [ids for ids in (generation.eos_token_id, end) if isinstance(ids, list)]
    ends = list(dict.fromkeys([tokenizer.eos_token_id, *(i for ids in listed for i in ids)]))
    generation.eos_token_id = ends if len(ends) > 1 else ends[0]
    generation.bos_token_id, generation.pad_token_id = (
        tokenizer.bos_token_id,
        tokenizer.pad_token_id,
    )
    return generation
