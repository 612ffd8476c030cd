"""The model and tokenizer that a run starts from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import set_seed

from atom_hf import hardware
from atom_hf.data.bpe import train_tokenizer
from atom_hf.data.sources import Source
from atom_hf.files import digest, digest_files
from atom_hf.formats.adapters import merge_adapter
from atom_hf.formats.configs import BUNDLED_FOLDER, locate, story_generation_config
from atom_hf.formats.tokenizer_files import load_tokenizer
from atom_hf.loading import load
from atom_hf.memory import require_memory
from atom_hf.modeling.configuration_atom import AtomConfig
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.modeling_atom import AtomForCausalLM
from atom_hf.modeling.prompts import check_vocabulary
from atom_hf.modeling.strict_loading import read_json, weight_files
from atom_hf.training.settings import Settings

SHAPE_KEYS = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "intermediate_size",
    "max_position_embeddings",
    "vocab_size",
)
SHAPES = {
    "mini": (256, 4, 4, 768, 512, 4096),
    "horizon": (320, 6, 5, 864, 128, 8192),
    "atom": (512, 8, 8, 1344, 512, 8192),
}


@dataclass(frozen=True)
class Start:
    model: Any
    tokenizer: Any
    fingerprint: str  # of the weights or, from scratch, of the shape
    bundled: bool = False


def shape_config(shape: str) -> dict[str, Any]:
    if shape in SHAPES:
        return dict(zip(SHAPE_KEYS, SHAPES[shape], strict=True))
    if not Path(shape).is_file():
        raise AtomError(f"--shape {shape} is neither a config file nor one of {', '.join(SHAPES)}.")
    config = read_json(Path(shape))
    if missing := [key for key in SHAPE_KEYS[:-1] if key not in config]:
        raise AtomError(f"{shape} does not give {', '.join(missing)}.")
    ignored = ("model_type", "architectures", "dtype", "torch_dtype")
    return {"vocab_size": 8192} | {key: config[key] for key in config if key not in ignored}


def from_weights(settings: Settings) -> Start:
    assert settings.model
    source = locate(settings.model)
    # In fp32 whatever the checkpoint holds: 16-bit weights would round small updates away.
    model, tokenizer = load(source, dtype=torch.float32)
    _require_room(model, settings)
    is_adapter = hasattr(model, "peft_config")
    if is_adapter and settings.lora_rank:
        raise AtomError(f"{source} is an adapter. Merge it first: atom-hf convert {source} OUT")
    model = merge_adapter(model).requires_grad_(True)
    # The library gives the pad row no gradient, and that row is often the end token's.
    model.get_input_embeddings().padding_idx = None
    if settings.tokenizer:
        tokenizer = load_tokenizer(settings.tokenizer)
        check_vocabulary(model.config, tokenizer)
        for config in (model.config, model.generation_config):
            config.eos_token_id, config.bos_token_id = (
                tokenizer.eos_token_id,
                tokenizer.bos_token_id,
            )
        model.generation_config.pad_token_id = tokenizer.eos_token_id
    if tokenizer.eos_token_id is None:
        raise AtomError(f"The tokenizer of {source} names no end token (eos_token).")
    files = weight_files(source, "adapter_model" if is_adapter else "model")
    return Start(model, tokenizer, digest_files(files), Path(source) == BUNDLED_FOLDER)


def from_scratch(settings: Settings, sources: list[Source], seed: int) -> Start:
    assert settings.shape
    if settings.lora_rank:
        raise AtomError("--lora_rank adapts trained weights. Give --model instead of --shape.")
    shape = shape_config(settings.shape)
    if settings.tokenizer:
        tokenizer = load_tokenizer(settings.tokenizer)
    elif settings.task == "sft" and not settings.tokenizer_data:
        raise AtomError("SFT from scratch needs --tokenizer. `atom-hf tokenizer` trains one.")
    else:
        text = [source.pinned() for source in settings.sources(settings.tokenizer_data)] or sources
        tokenizer = train_tokenizer(
            text, shape["vocab_size"], settings.special_tokens, settings.tokenizer_documents
        )
    end = tokenizer.eos_token_id
    if end is None:
        raise AtomError(f"The tokenizer {settings.tokenizer} names no end token (eos_token).")
    tokens = {"eos_token_id": end, "bos_token_id": tokenizer.bos_token_id, "pad_token_id": None}
    try:
        config = AtomConfig(**shape | tokens | {"vocab_size": len(tokenizer)})
    except StrictDataclassError as error:
        raise AtomError(f"{settings.shape} is not a valid shape: {error}") from error
    if config.head_dim % 2 or config.num_attention_heads % config.num_key_value_heads:
        raise AtomError(
            f"{settings.shape} is not a valid shape: a head's width must be even, and "
            "num_key_value_heads must divide num_attention_heads."
        )
    with torch.device("meta"):
        _require_room(AtomForCausalLM(config), settings)
    set_seed(seed)
    model = AtomForCausalLM(config)
    model.generation_config = story_generation_config(end)
    return Start(model, tokenizer, digest(shape))


def _require_room(model: Any, settings: Settings) -> None:
    # On a CPU: each weight, its gradient and at least one moment, all in fp32.
    in_full = hardware.device_type(settings.trainer) == "cpu" and not settings.lora_rank
    mend = "Use a smaller model, or --lora_rank."
    require_memory(model.num_parameters(), 12 if in_full else 4, "Training", mend)


def with_lora(model: Any, rank: int, alpha: float, base: str, seed: int) -> Any:
    import peft  # slow to import, and most runs do not need it

    set_seed(seed)
    model.name_or_path = base  # which peft saves as the adapter's base
    targets = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    config = peft.LoraConfig(
        r=rank, lora_alpha=alpha, target_modules=targets, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(model, config)
