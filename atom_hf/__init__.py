"""Train and run tiny language models. Importing this registers "atom" with the Auto classes."""

import gc

# Torch and transformers make half a million objects as they load, and the collector would go
# through them again and again.
_was_collecting = gc.isenabled()
gc.disable()
try:
    from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

    from atom_hf.formats.foreign import load_any_layout
    from atom_hf.loading import load
    from atom_hf.modeling.configuration_atom import AtomConfig
    from atom_hf.modeling.errors import AtomError
    from atom_hf.modeling.generation import generate_text, stream_text
    from atom_hf.modeling.modeling_atom import AtomForCausalLM, AtomModel
    from atom_hf.modeling.prompts import story_prompt
    from atom_hf.stories.writing import Story, write_story
finally:
    if _was_collecting:
        gc.enable()

__all__ = [
    "AtomConfig",
    "AtomError",
    "AtomForCausalLM",
    "AtomModel",
    "Story",
    "generate_text",
    "load",
    "story_prompt",
    "stream_text",
    "write_story",
]

AutoConfig.register(AtomConfig.model_type, AtomConfig, exist_ok=True)
AutoModel.register(AtomConfig, AtomModel, exist_ok=True)
AutoModelForCausalLM.register(AtomConfig, AtomForCausalLM, exist_ok=True)
AtomForCausalLM.loader = load_any_layout
