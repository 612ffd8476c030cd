"""Writes any model that `load` reads as a standard folder."""

from pathlib import Path
from typing import Any

import torch

from atom_hf.files import new_folder
from atom_hf.formats.adapters import merge_adapter
from atom_hf.loading import load
from atom_hf.modeling.errors import AtomError

PROBE = "Once upon a time, 3 little foxes found a shiny box."


def convert(source: str, output: Path, dtype: str = "float32") -> None:
    """Translates the layout and merges an adapter. The folder appears whole, or not at all."""
    with new_folder(output) as staging:
        model, tokenizer = load(source)
        expected = _logits(model, tokenizer)
        model = merge_adapter(model)
        model.to(getattr(torch, dtype)).save_pretrained(staging)
        tokenizer.save_pretrained(staging)
        found = _logits(*load(staging))
        # Relative to the largest logit. Rounding the weights to 16 bits moves them by about 1%.
        tolerance = (1e-4 if dtype == "float32" else 0.1) * expected.abs().max()
        if found.shape != expected.shape or not (found - expected).abs().max() <= tolerance:
            raise AtomError(f"In {dtype}, {source} gives other logits. Nothing was written.")


@torch.no_grad()
def _logits(model: Any, tokenizer: Any) -> torch.Tensor:
    ids = tokenizer.encode(PROBE)[: model.config.max_position_embeddings]
    return model(input_ids=torch.tensor([ids])).logits
