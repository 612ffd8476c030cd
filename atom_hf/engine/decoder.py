"""The engine's side of the seam in `modeling/decoding.py`.

Checkpoints carry their own copy of the other side, so this signature must stay as it is.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from atom_hf.engine.batch import Batch
from atom_hf.engine.support import read_llama
from atom_hf.engine.weights import Weights, weights_of


def open_decoder(model: Any, quantize: str | None) -> Callable[..., Iterator[list[int]]] | None:
    """A stand-in for `decode` on the model's present weights, or None if torch must run it."""
    llama = read_llama(model)
    return partial(_decode, weights_of(model, llama, quantize == "int8")) if llama else None


def _decode(
    weights: Weights, rows: list[Any], sampling: Any, vocabulary: int
) -> Iterator[list[int]]:
    batch = Batch(weights, [row.window for row in rows], sampling, vocabulary)
    while rows:
        logits = batch.forward()
        for index, row in enumerate(rows):
            if row.steer:
                row.steer(logits[index])
        yield batch.sample([row.draws.random() for row in rows])
        kept = [index for index, row in enumerate(rows) if row.active]
        if len(kept) < len(rows) and (rows := [rows[index] for index in kept]):
            batch.keep(kept)
