"""Writes matrices as panels, in the formats that `layout` describes."""

import numpy as np
from llvmlite import ir
from numba import types

from atom_hf.engine.kernels.compression import compress
from atom_hf.engine.kernels.intrinsics import I32, kernel, longs, primitive, read, write
from atom_hf.engine.kernels.layers import read_floats
from atom_hf.engine.kernels.target import WEIGHT_OFFSET
from atom_hf.engine.kernels.vectors import (
    FLOATS,
    VECTOR,
    WORDS,
    Vector,
    absolute,
    ceil_bfloat16,
    load,
    load_bfloat16,
    maximum,
    reduce_sum,
    splat,
    store,
    store_pairs,
)
from atom_hf.engine.layout import (
    BFLOAT16,
    FLOAT32,
    GROUP,
    INT8,
    NOT_BFLOAT16,
    NOT_FINITE,
    PACKED,
    PANEL,
    PANEL_GROUP_BYTES,
    PANELS,
    TOO_MANY_OUTLIERS,
)

TILE = PANEL * VECTOR  # bytes


@kernel
def pack(step: np.record, begin: int, end: int, scratch: int) -> int:
    """Units are panels. The scratch space holds a tile and one panel in fp32."""
    in_features = step.in_features
    for unit in range(begin, end):
        target = step.weights + unit * step.panel_bytes
        panel = target if step.format == FLOAT32 else scratch + TILE
        if step.source_format == PANELS:
            panel = step.source + unit * in_features * VECTOR
        else:
            for at in range(0, in_features, PANEL):
                _read_tile(step, unit, at, scratch)
                _transpose(scratch, panel + at * VECTOR)
        zeros, lost = splat(0.0), splat(0.0)
        for at in range(0, in_features * VECTOR, VECTOR):
            weights = load(panel + at)
            zeros, lost = zeros + (weights - weights), lost + _low_bits(weights)
        if reduce_sum(zeros) != 0:
            return NOT_FINITE
        if step.format == INT8:
            for group in range(in_features // GROUP):
                _quantise(panel + group * GROUP * VECTOR, target + group * PANEL_GROUP_BYTES)
        elif step.format == FLOAT32:
            continue
        elif reduce_sum(lost):
            return NOT_BFLOAT16
        elif step.format == BFLOAT16:
            for index in range(in_features):
                store_pairs(target + index * 2 * PANEL, load(panel + index * VECTOR))
        elif not compress(panel, in_features, step.columns, target, step.panel_bytes):
            return TOO_MANY_OUTLIERS
    return PACKED


@kernel
def _read_tile(step: np.record, unit: int, column: int, tile: int) -> None:
    """PANEL columns of a panel's rows, filled out with zeros. A missing row has the address 0."""
    count = min(PANEL, step.columns - column)
    for index in range(PANEL):
        row, target = longs(step.source)[unit * PANEL + index], tile + index * VECTOR
        if not row or count < PANEL:
            store(target, splat(0.0))
            read_floats(row, step.source_format, column, count if row else 0, target)
        elif step.source_format == FLOAT32:
            store(target, load(row + 4 * column))
        else:
            store(target, load_bfloat16(row + 2 * column))


@kernel
def _transpose(tile: int, target: int) -> None:
    """By log2(PANEL) perfect shuffles (Stone 1971), back and forth between the two places."""
    for _ in range(5):
        for row in range(PANEL // 2):
            upper = tile + row * VECTOR
            _store_interleaved(target + 2 * row * VECTOR, load(upper), load(upper + TILE // 2))
        tile, target = target, tile


@primitive(types.void, types.int64, Vector, Vector)
def _store_interleaved(builder: ir.IRBuilder, address: ir.Value, a: ir.Value, b: ir.Value) -> None:
    order = [side + lane for lane in range(PANEL) for side in (0, PANEL)]
    write(builder, builder.shuffle_vector(a, b, ir.VectorType(I32, 2 * PANEL)(order)), address)


@primitive(Vector, Vector)
def _low_bits(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    """What bf16 would drop, as whole numbers."""
    return builder.sitofp(builder.and_(builder.bitcast(vector, WORDS), WORDS(0xFFFF)), FLOATS)


@kernel
def _quantise(source: int, target: int) -> None:
    peaks = splat(0.0)
    for index in range(GROUP):
        peaks = maximum(peaks, absolute(load(source + index * VECTOR)))
    scales = ceil_bfloat16(maximum(peaks / splat(127.0), splat(1e-20)))  # up, so nothing clips
    for quad in range(GROUP // 4):
        _store_quad(target + quad * VECTOR, source + 4 * quad * VECTOR, scales)
    store_pairs(target + GROUP * PANEL, scales)


@primitive(types.void, types.int64, types.int64, Vector)
def _store_quad(
    builder: ir.IRBuilder, target: ir.Value, source: ir.Value, scales: ir.Value
) -> None:
    quad = WORDS(0)
    for byte in range(4):
        scaled = builder.fdiv(read(builder, FLOATS, source, byte * VECTOR), scales)
        level = builder.fptosi(builder.fadd(scaled, FLOATS(128.5)), WORDS)
        level = builder.and_(builder.add(level, WORDS(WEIGHT_OFFSET - 128)), WORDS(255))
        quad = builder.or_(quad, builder.shl(level, WORDS(8 * byte)))
    write(builder, quad, target)
