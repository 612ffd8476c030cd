"""The model and the data that an evaluation is given."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from atom_hf.data.config import ReadingConfig
from atom_hf.data.in_memory import Data, as_entries
from atom_hf.data.sources import TEST, Source
from atom_hf.modeling.errors import AtomError
from atom_hf.validation import validated

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def one_source(data: Data, reading: dict[str, object]) -> Source:
    """Of a source that has splits, the test split or else the validation split."""
    defaults = validated(ReadingConfig, reading).source_defaults()
    if len(entries := as_entries(data)) > 1:
        raise AtomError("Evaluate one source at a time: a file, a folder, a glob or a data set.")
    return Source.parse(entries[0], streaming=True, **defaults).locate(splits=TEST)


@contextmanager
def evaluating(model: PreTrainedModel) -> Iterator[PreTrainedModel]:
    """Yields the model without dropout and with any adapter merged, and leaves it as it was."""
    if not hasattr(model, "training"):  # loaded without torch
        yield model
        return
    if hasattr(model, "peft_config"):
        from atom_hf.formats.adapters import merge_adapter

        model = merge_adapter(copy.deepcopy(model))
    was_training = model.training
    try:
        yield model.eval()
    finally:
        model.train(was_training)
