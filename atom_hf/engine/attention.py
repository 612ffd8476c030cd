"""Attention over a KV cache that is stored as panels, so that the GEMM kernel reads it.

For each layer and KV head, keys are [capacity / PANEL, head_dim, PANEL] and values are
[head_dim / PANEL, capacity, PANEL].
"""

import numpy as np

from atom_hf.engine.gemm import multiply
from atom_hf.engine.intrinsics import floats, halves, kernel, segment_at, words
from atom_hf.engine.layers import SEGMENT_BYTES, VECTOR, copy, row_of
from atom_hf.engine.layout import ATTEND, FLOAT32, INNER, PANEL, QKV, QUERIES
from atom_hf.engine.vectors import (
    exp,
    load,
    mask_tail,
    maximum,
    nearest_bfloat16,
    reduce_max,
    reduce_sum,
    splat,
    store,
    store_pairs,
)


@kernel
def attend(job: np.record, step: np.record, begin: int, end: int, scratch: int) -> None:
    """Units are (segment, KV head) pairs. Their new keys and values join the cache first."""
    for unit in range(begin, end):
        index, head = divmod(unit, job.num_kv_heads)
        segment = segment_at(job.segments + index * SEGMENT_BYTES)
        keys, values = _kv_addresses(job, step, unit)
        next_keys, next_values = _kv_addresses(job, step, min(unit + 1, end - 1))
        for offset in range(segment.count):
            _write_kv(job, segment, offset, head, keys, values, scratch)
        if step.kind == ATTEND:
            # With the distances to the next unit's, which is prefetched meanwhile.
            cache = keys, values, next_keys - keys, next_values - values
            for query in range(0, segment.count * job.num_heads // job.num_kv_heads, QUERIES):
                _attend_block(job, segment, query, head, cache, scratch)


@kernel
def _kv_addresses(job: np.record, step: np.record, unit: int) -> tuple[int, int]:
    size = 4 if job.cache_format == FLOAT32 else 2  # bytes a value
    panels = (job.head_dim + PANEL - 1) // PANEL
    index, head = divmod(unit, job.num_kv_heads)
    segment = segment_at(job.segments + index * SEGMENT_BYTES)
    earlier = (step.layer * job.num_kv_heads + head) * segment.capacity * size
    keys, values = earlier * job.head_dim, earlier * panels * PANEL
    return segment.keys + keys, segment.values + values


@kernel
def _apply_rope(job: np.record, source: int, position: int, target: int, scale: float) -> None:
    """RoPE. It reads and writes up to a vector past the head's end."""
    half = 2 * job.head_dim  # bytes
    cos = job.rope_table + 2 * half * position
    sin = cos + half
    for side in range(2):
        own, other, sign = source + side * half, source + (1 - side) * half, splat(2 * side - 1)
        for at in range(0, half, VECTOR):
            turned = load(own + at) * load(cos + at) + sign * load(other + at) * load(sin + at)
            store(target + side * half + at, turned * splat(scale))


@kernel
def _write_kv(
    job: np.record, segment: np.record, offset: int, head: int, keys: int, values: int, scratch: int
) -> None:
    head_dim, position = job.head_dim, segment.start + offset
    key = row_of(job, QKV, segment.row + offset) + 4 * (job.num_heads + head) * head_dim
    _apply_rope(job, key, position, scratch, 1.0)
    panel, column = position // PANEL * PANEL * head_dim, position % PANEL
    for at in range(0, head_dim, PANEL):
        value = mask_tail(load(key + 4 * (job.num_kv_heads * head_dim + at)), head_dim - at, 0.0)
        place = at * segment.capacity + position * PANEL
        if job.cache_format == FLOAT32:
            store(values + 4 * place, value)
        else:
            store_pairs(values + 2 * place, nearest_bfloat16(value))
            store(scratch + 4 * at, nearest_bfloat16(load(scratch + 4 * at)))
    if job.cache_format == FLOAT32:
        for index in range(head_dim):
            floats(keys)[panel + index * PANEL + column] = floats(scratch)[index]
    else:
        column = 2 * column % PANEL + 2 * column // PANEL  # beside its partner in a word
        for index in range(head_dim):
            halves(keys)[panel + index * PANEL + column] = words(scratch)[index] >> 16


@kernel
def _attend_block(
    job: np.record,
    segment: np.record,
    query: int,
    head: int,
    cache: tuple[int, int, int, int],
    scratch: int,
) -> None:
    """softmax(QK^T)V for QUERIES of a KV head's queries, counted by token and then by head."""
    keys, values, to_next_keys, to_next_values = cache
    head_dim, cache_format = job.head_dim, job.cache_format
    group = job.num_heads // job.num_kv_heads
    rows = min(QUERIES, segment.count * group - query)
    size = 4 if cache_format == FLOAT32 else 2  # bytes a value
    seen = segment.start + (query + rows - 1) // group + 1
    stride, score_stride = VECTOR * (head_dim // PANEL + 2), 4 * segment.capacity + VECTOR
    scores = scratch + QUERIES * stride
    for row in range(rows):
        offset, member = divmod(query + row, group)
        source = row_of(job, QKV, segment.row + offset) + 4 * (head * group + member) * head_dim
        position = segment.start + offset
        _apply_rope(job, source, position, scratch + row * stride, job.attention_scale)
    for at in range(0, seen, PANEL):
        panel = keys + at * head_dim * size, to_next_keys, head_dim
        product = scores + 4 * at, score_stride
        multiply(cache_format, panel, rows, (scratch, stride), product, False)
    for row in range(rows):
        _softmax(scores + row * score_stride, segment.start + (query + row) // group + 1, seen)
    for at in range(0, head_dim, PANEL):
        panel = values + at * segment.capacity * size, to_next_values, seen + seen % 2
        product = scratch + 4 * at, stride
        multiply(cache_format, panel, rows, (scores, score_stride), product, False)
    for row in range(rows):
        offset, member = divmod(query + row, group)
        target = row_of(job, INNER, segment.row + offset) + 4 * (head * group + member) * head_dim
        copy(scratch + row * stride, target, head_dim)


@kernel
def _softmax(scores: int, visible: int, length: int) -> None:
    peaks, sums = splat(-np.inf), splat(0.0)
    for at in range(0, visible, PANEL):
        peaks = maximum(peaks, mask_tail(load(scores + 4 * at), visible - at, -np.inf))
    peak = splat(reduce_max(peaks))
    for at in range(0, length, PANEL):
        weights = mask_tail(exp(load(scores + 4 * at) - peak), visible - at, 0.0)
        store(scores + 4 * at, weights)
        sums = sums + weights
    inverse = splat(np.float32(1) / reduce_sum(sums))
    for at in range(0, length, PANEL):
        store(scores + 4 * at, load(scores + 4 * at) * inverse)
