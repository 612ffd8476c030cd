"""Atom: Llama's layers and tensor names, with strict loading and text generation."""

from collections.abc import Callable
from typing import Any, ClassVar

from transformers import LlamaForCausalLM, LlamaModel

from .configuration_atom import AtomConfig
from .generation import generate_text, stream_text
from .prompts import story_prompt
from .strict_loading import load_strictly


class AtomModel(LlamaModel):
    """The decoder without its head, for `AutoModel`."""

    config: AtomConfig
    config_class = AtomConfig
    _keys_to_ignore_on_load_unexpected: ClassVar = [r"^lm_head\.weight$"]

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, **options: Any) -> Any:
        return load_strictly(super().from_pretrained, pretrained_model_name_or_path, **options)


class AtomForCausalLM(LlamaForCausalLM):
    """An Atom or Horizon language model."""

    config: AtomConfig
    config_class = AtomConfig

    # The installed package puts a loader here that also reads other tensor layouts.
    loader: ClassVar[Callable[..., Any]] = load_strictly

    generate_text = generate_text
    stream_text = stream_text
    story_prompt = staticmethod(story_prompt)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, **options: Any) -> Any:
        """Loads safetensors weights. A tensor that does not fit is an error that names it."""
        return cls.loader(super().from_pretrained, pretrained_model_name_or_path, **options)


AtomModel.register_for_auto_class("AutoModel")
AtomForCausalLM.register_for_auto_class("AutoModelForCausalLM")
