"""Importing this gives the Auto classes the installed Atom, in place of a folder's own code."""

from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
)

from atom_hf.formats.foreign import load_any_layout
from atom_hf.modeling.configuration_atom import AtomConfig
from atom_hf.modeling.modeling_atom import (
    AtomForCausalLM,
    AtomForSequenceClassification,
    AtomModel,
)

AutoConfig.register(AtomConfig.model_type, AtomConfig, exist_ok=True)
AutoModel.register(AtomConfig, AtomModel, exist_ok=True)
AutoModelForCausalLM.register(AtomConfig, AtomForCausalLM, exist_ok=True)
AutoModelForSequenceClassification.register(
    AtomConfig, AtomForSequenceClassification, exist_ok=True
)
AtomForCausalLM.loader = load_any_layout
