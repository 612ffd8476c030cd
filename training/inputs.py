"""What a run starts from: its model, its tokenizer and its data."""

import dataclasses
from pathlib import Path
from typing import Any

from atom_hf import hardware
from atom_hf.data.examples import conversation_template
from atom_hf.data.preview import preview
from atom_hf.data.sources import EXAMPLES, Source
from atom_hf.formats.configs import BUNDLED
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.generation import generate_text
from atom_hf.modeling.prompts import STORY, chat_template
from atom_hf.training import models
from atom_hf.training.data.corpus import Data, prepare
from atom_hf.training.plan import sequence_length
from atom_hf.training.settings import Settings


def load_inputs(
    settings: Settings, earlier: dict[str, Any] | None, output: Path
) -> tuple[models.Start, Data, int]:
    """Also returns the sequence length. `earlier` is the record of a run in `output` to resume."""
    sources, eval_sources, start, length = _open(settings)
    seed = settings.trainer.get("data_seed", settings.trainer.get("seed", 42))
    data = prepare(sources, eval_sources, start.tokenizer, length, settings.task == "sft", seed)
    _keep_template(start, data)
    return start, data, length


def preview_inputs(settings: Settings) -> str:
    sources, _, start, length = _open(settings)
    limit = length if settings.task == "sft" else None
    return "\n".join(preview(source, start.tokenizer, limit) for source in sources)


def save_inputs(start: models.Start, data: Data, folder: Path) -> None:
    """Writes what a checkpoint keeps of its inputs."""
    start.tokenizer.save_pretrained(folder)


def _open(settings: Settings) -> tuple[list[Source], list[Source], models.Start, int]:
    sources = _training_sources(settings)
    eval_sources = [source.pinned() for source in settings.sources(settings.eval_data, False)]
    start = (
        models.from_scratch(settings, sources, settings.trainer.get("seed", 42))
        if settings.shape
        else models.from_weights(settings)
    )
    if hardware.is_sharded(settings.trainer) and start.model.config.model_type == "atom":
        raise AtomError(
            "FSDP would save an Atom without its code. Start from a plain Llama "
            "(`atom-hf export --format llama` writes one), or launch without FSDP."
        )
    length = sequence_length(settings, start.model.config.max_position_embeddings)
    return sources, eval_sources, start, length


def with_default_inputs(settings: Settings) -> Settings:
    if not settings.data and settings.task == "pretrain":
        raise AtomError("Give --data: text files, a folder or a hub data set. See --help.")
    if not settings.model and not settings.shape:
        start = {"model": BUNDLED} if settings.task == "sft" else {"shape": "mini"}
        settings = dataclasses.replace(settings, **start)  # type: ignore[arg-type]
    return dataclasses.replace(settings, data=settings.data or [EXAMPLES])


def _training_sources(settings: Settings) -> list[Source]:
    sources = settings.sources(settings.data)
    for index, source in enumerate(sources):
        # A stream may be endless, so it is read only as far as the run needs.
        if source.streaming and source.on_hub and not (source.tokens or source.records):
            if not settings.max_tokens and not settings.preview:
                raise AtomError(f"Streaming {source.path} needs a budget. Pass --max_tokens.")
            share = settings.max_tokens and settings.max_tokens // len(sources)
            sources[index] = dataclasses.replace(source, tokens=share)
    return [source.pinned() for source in sources]


def _keep_template(start: models.Start, data: Data) -> None:
    """Has the tokenizer carry the template that the model is about to learn."""
    kinds = {kind for item in data.reports if item["role"] == "train" for kind in item["counts"]}
    is_bare_atom = start.model.config.model_type == "atom" and not start.tokenizer.chat_template
    if "chat" in kinds:
        start.tokenizer.chat_template = conversation_template(start.tokenizer)
    elif "story" in kinds or is_bare_atom:
        start.tokenizer.chat_template = chat_template(STORY)


def sample(model: Any, tokenizer: Any, data: Data) -> str:
    """The model's own continuation of a validation prompt, or of a document's first tokens."""
    sequence = (data.validation if len(data.validation) else data.train)[0]
    cut = int((sequence["trained"] > 0).argmax()) if "trained" in sequence else 4
    prompt = tokenizer.decode(sequence["input_ids"][:cut].tolist()).removeprefix(
        tokenizer.eos_token
    )
    settings: dict[str, Any] = {
        "max_new_tokens": 200 if "trained" in sequence else 80,
        "temperature": 0.7,
    }
    return str(generate_text(model.eval(), tokenizer, prompt, **settings, top_k=50, seed=0))
