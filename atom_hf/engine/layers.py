"""Kernels for everything in a layer but attention. Each does the units from `begin` to `end`."""

import math

import numpy as np

from atom_hf.engine.gemm import PREFETCH_DISTANCE, multiply, multiply_compressed
from atom_hf.engine.intrinsics import floats, kernel, segment_at, words
from atom_hf.engine.layout import (
    ADD,
    COMPRESSED,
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
)
from atom_hf.engine.vectors import (
    VectorType,
    exp,
    load,
    mask_tail,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
    store,
    store_int8,
)

VECTOR = 4 * PANEL  # bytes
SEGMENT_BYTES = SEGMENT.itemsize


@kernel
def row_of(job: np.record, buffer: int, row: int) -> int:
    return job.buffers + buffer * job.buffer_bytes + 4 * row * job.stride


@kernel
def copy(source: int, target: int, count: int) -> None:
    for index in range(count):
        floats(target)[index] = floats(source)[index]


@kernel
def embed(job: np.record, step: np.record, begin: int, end: int) -> None:
    """Units are segments."""
    for index in range(begin, end):
        segment = segment_at(job.segments + index * SEGMENT_BYTES)
        for offset in range(segment.count):
            token = words(segment.tokens)[segment.start + offset]
            target = row_of(job, HIDDEN, segment.row + offset)
            copy(step.weights + 4 * token * step.in_features, target, step.in_features)


@kernel
def prepare(job: np.record, step: np.record, begin: int, end: int) -> None:
    """Makes rows a projection's input: RMSNorm if there is a weight, then padding and int8."""
    in_features, norm_weight = step.in_features, step.weights
    for row in range(begin, end):
        source, target = row_of(job, step.source, row), row_of(job, INPUTS, row)
        factor = splat(1.0)
        if norm_weight:
            squares = splat(0.0)
            for at in range(0, in_features, PANEL):
                values = mask_tail(load(source + 4 * at), in_features - at, 0.0)
                squares = squares + values * values
            factor = splat(1 / math.sqrt(reduce_sum(squares) / in_features + job.rms_norm_eps))
        for at in range(0, in_features, GROUP):
            values = mask_tail(load(source + 4 * at), in_features - at, 0.0) * factor
            if norm_weight:
                values = values * load(norm_weight + 4 * at)
            if step.format == INT8:
                _quantise(values, target + at // GROUP * ROW_GROUP_BYTES)
            else:
                store(target + 4 * at, values)


@kernel
def _quantise(values: VectorType, group: int) -> None:
    peak = reduce_max(maximum(values, splat(1e-20) - values))
    stored = store_int8(group, values * splat(np.float32(127) / peak))
    floats(group + GROUP)[0] = peak / np.float32(127)
    words(group + GROUP)[1] = -128 * np.int32(reduce_sum(stored))


@kernel
def project(job: np.record, step: np.record, begin: int, end: int, scratch: int) -> None:
    """Units are panels or, in a gated step, pairs of a gate and an up panel, for SwiGLU."""
    weight_format, in_features, size = step.format, step.in_features, step.panel_bytes
    rows, stride = job.row_count, 4 * job.stride
    inputs, target, target_stride = row_of(job, INPUTS, 0), row_of(job, step.target, 0), stride
    if step.target == LOGITS:
        target, target_stride = job.logits, 4 * job.logit_stride
    gated, add = step.kind == GATE, step.kind == ADD
    parts = 2 if gated else 1
    # One row waits on memory throughout. Several have the time to prefetch the next panel whole.
    prefetch_distance = PREFETCH_DISTANCE if rows == 1 else size
    for unit in range(begin, end):
        output = target + unit * VECTOR
        for part in range(parts):
            panel = step.weights + (unit * parts + part) * size, prefetch_distance, in_features
            y = (scratch, VECTOR) if part else (output, target_stride)
            if weight_format == COMPRESSED:
                multiply_compressed(panel, rows, (inputs, stride), y, add, scratch + rows * VECTOR)
            else:
                multiply(weight_format, panel, rows, (inputs, stride), y, add)
        for row in range(rows if gated else 0):
            gate, up = load(output + row * stride), load(scratch + row * VECTOR)
            store(output + row * stride, gate * up / (splat(1.0) + exp(splat(0.0) - gate)))


@kernel
def digest(step: np.record, begin: int, end: int) -> int:
    """A multilinear hash. Units are runs of words, and a word's multiplier depends on its place."""
    result, data = np.uint64(0), words(step.weights)
    for index in range(begin * DIGEST_WORDS, min(end * DIGEST_WORDS, step.in_features)):
        key = np.uint32(np.uint32(index) * np.uint32(0x9E3779B1))
        key = np.uint32(key ^ (key >> np.uint32(15)) | np.uint32(1))
        result += np.uint64(np.uint32(data[index])) * np.uint64(key)
    return np.int64(result)  # type: ignore[return-value]
