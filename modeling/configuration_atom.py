"""The configuration of an Atom model."""

from typing import Any

from transformers import LlamaConfig

DEFAULTS = {
    "vocab_size": 8192,
    "hidden_size": 512,
    "intermediate_size": 1344,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": 0,
    "tie_word_embeddings": True,
}
# As the published Atom checkpoints spell them. Left untranslated, they would be ignored.
PUBLISHED_KEYS = {
    "D": "hidden_size",
    "L": "num_hidden_layers",
    "H": "num_attention_heads",
    "T": "max_position_embeddings",
    "VOCAB": "vocab_size",
}


def is_published(config: dict[str, Any]) -> bool:
    """Whether it is spelled as on the Atom card."""
    return "hidden_size" not in config and config.keys() >= PUBLISHED_KEYS.keys()


class AtomConfig(LlamaConfig):
    """A Llama configuration whose defaults are the 29M-parameter Atom."""

    model_type = "atom"

    def __init__(self, **settings: Any) -> None:
        if settings.keys() >= PUBLISHED_KEYS.keys():
            settings |= {name: settings.pop(key) for key, name in PUBLISHED_KEYS.items()}
            settings["intermediate_size"] = 8 * settings["hidden_size"] // 3 // 64 * 64
        # transformers 4 knows RoPE's settings by other names, and would silently take its defaults.
        rope = dict(settings.get("rope_parameters") or {})
        if "rope_theta" in rope:
            settings["rope_theta"] = rope.pop("rope_theta")
        if rope.get("rope_type", "default") != "default":
            settings["rope_scaling"] = rope
        # A save registers only the class being saved. Name them all, and always the local code.
        settings["auto_map"] = {
            "AutoConfig": "configuration_atom.AtomConfig",
            "AutoModel": "modeling_atom.AtomModel",
            "AutoModelForCausalLM": "modeling_atom.AtomForCausalLM",
            "AutoModelForSequenceClassification": "modeling_atom.AtomForSequenceClassification",
        }
        super().__init__(**DEFAULTS | settings)


AtomConfig.register_for_auto_class()
