"""The model and tokenizer that a run starts from."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import PreTrainedModel, PreTrainedTokenizerFast, set_seed

from atom_hf import hardware
from atom_hf.data.bpe import train_tokenizer
from atom_hf.data.holdout import Seen
from atom_hf.data.sources import Source
from atom_hf.files import digest, digest_files
from atom_hf.formats.adapters import BASE_COPY, merge_adapter
from atom_hf.formats.configs import BUNDLED, BUNDLED_FOLDER, locate, story_generation_config
from atom_hf.formats.tokenizer_files import load_tokenizer
from atom_hf.loading import load
from atom_hf.memory import require_memory
from atom_hf.modeling.configuration_atom import AtomConfig
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.modeling_atom import AtomForCausalLM
from atom_hf.modeling.prompts import check_vocabulary
from atom_hf.modeling.strict_loading import weight_files
from atom_hf.prompt_formats import record_prompt_format
from atom_hf.training.checkpoints import checkpoint_to_resume
from atom_hf.training.config import TrainingConfig
from atom_hf.training.run_folder import RunFolder
from atom_hf.training.shapes import Shape


@dataclass(frozen=True)
class Start:
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerFast
    fingerprint: str  # of the weights or, from scratch, of the shape
    transient: Path | None = None  # its folder, if that may not outlive an adapter
    seen: Seen = field(default_factory=Seen)
    shape: Shape | None = None  # from scratch


def from_weights(config: TrainingConfig, earlier: RunFolder | None, any_tokenizer: bool) -> Start:
    """`earlier` is a run to resume. If a release has retrained the bundled model since it began,
    it goes on with its own copy of the old one, or else with its checkpoint's weights."""
    assert config.model
    start = _read_start(locate(config.model), config, any_tokenizer)
    if not (earlier and config.model == earlier.recipe().get("model") == BUNDLED):
        return start
    if start.fingerprint.startswith(began_with := earlier.record()["identity"]["starting model"]):
        return start
    if (copy := earlier.path / BASE_COPY).is_dir() and "lora_rank" in earlier.recipe():
        return replace(_read_start(str(copy), config, any_tokenizer), transient=copy)
    if earlier.is_interrupted() and (checkpoint := checkpoint_to_resume(earlier.path)):
        own = _read_start(str(checkpoint), config, any_tokenizer)
        return replace(own, fingerprint=began_with, seen=start.seen)
    return start


def _read_start(source: str, config: TrainingConfig, any_tokenizer: bool) -> Start:
    # In fp32 whatever the checkpoint holds: 16-bit weights would round small updates away.
    model, tokenizer = load(source, dtype=torch.float32)
    _require_room(model, config)
    is_adapter = hasattr(model, "peft_config")
    if is_adapter and config.lora_rank:
        raise AtomError(f"{source} is an adapter. Merge it first: atom-hf convert {source} OUT")
    model = merge_adapter(model).requires_grad_(True)
    # The library gives the pad row no gradient, and that row is often the end token's.
    model.get_input_embeddings().padding_idx = None
    if config.tokenizer:
        own, tokenizer = tokenizer, load_tokenizer(config.tokenizer)
        check_vocabulary(model.config, tokenizer)
        if not any_tokenizer:
            _require_same_ids(own, tokenizer, config.tokenizer)
        for part in (model.config, model.generation_config):
            part.eos_token_id, part.bos_token_id = (
                tokenizer.eos_token_id,
                tokenizer.bos_token_id,
            )
        model.generation_config.pad_token_id = tokenizer.eos_token_id
    if tokenizer.eos_token_id is None:
        raise AtomError(f"The tokenizer of {source} names no end token (eos_token).")
    files = weight_files(source, "adapter_model" if is_adapter else "model")
    folder = Path(source)
    # A later release may retrain the bundled model.
    transient = folder if folder == BUNDLED_FOLDER or config.model_was_loaded else None
    return Start(model, tokenizer, digest_files(files), transient, Seen.read(folder))


def _require_same_ids(
    own: PreTrainedTokenizerFast, other: PreTrainedTokenizerFast, name: str
) -> None:
    """Another tokenizer may bring special tokens and a template, but no new meaning for an id."""
    learned, vocabulary = own.get_vocab().items() - own.get_added_vocab().items(), other.get_vocab()
    if moved := sum(vocabulary.get(token) != index for token, index in learned):
        raise AtomError(
            f"--tokenizer {name} gives other ids to {moved:,} of the model's {len(learned):,} "
            "tokens, so the weights would not fit it. Leave it out, or start from a --shape."
        )


def new_tokenizer(
    config: TrainingConfig, vocab_size: int, sources: list[Source], eval_sources: list[Source]
) -> PreTrainedTokenizerFast:
    """For a model from scratch: the one that was named, or one that is trained on the sources."""
    if config.lora_rank:
        raise AtomError("--lora_rank adapts trained weights. Give --model instead of --shape.")
    if config.tokenizer:
        return load_tokenizer(config.tokenizer)
    if not sources:
        raise AtomError("SFT from scratch needs --tokenizer. `atom-hf tokenizer` trains one.")
    return train_tokenizer(
        sources,
        vocab_size,
        config.special_tokens,
        config.tokenizer_documents,
        eval_sources if config.task == "pretrain" else (),
        config.data_seed or 0,
    )


def from_scratch(config: TrainingConfig, sizes: Shape, tokenizer: PreTrainedTokenizerFast) -> Start:
    shape = sizes.model_dump()
    record_prompt_format(tokenizer, "raw", tokenizer.chat_template)  # whatever it was used for
    end = tokenizer.eos_token_id
    if end is None:
        raise AtomError(f"The tokenizer {config.tokenizer} names no end token (eos_token).")
    tokens = {"eos_token_id": end, "bos_token_id": tokenizer.bos_token_id, "pad_token_id": None}
    try:
        atom = AtomConfig(**shape | tokens | {"vocab_size": len(tokenizer)})
    except StrictDataclassError as error:
        raise AtomError(f"{config.shape or 'This'} is not a valid shape: {error}") from error
    if atom.head_dim % 2 or atom.num_attention_heads % atom.num_key_value_heads:
        raise AtomError(
            f"{config.shape or 'This'} is not a valid shape: a head's width must be even, and "
            "num_key_value_heads must divide num_attention_heads."
        )
    with torch.device("meta"):
        _require_room(AtomForCausalLM(atom), config)
    set_seed(config.seed)
    model = AtomForCausalLM(atom)
    model.generation_config = story_generation_config(end)
    return Start(model, tokenizer, digest(shape), shape=sizes)


def _require_room(model: PreTrainedModel, config: TrainingConfig) -> None:
    # On a CPU: each weight, its gradient and at least one moment, all in fp32.
    in_full = hardware.device_type(config.use_cpu) == "cpu" and not config.lora_rank
    mend = "Use a smaller model, or --lora_rank."
    require_memory(model.num_parameters(), 12 if in_full else 4, "Training", mend)


def with_lora(
    model: PreTrainedModel, rank: int, alpha: float, base: str, seed: int
) -> PreTrainedModel:
    import peft  # slow to import, and most runs do not need it

    set_seed(seed)
    model.name_or_path = base  # which peft saves as the adapter's base
    targets = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    config = peft.LoraConfig(
        r=rank, lora_alpha=alpha, target_modules=targets, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(model, config)
