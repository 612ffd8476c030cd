"""The engine's side of the seam in `modeling/decoding.py`.

Checkpoints carry their own copy of the other side, so this signature must stay as it is.
"""

import copy
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from atom_hf.engine.batch import Batch
from atom_hf.engine.drafting import WIDTHS, Pace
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
        if len(rows) == 1 and weights.pace:
            yield from _decode_alone(batch, weights.pace, rows[0], sampling.max_new_tokens)
            return
        logits = batch.forward()
        for index, row in enumerate(rows):
            if row.steer:
                row.steer(logits[index])
        yield batch.sample([row.draws.random() for row in rows])
        kept = [index for index, row in enumerate(rows) if row.active]
        if len(kept) < len(rows) and (rows := [rows[index] for index in kept]):
            batch.keep(kept)


def _decode_alone(batch: Batch, pace: Pace, row: Any, most: int) -> Iterator[list[int]]:
    future = copy.copy(row.draws)
    draws = [future.random() for _ in range(max(WIDTHS))]
    while row.active:
        if (width := pace.width(most - row.written)) > 1:
            batch.weights.draft()  # made once, and off the clock
        began = time.perf_counter()
        guesses, logits = (
            batch.forward_guessing(draws[: width - 1]) if width > 1 else ([], batch.forward())
        )
        seconds = time.perf_counter() - began
        for index, values in enumerate(logits):
            if row.steer:
                row.steer(values)
            yield (chosen := batch.sample([row.draws.random()], index))
            draws = [*draws[1:], future.random()]
            if not row.active:
                return
            if chosen != guesses[index : index + 1]:
                break
        pace.record(len(logits), index + 1, seconds)
