"""Log-probabilities of a sequence's tokens and of their likeliest alternatives."""

import math

import numpy as np

from atom_hf.engine.kernels.intrinsics import floats, kernel, sequence_at, words
from atom_hf.engine.kernels.layers import segment_of
from atom_hf.engine.kernels.vectors import (
    exp,
    load,
    mask_tail,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
    store,
)
from atom_hf.engine.layout import PANEL


@kernel
def score(job: np.record, begin: int, end: int) -> None:
    """Units are segments. Once its logits are scored, a short sequence's end tokens are masked."""
    for index in range(begin, end):
        segment = segment_of(job, index)
        sequence = sequence_at(segment.sequence)
        for output in range(segment.outputs):
            row = 4 * (segment.output_row + output) * job.logit_stride
            logits, logprobs = job.logits + row, job.logprobs + row
            position = segment.start + segment.count - segment.outputs + output + 1  # predicted
            place = position - sequence.logprobs_from
            if place >= 0:
                _log_softmax(logits, job.vocab_size, logprobs)
                # If the token has yet to be chosen, the sampler writes this again.
                token = max(words(sequence.tokens)[position], 0)
                floats(sequence.logprobs)[place] = floats(logprobs)[token]
                if sequence.top_count:
                    _top(logprobs, sequence, 4 * place * sequence.top_count)
            if position < sequence.min_length:
                for end_index in range(sequence.end_count):
                    floats(logits)[words(sequence.end_ids)[end_index]] = -np.inf


@kernel
def _log_softmax(logits: int, count: int, target: int) -> None:
    peaks, sums = splat(-np.inf), splat(0.0)
    for at in range(0, count, PANEL):
        peaks = maximum(peaks, mask_tail(load(logits + 4 * at), count - at, -np.inf))
    peak = splat(reduce_max(peaks))
    for at in range(0, count, PANEL):
        sums = sums + mask_tail(exp(load(logits + 4 * at) - peak), count - at, 0.0)
    total = splat(math.log(reduce_sum(sums)))
    for at in range(0, count, PANEL):
        store(target + 4 * at, load(logits + 4 * at) - peak - total)


@kernel
def _top(logprobs: int, sequence: np.record, offset: int) -> None:
    """Insertion into a short sorted list, for the few vectors that beat its last entry."""
    ids, values = words(sequence.top_ids + offset), floats(sequence.top_logprobs + offset)
    last = sequence.top_count - 1
    for rank in range(sequence.top_count):
        ids[rank], values[rank] = 0, -np.inf
    for at in range(0, sequence.vocab_size, PANEL):
        if reduce_max(load(logprobs + 4 * at)) > values[last]:
            for token in range(at, min(at + PANEL, sequence.vocab_size)):
                value, rank = floats(logprobs)[token], last
                if value > values[last]:
                    while rank and values[rank - 1] < value:
                        ids[rank], values[rank] = ids[rank - 1], values[rank - 1]
                        rank -= 1
                    ids[rank], values[rank] = token, value
