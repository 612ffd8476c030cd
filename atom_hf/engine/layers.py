"""Kernels for everything in a layer but attention. Each does the units from `begin` to `end`."""

import math
from typing import Any

import numpy as np

from atom_hf.engine.layout import (
    ADD,
    DIGEST_WORDS,
    GATE,
    GROUP,
    HIDDEN,
    INPUTS,
    INT8,
    LOGITS,
    PANEL,
    ROW_GROUP_BYTES,
    SEGMENT,
    TRIMMED,
)
from atom_hf.engine.machine import floats, kernel, segment_at, words
from atom_hf.engine.tiles import multiply, multiply_trimmed
from atom_hf.engine.vectors import (
    exp,
    first,
    larger,
    largest,
    load,
    splat,
    store,
    store_int8,
    total,
)

VECTOR = 4 * PANEL  # bytes
SEGMENT_BYTES = SEGMENT.itemsize


@kernel
def row_of(job: Any, buffer: int, row: int) -> int:
    return job.buffers + buffer * job.buffer_bytes + 4 * row * job.pitch


@kernel
def copy(source: int, target: int, count: int) -> None:
    for index in range(count):
        floats(target)[index] = floats(source)[index]


@kernel
def embed(job: Any, step: Any, begin: int, end: int) -> None:
    """Units are segments."""
    for index in range(begin, end):
        segment = segment_at(job.segments + index * SEGMENT_BYTES)
        for offset in range(segment.count):
            token = words(segment.tokens)[segment.start + offset]
            target = row_of(job, HIDDEN, segment.row + offset)
            copy(step.weights + 4 * token * step.depth, target, step.depth)


@kernel
def prepare(job: Any, step: Any, begin: int, end: int) -> None:
    """Makes rows a projection's input: normalised if there are gains, padded, and in its format."""
    width, gains = step.depth, step.weights
    for row in range(begin, end):
        source, target = row_of(job, step.source, row), row_of(job, INPUTS, row)
        factor = splat(1.0)
        if gains:
            squares = splat(0.0)
            for at in range(0, width, PANEL):
                values = first(load(source + 4 * at), width - at, 0.0)
                squares = squares + values * values
            factor = splat(1 / math.sqrt(total(squares) / width + job.epsilon))
        for at in range(0, width, GROUP):
            values = first(load(source + 4 * at), width - at, 0.0) * factor
            if gains:
                values = values * load(gains + 4 * at)
            if step.format == INT8:
                _quantise(values, target + at // GROUP * ROW_GROUP_BYTES)
            else:
                store(target + 4 * at, values)


@kernel
def _quantise(values: Any, group: int) -> None:
    peak = largest(larger(values, splat(1e-20) - values))
    stored = store_int8(group, values * splat(np.float32(127) / peak))
    floats(group + GROUP)[0] = peak / np.float32(127)
    words(group + GROUP)[1] = -128 * np.int32(total(stored))


@kernel
def project(job: Any, step: Any, begin: int, end: int, scratch: int) -> None:
    """Units are panels or, in a gated step, pairs of a gate panel and an up panel."""
    form, depth, size = step.format, step.depth, step.panel_bytes
    rows, pitch = job.row_count, 4 * job.pitch
    inputs, target, target_pitch = row_of(job, INPUTS, 0), row_of(job, step.target, 0), pitch
    if step.target == LOGITS:
        target, target_pitch = job.logits, 4 * job.logit_pitch
    # One row waits on memory throughout. Several have the time to fetch the next panel whole.
    gated, add, ahead = step.kind == GATE, step.kind == ADD, job.lookahead if rows == 1 else size
    for unit in range(begin, end):
        output = target + unit * VECTOR
        for part in range(1 + gated):
            panel = step.weights + (unit * (1 + gated) + part) * size, ahead, depth
            y = (scratch, VECTOR) if part else (output, target_pitch)
            if form == TRIMMED:
                multiply_trimmed(panel, rows, (inputs, pitch), y, add, scratch + rows * VECTOR)
            else:
                multiply(form, panel, rows, (inputs, pitch), y, add)
        for row in range(rows if gated else 0):
            gate, up = load(output + row * pitch), load(scratch + row * VECTOR)
            store(output + row * pitch, gate * up / (splat(1.0) + exp(splat(0.0) - gate)))


@kernel
def digest(step: Any, begin: int, end: int) -> int:
    """Units are runs of words. Each word's multiplier depends on its place, so moves show too."""
    result, data = np.uint64(0), words(step.weights)
    for index in range(begin * DIGEST_WORDS, min(end * DIGEST_WORDS, step.depth)):
        key = np.uint32(np.uint32(index) * np.uint32(0x9E3779B1))
        key = np.uint32(key ^ (key >> np.uint32(15)) | np.uint32(1))
        result += np.uint64(np.uint32(data[index])) * np.uint64(key)
    return np.int64(result)  # type: ignore[return-value]
