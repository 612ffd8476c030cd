"""The model and the data that an evaluation is given."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

from transformers import PreTrainedModel

from atom_hf.data.in_memory import Data, as_entries
from atom_hf.data.sources import READING_FLAGS, TEST, Source
from atom_hf.formats.adapters import merge_adapter
from atom_hf.modeling.errors import AtomError
from atom_hf.validation import unknown_flag


def one_source(data: Data, reading: dict[str, object]) -> Source:
    """Of a source that has splits, the test split or else the validation split."""
    if unknown := sorted(reading.keys() - READING_FLAGS.keys()):
        raise unknown_flag(unknown[0], READING_FLAGS)
    if len(entries := as_entries(data)) > 1:
        raise AtomError("Evaluate one source at a time: a file, a folder, a glob or a data set.")
    defaults = {READING_FLAGS[name]: value for name, value in reading.items()}
    return Source.parse(entries[0], streaming=True, **defaults).locate(splits=TEST)


@contextmanager
def evaluating(model: PreTrainedModel) -> Iterator[PreTrainedModel]:
    """Yields the model without dropout and with any adapter merged, and leaves it as it was."""
    if hasattr(model, "peft_config"):
        model = merge_adapter(copy.deepcopy(model))
    was_training = model.training
    try:
        yield model.eval()
    finally:
        model.train(was_training)
