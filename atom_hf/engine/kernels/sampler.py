"""Chooses each row's next token as transformers' processors would, without sorting."""

import numpy as np

from atom_hf.engine.kernels.intrinsics import (
    doubles,
    float_of_bits,
    floats,
    kernel,
    sequence_at,
    words,
)
from atom_hf.engine.kernels.layers import segment_of
from atom_hf.engine.kernels.vectors import (
    VECTOR,
    exp,
    load,
    mask_tail,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
    store,
    where_at_least,
)
from atom_hf.engine.layout import BUCKETS, PANEL

NEGLIGIBLE = 30.0  # nats below the likeliest token: one chance in 10^13
INFINITY_BITS = 0x7F800000


@kernel
def sample(job: np.record, begin: int, end: int, scratch: int) -> None:
    """Units are segments, which move on to the token chosen. If no logit is finite, it is -1."""
    for index in range(begin, end):
        segment = segment_of(job, index)
        if not segment.chooses:
            continue
        sequence, position = sequence_at(segment.sequence), segment.start + segment.count
        row = 4 * (segment.output_row + segment.outputs - 1) * job.logit_stride
        if sequence.repetition_penalty != 1:
            _apply_repetition_penalty(job.logits + row, sequence, position, scratch)
        uniform = doubles(sequence.uniforms)[position - sequence.prompt_length]
        token = _choose(sequence, job.logits + row, uniform, scratch, job.logit_stride)
        words(sequence.tokens)[position], segment.start = token, position
        if token >= 0 and position >= sequence.logprobs_from:
            logprob = floats(job.logprobs + row)[token]
            floats(sequence.logprobs)[position - sequence.logprobs_from] = logprob
        ended = token < 0
        for end_index in range(sequence.end_count):
            ended |= token == words(sequence.end_ids)[end_index]
        if ended:
            job.repeats = 1


@kernel
def _apply_repetition_penalty(address: int, sequence: np.record, length: int, scratch: int) -> None:
    logits, before, tokens = floats(address), floats(scratch), words(sequence.tokens)
    penalty = np.float32(sequence.repetition_penalty)
    for index in range(length):  # read first, so that a repeated token counts once
        before[index] = logits[tokens[index]]
    for index in range(length):
        value = before[index]
        logits[tokens[index]] = value * penalty if value < 0 else value / penalty


@kernel
def _choose(settings: np.record, logits: int, uniform: float, scratch: int, width: int) -> int:
    """Top-k, then top-p (Holtzman et al. 2019, arXiv 1904.09751), then inverse-CDF sampling."""
    span = 4 * (width + BUCKETS)
    values, weights, tokens = scratch, scratch + span, words(scratch + 2 * span)
    for at in range(0, BUCKETS, PANEL):
        store(values + 4 * at, splat(-np.inf))
        store(weights + 4 * at, splat(1.0))
    peaks, check = splat(-np.inf), splat(0.0)
    for at in range(0, settings.vocab_size, PANEL):
        some = mask_tail(load(logits + 4 * at), settings.vocab_size - at, -np.inf)
        bucket = values + 4 * (at % BUCKETS)
        store(bucket, maximum(some, load(bucket)))
        peaks, check = maximum(some, peaks), check + maximum(splat(0.0), some)
    peak = reduce_max(peaks)
    if not (np.isfinite(peak) and reduce_sum(check) >= 0):
        return -1

    # The k-th largest of the buckets' peaks rules out all but a few more than k tokens.
    floor = min(peak, np.float32(max(peak - NEGLIGIBLE * settings.temperature, -1e38)))
    if settings.temperature and 0 < settings.top_k <= BUCKETS:
        floor = max(floor, _threshold(values, weights, BUCKETS, settings.top_k))
    count = 0
    for at in range(0, settings.vocab_size, PANEL):
        if reduce_max(load(logits + 4 * at)) >= floor:
            for token in range(at, min(at + PANEL, settings.vocab_size)):
                floats(values)[count], tokens[count] = floats(logits)[token], token
                count += floats(logits)[token] >= floor
    if not settings.temperature:
        return tokens[0]

    store(values + 4 * count, splat(-np.inf))
    if 0 < settings.top_k < count:
        for at in range(0, count, PANEL):
            store(weights + 4 * at, splat(1.0))
        floor = _threshold(values, weights, count, settings.top_k)
    temperature = splat(min(max(settings.temperature, 1e-30), 1e30))
    for at in range(0, 4 * count, VECTOR):
        some = load(values + at)
        store(weights + at, where_at_least(some, floor, exp((some - splat(peak)) / temperature)))
    if settings.top_p < 1:
        mass = _mass(values, weights, count, floor)
        wanted = max(settings.top_p * mass, 0.5)  # the peak weighs 1
        floor = max(floor, _threshold(values, weights, count, wanted))
    left, chosen = uniform * _mass(values, weights, count, floor), tokens[0]
    for index in range(count):
        if floats(values)[index] >= floor and floats(weights)[index] > 0:
            left, chosen = left - floats(weights)[index], tokens[index]
            if left < 0:
                break
    return chosen


@kernel
def _mass(values: int, weights: int, count: int, floor: float | np.float32) -> float:
    sums = splat(0.0)
    for at in range(0, 4 * count, VECTOR):
        sums = sums + where_at_least(load(values + at), floor, load(weights + at))
    return reduce_sum(sums)


@kernel
def _threshold(values: int, weights: int, count: int, wanted: float) -> float:
    """The highest floor that keeps the wanted weight, by bisection on the floats' bits."""
    low, high = -INFINITY_BITS, INFINITY_BITS
    while high - low > 1:
        middle = (low + high) >> 1
        enough = _mass(values, weights, count, _ranked(middle)) >= wanted
        low, high = (middle, high) if enough else (low, middle)
    return _ranked(low)


@kernel
def _ranked(rank: int) -> float:
    return float_of_bits(rank) if rank >= 0 else -float_of_bits(-rank)
