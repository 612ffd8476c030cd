"""The configuration of an Atom model."""

from typing import Any

from huggingface_hub.dataclasses import strict
from transformers import LlamaConfig

# As the published Atom checkpoints spell them. Left untranslated, they would be ignored.
PUBLISHED_KEYS = {
    "D": "hidden_size",
    "L": "num_hidden_layers",
    "H": "num_attention_heads",
    "T": "max_position_embeddings",
    "VOCAB": "vocab_size",
}


@strict
class AtomConfig(LlamaConfig):
    """A Llama configuration whose defaults are the 29M-parameter Atom."""

    model_type = "atom"

    vocab_size: int = 8192
    hidden_size: int = 512
    intermediate_size: int = 1344
    num_hidden_layers: int = 8
    num_attention_heads: int = 8
    max_position_embeddings: int = 512
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = 0
    tie_word_embeddings: bool = True

    def __post_init__(self, **kwargs: Any) -> None:
        if kwargs.keys() >= PUBLISHED_KEYS.keys():
            for key, name in PUBLISHED_KEYS.items():
                setattr(self, name, kwargs.pop(key))
            self.intermediate_size = 8 * self.hidden_size // 3 // 64 * 64
        # A save registers only the class being saved. Name all three, and always the local code.
        kwargs["auto_map"] = {
            "AutoConfig": "configuration_atom.AtomConfig",
            "AutoModel": "modeling_atom.AtomModel",
            "AutoModelForCausalLM": "modeling_atom.AtomForCausalLM",
        }
        super().__post_init__(**kwargs)


AtomConfig.register_for_auto_class()
