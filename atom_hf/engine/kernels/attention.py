"""Attention over a paged KV cache (Kwon et al. 2023, arXiv 2309.06180).

A page's keys and values are panels, so the GEMM kernel reads them.
"""

import numpy as np

from atom_hf.engine.kernels.gemm import multiply
from atom_hf.engine.kernels.intrinsics import floats, halves, kernel, longs, sequence_at, words
from atom_hf.engine.kernels.layers import copy, row_of, segment_of
from atom_hf.engine.kernels.vectors import (
    VECTOR,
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
from atom_hf.engine.layout import FLOAT32, INNER, PAGE, PANEL, QKV, QUERIES

# The address of a sequence's page table, and the offset in each page of one layer's KV head.
Head = tuple[int, int]


@kernel
def attend(job: np.record, step: np.record, begin: int, end: int, scratch: int) -> None:
    """Units are (segment, KV head) pairs. Their new keys and values join the cache first."""
    group = job.num_heads // job.num_kv_heads
    for unit in range(begin, end):
        index, head = divmod(unit, job.num_kv_heads)
        segment, cache = segment_of(job, index), _head(job, step, unit)
        for offset in range(segment.count):
            _write_kv(job, segment, offset, head, cache, scratch)
        skipped, first_row = 0, segment.row
        if step.outputs_only:
            skipped = segment.count - segment.outputs
            first_row = segment.output_row - skipped
        following = min(unit + 1, end - 1)
        last_page = segment_of(job, following // job.num_kv_heads).start // PAGE
        upcoming = _head(job, step, following), last_page
        for query in range(skipped * group, segment.count * group, QUERIES):
            _attend_block(job, segment, query, head, cache, upcoming, first_row, scratch)


@kernel
def _head(job: np.record, step: np.record, unit: int) -> Head:
    index, head = divmod(unit, job.num_kv_heads)
    pages = sequence_at(segment_of(job, index).sequence).pages
    return pages, (step.layer * job.num_kv_heads + head) * job.head_bytes


@kernel
def _keys(cache: Head, page: int) -> int:
    return longs(cache[0])[page] + cache[1]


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
    job: np.record, segment: np.record, offset: int, head: int, cache: Head, scratch: int
) -> None:
    head_dim, position = job.head_dim, segment.start + offset
    key = row_of(job, QKV, segment.row + offset) + 4 * (job.num_heads + head) * head_dim
    _apply_rope(job, key, position, scratch, 1.0)
    keys, slot = _keys(cache, position // PAGE), position % PAGE
    for at in range(0, head_dim, PANEL):
        value = mask_tail(load(key + 4 * (job.num_kv_heads * head_dim + at)), head_dim - at, 0.0)
        # Values are read in pairs, so the one after an even slot must not be a stale infinity.
        place, partner = (head_dim + at + slot) * PANEL, (head_dim + at + (slot | 1)) * PANEL
        if job.cache_format == FLOAT32:
            store(keys + 4 * partner, splat(0.0))
            store(keys + 4 * place, value)
        else:
            store_pairs(keys + 2 * partner, splat(0.0))
            store_pairs(keys + 2 * place, nearest_bfloat16(value))
            store(scratch + 4 * at, nearest_bfloat16(load(scratch + 4 * at)))
    if job.cache_format == FLOAT32:
        for index in range(head_dim):
            floats(keys)[index * PAGE + slot] = floats(scratch)[index]
    else:
        slot = 2 * slot % PAGE + 2 * slot // PAGE  # beside its partner in a word
        for index in range(head_dim):
            halves(keys)[index * PAGE + slot] = words(scratch)[index] >> 16


@kernel
def _attend_block(
    job: np.record,
    segment: np.record,
    query: int,
    head: int,
    cache: Head,
    upcoming: tuple[Head, int],
    first_row: int,
    scratch: int,
) -> None:
    """softmax(QK^T)V for QUERIES of a KV head's queries, counted by token and then by head.

    Reading keys prefetches their values, and reading values the keys of the upcoming unit.
    """
    head_dim, cache_format = job.head_dim, job.cache_format
    group = job.num_heads // job.num_kv_heads
    rows = min(QUERIES, segment.count * group - query)
    size = PANEL * (4 if cache_format == FLOAT32 else 2)  # bytes an input
    seen = segment.start + (query + rows - 1) // group + 1
    pages = (seen + PAGE - 1) // PAGE
    stride, score_stride = VECTOR * (head_dim // PANEL + 2), VECTOR * (pages | 1)
    scores = scratch + QUERIES * stride
    for row in range(rows):
        offset, member = divmod(query + row, group)
        source = row_of(job, QKV, segment.row + offset) + 4 * (head * group + member) * head_dim
        position = segment.start + offset
        _apply_rope(job, source, position, scratch + row * stride, job.attention_scale)
    for page in range(pages):
        panel = _keys(cache, page), head_dim * size, head_dim
        product = scores + page * VECTOR, score_stride
        multiply(cache_format, panel, rows, (scratch, stride), product, False)
    for row in range(rows):
        _softmax(scores + row * score_stride, segment.start + (query + row) // group + 1, seen)
    for page in range(pages):
        values, count = _keys(cache, page) + head_dim * size, min(PAGE, seen - page * PAGE)
        distance = _keys(upcoming[0], min(page, upcoming[1])) - values
        weights = scores + page * VECTOR, score_stride
        for at in range(0, head_dim, PANEL):
            panel = values + at * size, distance, count + count % 2
            multiply(cache_format, panel, rows, weights, (scratch + 4 * at, stride), page > 0)
    for row in range(rows):
        offset, member = divmod(query + row, group)
        target = row_of(job, INNER, first_row + offset) + 4 * (head * group + member) * head_dim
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
