"""Train and run tiny language models. Importing this registers "atom" with the Auto classes."""

from importlib import import_module
from typing import TYPE_CHECKING

from atom_hf.checkout import find_sibling_packages
from atom_hf.registration import register_with_transformers

if TYPE_CHECKING:
    from atom_hf.evaluation.adherence import evaluate_stories as evaluate_stories
    from atom_hf.evaluation.perplexity import evaluate_perplexity as evaluate_perplexity
    from atom_hf.evaluation.task import evaluate_task as evaluate_task
    from atom_hf.exporting import convert as convert
    from atom_hf.exporting import export as export
    from atom_hf.hub.upload import upload as upload
    from atom_hf.loading import load as load
    from atom_hf.modeling.configuration_atom import AtomConfig as AtomConfig
    from atom_hf.modeling.errors import AtomError as AtomError
    from atom_hf.modeling.generation import generate_text as generate_text
    from atom_hf.modeling.generation import stream_text as stream_text
    from atom_hf.modeling.modeling_atom import AtomForCausalLM as AtomForCausalLM
    from atom_hf.modeling.modeling_atom import (
        AtomForSequenceClassification as AtomForSequenceClassification,
    )
    from atom_hf.modeling.modeling_atom import AtomModel as AtomModel
    from atom_hf.modeling.prompts import story_prompt as story_prompt
    from atom_hf.stories.writing import Story as Story
    from atom_hf.stories.writing import write_stories as write_stories
    from atom_hf.stories.writing import write_story as write_story
    from atom_hf.tasks.chat import chat as chat
    from atom_hf.tasks.chat import stream_chat as stream_chat
    from atom_hf.tasks.classification import classify as classify
    from atom_hf.training.api import pretrain as pretrain
    from atom_hf.training.api import sft as sft

# Each is imported on first use, since torch and transformers take seconds to load.
_MODULES = {
    "AtomConfig": "modeling.configuration_atom",
    "AtomError": "modeling.errors",
    "AtomForCausalLM": "modeling.modeling_atom",
    "AtomForSequenceClassification": "modeling.modeling_atom",
    "AtomModel": "modeling.modeling_atom",
    "Story": "stories.writing",
    "chat": "tasks.chat",
    "classify": "tasks.classification",
    "convert": "exporting",
    "evaluate_perplexity": "evaluation.perplexity",
    "evaluate_stories": "evaluation.adherence",
    "evaluate_task": "evaluation.task",
    "export": "exporting",
    "generate_text": "modeling.generation",
    "load": "loading",
    "pretrain": "training.api",
    "sft": "training.api",
    "story_prompt": "modeling.prompts",
    "stream_chat": "tasks.chat",
    "stream_text": "modeling.generation",
    "upload": "hub.upload",
    "write_stories": "stories.writing",
    "write_story": "stories.writing",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'atom_hf' has no attribute {name!r}")
    return getattr(import_module(f"atom_hf.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


find_sibling_packages()
register_with_transformers()
