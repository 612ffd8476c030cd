"""Speculative decoding (Leviathan et al. 2023, arXiv 2211.17192) of a single sequence.

One token's pass waits on memory, so several cost little more than one. The draft model is an int8
copy of the weights, and samples with the random numbers that the real model will use. One pass with
the real weights gives the logits after each draft token. Tokens are sampled from those logits
alone, up to the first that differs from the draft, so only the speed changes.
"""

import time
from itertools import cycle

from atom_hf.engine.batch import Batch
from atom_hf.engine.kv_cache import KVCache
from atom_hf.engine.sequence import Sequence

DRAFT_LENGTHS = (0, 3, 7)  # with the last real token, a pass has 1, 4 or 8 rows
# Tokens that a model writes before its draft model is made, which by then repays the making.
WARMUP_TOKENS = 256
MAX_TRIAL_INTERVAL = 100  # passes between trials, which start close together
DECAY = 0.9  # of the moving averages


class DraftLengthTuner:
    """Finds the fastest draft length by timing each: it depends on the CPU, model and text."""

    def __init__(self) -> None:
        self._passes, self._next_trial = -WARMUP_TOKENS, 1
        self._tokens = dict.fromkeys(DRAFT_LENGTHS, 0.0)
        self._seconds = dict.fromkeys(DRAFT_LENGTHS, 0.0)
        self._trials = cycle(DRAFT_LENGTHS)

    def choose(self, tokens_left: int) -> int:
        self._passes += 1
        if self._passes <= 0:
            return 0
        if self._passes >= self._next_trial:
            self._next_trial += 1 + min(self._passes // 4, MAX_TRIAL_INTERVAL)
            if (trial := next(self._trials)) < tokens_left:
                return trial
        fitting = (length for length in DRAFT_LENGTHS if length < tokens_left)
        return min(fitting, key=lambda length: self._seconds[length] / (self._tokens[length] or 1))

    def record(self, draft_length: int, tokens: int, seconds: float) -> None:
        if draft_length in DRAFT_LENGTHS:  # which it is not if the draft met an end token
            self._tokens[draft_length] = DECAY * self._tokens[draft_length] + tokens
            self._seconds[draft_length] = DECAY * self._seconds[draft_length] + seconds


class Speculator:
    def __init__(self, batch: Batch) -> None:
        self._batch, self._tuner = batch, DraftLengthTuner()

    def step(self, sequence: Sequence, cache: KVCache) -> None:
        """Gives one token or more to a sequence that has only its last still to be fed."""
        batch, start = self._batch, sequence.fed
        if count := self._tuner.choose(sequence.room):
            batch.weights.draft_program()  # made once, and off the clock
        sequence.reserve(cache, start + count + 1)
        began, draft = time.perf_counter(), []
        if count:  # the draft's keys and values are overwritten below
            batch.load([sequence.address, start, 1, 0, 1, 0, True], 1, 1, repeats=count)
            moved = batch.forward_and_sample(draft=True)
            draft = [t for t in sequence.tokens[start + 1 : start + 1 + moved].tolist() if t >= 0]
        rows = len(draft) + 1
        batch.load([sequence.address, start, rows, 0, rows, 0, False], rows, rows)
        batch.forward()
        seconds = time.perf_counter() - began
        for row in range(rows):
            sequence.steer(batch.logits[row])
            batch.load([sequence.address, start + row, 1, 0, 1, row, True], 1, 1)
            batch.sample()
            sequence.advance(fed=1, chosen=1)
            sequence.notify()  # which may cancel it, before its hooks see another token
            if sequence.ending or sequence.generation.finish_reason:
                return
            if sequence.ids[start + row + 1 :] != draft[row : row + 1]:
                break
        self._tuner.record(len(draft), row + 1, seconds)
