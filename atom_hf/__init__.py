"""Train and run tiny language models. Importing this registers "atom" with the Auto classes."""

import gc
from importlib import import_module
from typing import TYPE_CHECKING

# Torch and transformers make half a million objects as they load, and the collector would go
# through them again and again.
_was_collecting = gc.isenabled()
gc.disable()
try:
    from transformers import (
        AutoConfig,
        AutoModel,
        AutoModelForCausalLM,
        AutoModelForSequenceClassification,
    )

    from atom_hf.formats.foreign import load_any_layout
    from atom_hf.loading import load
    from atom_hf.modeling.configuration_atom import AtomConfig
    from atom_hf.modeling.errors import AtomError
    from atom_hf.modeling.generation import generate_text, stream_text
    from atom_hf.modeling.modeling_atom import (
        AtomForCausalLM,
        AtomForSequenceClassification,
        AtomModel,
    )
    from atom_hf.modeling.prompts import story_prompt
    from atom_hf.stories.writing import Story, write_story
finally:
    if _was_collecting:
        gc.enable()

if TYPE_CHECKING:
    from atom_hf.evaluation.adherence import evaluate_stories
    from atom_hf.evaluation.perplexity import evaluate_perplexity
    from atom_hf.exporting import convert, export
    from atom_hf.hub.upload import upload
    from atom_hf.training.api import pretrain, sft

# Imported on first use, since a program that only generates needs none of their libraries.
_JOBS = {
    "convert": "exporting",
    "evaluate_perplexity": "evaluation.perplexity",
    "evaluate_stories": "evaluation.adherence",
    "export": "exporting",
    "pretrain": "training.api",
    "sft": "training.api",
    "upload": "hub.upload",
}


def __getattr__(name: str) -> object:
    if name not in _JOBS:
        raise AttributeError(f"module 'atom_hf' has no attribute {name!r}")
    return getattr(import_module(f"atom_hf.{_JOBS[name]}"), name)


__all__ = [
    "AtomConfig",
    "AtomError",
    "AtomForCausalLM",
    "AtomForSequenceClassification",
    "AtomModel",
    "Story",
    "convert",
    "evaluate_perplexity",
    "evaluate_stories",
    "export",
    "generate_text",
    "load",
    "pretrain",
    "sft",
    "story_prompt",
    "stream_text",
    "upload",
    "write_story",
]

AutoConfig.register(AtomConfig.model_type, AtomConfig, exist_ok=True)
AutoModel.register(AtomConfig, AtomModel, exist_ok=True)
AutoModelForCausalLM.register(AtomConfig, AtomForCausalLM, exist_ok=True)
AutoModelForSequenceClassification.register(
    AtomConfig, AtomForSequenceClassification, exist_ok=True
)
AtomForCausalLM.loader = load_any_layout
