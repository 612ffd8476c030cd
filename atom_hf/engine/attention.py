"""Attention over a KV cache that is stored as panels, so that the matrix kernel reads it.

For each layer and key head, keys are [capacity / PANEL, head width, PANEL] and values are
[head width / PANEL, capacity, PANEL].
"""

from typing import Any

import numpy as np

from atom_hf.engine.layers import SEGMENT_BYTES, VECTOR, copy, row_of
from atom_hf.engine.layout import ATTEND, FLOAT32, MIXED, PANEL, QKV, QUERIES
from atom_hf.engine.machine import floats, halves, kernel, segment_at, words
from atom_hf.engine.tiles import multiply
from atom_hf.engine.vectors import (
    exp,
    first,
    larger,
    largest,
    load,
    nearest_bfloat16,
    splat,
    store,
    store_pairs,
    total,
)


@kernel
def attend(job: Any, step: Any, begin: int, end: int, scratch: int) -> None:
    """Units are (segment, key head) pairs. Their new keys and values join the cache first."""
    for unit in range(begin, end):
        index, head = divmod(unit, job.key_heads)
        segment = segment_at(job.segments + index * SEGMENT_BYTES)
        keys, values = _locate(job, step, unit)
        next_keys, next_values = _locate(job, step, min(unit + 1, end - 1))
        for offset in range(segment.count):
            _remember(job, segment, offset, head, keys, values, scratch)
        if step.kind == ATTEND:
            cache = keys, values, next_keys - keys, next_values - values
            for query in range(0, segment.count * job.heads // job.key_heads, QUERIES):
                _mix(job, segment, query, head, cache, scratch)


@kernel
def _locate(job: Any, step: Any, unit: int) -> tuple[int, int]:
    size, panels = 4 if job.cache_format == FLOAT32 else 2, -(-job.head_width // PANEL)
    index, head = divmod(unit, job.key_heads)
    segment = segment_at(job.segments + index * SEGMENT_BYTES)
    earlier = (step.layer * job.key_heads + head) * segment.capacity * size
    keys, values = earlier * job.head_width, earlier * panels * PANEL
    return segment.keys + keys, segment.values + values


@kernel
def _rotate(job: Any, source: int, position: int, target: int, scale: float) -> None:
    """RoPE. It reads and writes up to a vector past the head's end."""
    half = 2 * job.head_width  # bytes
    cos = job.rotations + 2 * half * position
    for side in range(2):
        own, other, sign = source + side * half, source + (1 - side) * half, splat(2 * side - 1)
        for at in range(0, half, VECTOR):
            turned = load(own + at) * load(cos + at) + sign * load(other + at) * load(
                cos + half + at
            )
            store(target + side * half + at, turned * splat(scale))


@kernel
def _remember(
    job: Any, segment: Any, offset: int, head: int, keys: int, values: int, scratch: int
) -> None:
    width, position = job.head_width, segment.start + offset
    key = row_of(job, QKV, segment.row + offset) + 4 * (job.heads + head) * width
    _rotate(job, key, position, scratch, 1.0)
    panel, column = position // PANEL * PANEL * width, position % PANEL
    for at in range(0, width, PANEL):
        value = first(load(key + 4 * (job.key_heads * width + at)), width - at, 0.0)
        place = at * segment.capacity + position * PANEL
        if job.cache_format == FLOAT32:
            store(values + 4 * place, value)
        else:
            store_pairs(values + 2 * place, nearest_bfloat16(value))
            store(scratch + 4 * at, nearest_bfloat16(load(scratch + 4 * at)))
    if job.cache_format == FLOAT32:
        for index in range(width):
            floats(keys)[panel + index * PANEL + column] = floats(scratch)[index]
    else:
        column = 2 * column % PANEL + 2 * column // PANEL  # beside its partner in a word
        for index in range(width):
            halves(keys)[panel + index * PANEL + column] = words(scratch)[index] >> 16


@kernel
def _mix(job: Any, segment: Any, query: int, head: int, cache: Any, scratch: int) -> None:
    """A key head's queries from this one on, counted token by token and then head by head."""
    keys, values, keys_ahead, values_ahead = cache
    width, form, group = job.head_width, job.cache_format, job.heads // job.key_heads
    rows, size = min(QUERIES, segment.count * group - query), 4 if form == FLOAT32 else 2
    seen = segment.start + (query + rows - 1) // group + 1
    pitch, score_pitch = VECTOR * (width // PANEL + 2), 4 * segment.capacity + VECTOR
    scores = scratch + QUERIES * pitch
    for row in range(rows):
        offset, member = divmod(query + row, group)
        source = row_of(job, QKV, segment.row + offset) + 4 * (head * group + member) * width
        _rotate(job, source, segment.start + offset, scratch + row * pitch, job.attention_scale)
    for at in range(0, seen, PANEL):
        panel = keys + at * width * size, keys_ahead, width
        multiply(form, panel, rows, (scratch, pitch), (scores + 4 * at, score_pitch), False)
    for row in range(rows):
        _softmax(scores + row * score_pitch, segment.start + (query + row) // group + 1, seen)
    for at in range(0, width, PANEL):
        panel = values + at * segment.capacity * size, values_ahead, seen + seen % 2
        multiply(form, panel, rows, (scores, score_pitch), (scratch + 4 * at, pitch), False)
    for row in range(rows):
        offset, member = divmod(query + row, group)
        target = row_of(job, MIXED, segment.row + offset) + 4 * (head * group + member) * width
        copy(scratch + row * pitch, target, width)


@kernel
def _softmax(scores: int, visible: int, length: int) -> None:
    peaks, sums = splat(-np.inf), splat(0.0)
    for at in range(0, visible, PANEL):
        peaks = larger(peaks, first(load(scores + 4 * at), visible - at, -np.inf))
    peak = splat(largest(peaks))
    for at in range(0, length, PANEL):
        weights = first(exp(load(scores + 4 * at) - peak), visible - at, 0.0)
        store(scores + 4 * at, weights)
        sums = sums + weights
    inverse = splat(np.float32(1) / total(sums))
    for at in range(0, length, PANEL):
        store(scores + 4 * at, load(scores + 4 * at) * inverse)
