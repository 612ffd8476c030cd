"""The engine's side of the seam in `modeling/decoding.py`.

Checkpoints carry their own copy of the other side, so this signature must stay as it is.
"""

import copy
import time
from collections.abc import Callable, Iterator
from functools import partial

from transformers import PreTrainedModel

from atom_hf.engine.batch import Batch
from atom_hf.engine.llama import read_llama
from atom_hf.engine.speculative import DRAFT_LENGTHS, DraftLengthTuner
from atom_hf.engine.weights import Weights, weights_of
from atom_hf.modeling.decoding import Row
from atom_hf.modeling.sampling import Sampling


def open_decoder(
    model: PreTrainedModel, quantize: str | None
) -> Callable[..., Iterator[list[int]]] | None:
    """A stand-in for `decode` on the model's present weights, or None if torch must run it."""
    llama = read_llama(model)
    return partial(_decode, weights_of(model, llama, quantize == "int8")) if llama else None


def _decode(
    weights: Weights, rows: list[Row], sampling: Sampling, vocabulary: int
) -> Iterator[list[int]]:
    batch = Batch(weights, [row.window for row in rows], sampling, vocabulary)
    while rows:
        if len(rows) == 1 and weights.draft_tuner:
            yield from _speculate(batch, weights.draft_tuner, rows[0], sampling.max_new_tokens)
            return
        logits = batch.forward()
        for index, row in enumerate(rows):
            if row.steer:
                row.steer(logits[index])
        yield batch.sample([row.draws.random() for row in rows])
        kept = [index for index, row in enumerate(rows) if row.active]
        if 0 < len(kept) < len(rows):
            batch.keep(kept)
        rows = [rows[index] for index in kept]


def _speculate(
    batch: Batch, tuner: DraftLengthTuner, row: Row, max_new_tokens: int
) -> Iterator[list[int]]:
    rng = copy.copy(row.draws)  # runs ahead of the row's own, with the same numbers
    upcoming = [rng.random() for _ in range(max(DRAFT_LENGTHS))]
    while row.active:
        draft_length = tuner.choose(max_new_tokens - row.written)
        if draft_length:
            batch.weights.draft_program()  # made once, and off the clock
        began = time.perf_counter()
        if draft_length:
            draft, logits = batch.forward_with_draft(upcoming[:draft_length])
        else:
            draft, logits = [], batch.forward()
        seconds = time.perf_counter() - began
        for accepted, values in enumerate(logits):
            if row.steer:
                row.steer(values)
            chosen = batch.sample([row.draws.random()], accepted)
            yield chosen
            upcoming = [*upcoming[1:], rng.random()]
            if not row.active:
                return
            if chosen != draft[accepted : accepted + 1]:
                break
        tuner.record(len(draft), accepted + 1, seconds)
