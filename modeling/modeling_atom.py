"""Atom: Llama's layers and tensor names, with strict loading and text generation."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn
from transformers import (
    LlamaForCausalLM,
    LlamaForSequenceClassification,
    LlamaModel,
    LlamaPreTrainedModel,
)
from transformers.utils import ModelOutput

# From a folder, older versions of transformers copy only the files that this one imports itself.
from .completer import Completer  # noqa: F401
from .completion import Completion  # noqa: F401
from .configuration_atom import AtomConfig
from .decoding import Row  # noqa: F401
from .errors import AtomError  # noqa: F401
from .generation import generate_text, plugin, stream_text
from .interfaces import Request  # noqa: F401
from .locks import holding  # noqa: F401
from .logits_processors import Processor  # noqa: F401
from .prompts import story_prompt
from .sampling import listed
from .strict_loading import load_strictly


class EngineGenerationMixin:
    """Has `generate` use the CPU engine of the atom-hf package, if that is installed and able."""

    @wraps(LlamaForCausalLM.generate)
    def generate(self, *arguments: Any, **options: Any) -> Any:
        stock = super().generate  # type: ignore[misc]
        if installed := plugin():
            return installed.generate(self, stock, *arguments, **options)
        return stock(*arguments, **options)


class AtomModel(LlamaModel):
    """The decoder without its head, for `AutoModel`."""

    config: AtomConfig
    config_class = AtomConfig

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | Path | None, **options: Any
    ) -> Any:
        return load_strictly(super().from_pretrained, pretrained_model_name_or_path, **options)


class AtomForCausalLM(EngineGenerationMixin, LlamaForCausalLM):
    """An Atom or Horizon language model."""

    config: AtomConfig
    config_class = AtomConfig

    # The installed package puts a loader here that also reads other tensor layouts.
    loader: ClassVar[Callable[..., Any]] = load_strictly

    generate_text = generate_text
    stream_text = stream_text
    story_prompt = staticmethod(story_prompt)

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | Path | None, **options: Any
    ) -> Any:
        """Loads safetensors weights. A tensor that does not fit is an error that names it."""
        return cls.loader(super().from_pretrained, pretrained_model_name_or_path, **options)


class AtomForSequenceClassification(LlamaForSequenceClassification):
    """Llama's classifier, which scores a text's last token, with no need for a `pad_token_id`."""

    config: AtomConfig
    config_class = AtomConfig

    def __init__(self, config: AtomConfig) -> None:
        # Llama's own constructor goes through `AutoModel`, which asks to trust this code again.
        LlamaPreTrainedModel.__init__(self, config)
        self.num_labels = config.num_labels
        self.model = AtomModel(config)
        self.score = nn.Linear(config.hidden_size, config.num_labels, bias=False)
        self.post_init()
        if config.pad_token_id is None:  # only now, or the embedding would freeze that row
            config.pad_token_id = listed(config.eos_token_id)[0]

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        **inputs: object,
    ) -> ModelOutput:
        # Llama finds the last token by the pad id, and a caller may have padded with another.
        if input_ids is not None and attention_mask is not None:
            input_ids = input_ids.masked_fill(attention_mask == 0, self.config.pad_token_id)
        return super().forward(input_ids, attention_mask, labels=labels, **inputs)


AtomModel.register_for_auto_class("AutoModel")
AtomForCausalLM.register_for_auto_class("AutoModelForCausalLM")
AtomForSequenceClassification.register_for_auto_class("AutoModelForSequenceClassification")
