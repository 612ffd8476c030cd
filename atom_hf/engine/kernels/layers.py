"""Kernels for everything in a layer but attention. Each does the units from `begin` to `end`."""

import math

import numpy as np

from atom_hf.engine.kernels.gemm import PREFETCH_DISTANCE, multiply, multiply_compressed
from atom_hf.engine.kernels.intrinsics import floats, halves, kernel, segment_at, sequence_at, words
from atom_hf.engine.kernels.target import INPUT_BYTES, WEIGHT_OFFSET
from atom_hf.engine.kernels.vectors import (
    VECTOR,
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
from atom_hf.engine.layout import (
    ADD,
    COMPRESSED,
    DIGEST_WORDS,
    FLOAT32,
    GATE,
    GROUP,
    HIDDEN,
    INPUTS,
    INT8,
    LOGITS,
    PANEL,
    SEGMENT,
)

SEGMENT_BYTES = SEGMENT.itemsize


@kernel
def row_of(job: np.record, buffer: int, row: int) -> int:
    return job.buffers + buffer * job.buffer_bytes + 4 * row * job.stride


@kernel
def segment_of(job: np.record, index: int) -> np.record:
    return segment_at(job.segments + index * SEGMENT_BYTES)


@kernel
def row_count(job: np.record, step: np.record) -> int:
    return job.output_count if step.outputs_only else job.row_count


@kernel
def copy(source: int, target: int, count: int) -> None:
    for index in range(count):
        floats(target)[index] = floats(source)[index]


@kernel
def read_floats(source: int, source_format: int, first: int, count: int, target: int) -> None:
    """Copies `count` values of an fp32 or bf16 array, from the one at `first`, as fp32."""
    if source_format == FLOAT32:
        copy(source + 4 * first, target, count)
    else:
        for index in range(count):
            words(target)[index] = np.int32(halves(source)[first + index]) << 16


@kernel
def embed(job: np.record, step: np.record, begin: int, end: int) -> None:
    """Units are segments."""
    for index in range(begin, end):
        segment = segment_of(job, index)
        for offset in range(segment.count):
            token = words(sequence_at(segment.sequence).tokens)[segment.start + offset]
            target, width = row_of(job, HIDDEN, segment.row + offset), step.in_features
            read_floats(step.weights, step.format, token * width, width, target)


@kernel
def gather(job: np.record, step: np.record) -> None:
    """Moves the rows that give logits to the front."""
    for index in range(job.segment_count):
        segment = segment_of(job, index)
        first = segment.row + segment.count - segment.outputs
        for offset in range(segment.outputs):
            target = row_of(job, HIDDEN, segment.output_row + offset)
            copy(row_of(job, HIDDEN, first + offset), target, step.in_features)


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
                _quantise(values, target + at // GROUP * (INPUT_BYTES + 8))
            else:
                store(target + 4 * at, values)


@kernel
def _quantise(values: VectorType, group: int) -> None:
    peak = reduce_max(maximum(values, splat(1e-20) - values))
    stored = store_int8(group, values * splat(np.float32(127) / peak))
    floats(group + INPUT_BYTES)[0] = peak / np.float32(127)
    words(group + INPUT_BYTES)[1] = -WEIGHT_OFFSET * np.int32(reduce_sum(stored))


@kernel
def project(job: np.record, step: np.record, begin: int, end: int, scratch: int) -> None:
    """Units are panels or, in a gated step, pairs of a gate and an up panel, for SwiGLU."""
    weight_format, in_features, size = step.format, step.in_features, step.panel_bytes
    rows, stride = row_count(job, step), 4 * job.stride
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
