"""What converting, exporting and uploading start from: a stored model, or a loaded one."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from atom_hf.architecture import require_llama
from atom_hf.formats.adapters import merge_adapter
from atom_hf.modeling.errors import AtomError

# A path, a repo id, or the pair that `load` returns.
ModelSource = str | Path | tuple[PreTrainedModel, PreTrainedTokenizerFast]


@contextmanager
def stored_model(source: ModelSource) -> Iterator[str]:
    """Yields a path or repo id. A loaded pair is left as it is, and a merged copy is saved.

    Inside the block, a file error becomes an `AtomError`, and torch's rng is the block's own.
    """
    try:
        with torch.random.fork_rng(devices=[]):  # peft draws an adapter before it loads one
            if isinstance(source, str | Path):
                yield str(source)
            else:
                with TemporaryDirectory(prefix="atom-hf-model-") as folder:
                    _save_copy(source, folder)
                    yield folder
    except OSError as error:
        raise AtomError(str(error)) from error


def _save_copy(source: ModelSource, folder: str) -> None:
    match source:
        case (torch.nn.Module() as model, PreTrainedTokenizerFast() as tokenizer):
            merged = merge_adapter(copy.deepcopy(model).to("cpu", torch.float32))
            require_llama(merged)
            merged.save_pretrained(folder)
            copy.deepcopy(tokenizer).save_pretrained(folder)
        case _:
            raise AtomError(
                "source must be a path, a repo id or a (model, tokenizer) pair, "
                f"not this {type(source).__name__}."
            )
