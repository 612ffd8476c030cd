"""The `atom_hf.decoder.v1` entry point, through which a checkpoint's own code finds the engine.

That code is frozen in other people's repositories, so what it passes and gets must stay as it is.
"""

import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Protocol

import numpy as np
from transformers import PreTrainedModel

from atom_hf.engine.scheduler import Engine
from atom_hf.engine.sequence import NotFiniteError, Sequence
from atom_hf.engine.torch_model import engine_for
from atom_hf.modeling.interfaces import Request
from atom_hf.modeling.sampling import Sampling


class Row(Protocol):
    """The caller brings these fields up to date between tokens."""

    window: list[int]
    draws: random.Random
    steer: Callable[[np.ndarray], None] | None
    written: int
    active: bool


def open_decoder(
    model: PreTrainedModel, quantize: str | None
) -> Callable[..., Iterator[list[int]]] | None:
    """A stand-in for `decode` on the model's present weights, or None if torch must run it."""
    engine = engine_for(model, quantize)
    return partial(_decode, engine) if engine else None


def _decode(
    engine: Engine, rows: list[Row], sampling: Sampling, vocabulary: int
) -> Iterator[list[int]]:
    """Yields a token for each active row, or -1 if its logits are not finite."""
    active: list[tuple[Row, Sequence]] = []
    try:
        for row in rows:
            left = replace(
                sampling, max_new_tokens=sampling.max_new_tokens - row.written, min_new_tokens=0
            )
            steer = partial(_steer, row.steer) if row.steer else None
            request = Request(row.window, left, row.draws, vocab_size=vocabulary, steer=steer)
            # A row's `steer` reads its fields, so the engine must not run ahead of the caller.
            active.append((row, engine.enqueue(request, paced=bool(steer))))
        count = 0
        while active:
            count += 1
            yield [_token(sequence, count) for _, sequence in active]
            for row, sequence in active:
                if not row.active:
                    sequence.generation.cancel()
                elif row.steer:
                    sequence.pause_at += 1
            active = [pair for pair in active if pair[0].active]
    finally:
        for _, sequence in active:
            sequence.generation.cancel()


def _steer(steer: Callable[[np.ndarray], None], ids: list[int], logits: np.ndarray) -> None:
    steer(logits)


def _token(sequence: Sequence, count: int) -> int:
    try:
        sequence.generation.wait_for(count)
    except NotFiniteError:
        return -1
    return sequence.generation.tokens[count - 1]
