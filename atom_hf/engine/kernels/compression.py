"""Lossless compression of bf16 weights to 12 bits, since a large model's token waits on memory.

Like DFloat11 (Zhang et al. 2025, arXiv 2504.11651) it saves the exponent's redundancy, but with a
fixed-length code that decodes in registers. Each output's weights are divided by a power of two.
That leaves nearly all between LEAST and 2, where four bits of the exponent never change. Of every
four inputs, three are stored as in bf16, and carry the fourth's pieces in those bits.

A panel ends with its PANEL fp32 scales and the few smaller weights, its outliers, for which LEAST
stands in: an int32 (input * PANEL + output + 1) and an fp32 each, and then a zero.
"""

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from atom_hf.engine.kernels.intrinsics import floats, kernel, primitive, read, words, write
from atom_hf.engine.kernels.vectors import (
    FLOATS,
    PAIRS,
    VECTOR,
    Vector,
    absolute,
    load,
    magnitude,
    maximum,
    paired,
    reduce_max,
    splat,
    store,
    store_pairs,
    widen,
)
from atom_hf.engine.layout import BLOCK, BLOCK_BYTES, PANEL

LEAST = 2.0**-15
SIGN, KEPT, FIXED = 0x8000, 0x87FF, 0x3800  # bits of a bf16
EXPONENT = 0x7F800000  # bits of an fp32
LEAST_SCALE = 2.0**-111  # so that no stand-in is denormal
# For each piece of a block's fourth weight: the weight that carries it, its shift, and its mask.
PIECES = ((0, 11, 0x000F), (1, 7, 0x00F0), (2, 3, 0x0700), (2, -1, SIGN))
BOTH = 0x10001  # repeats a mask for each half of a word


@primitive(types.void, types.int64, types.int64, Vector)
def _compress_block(
    builder: ir.IRBuilder, block: ir.Value, source: ir.Value, scales: ir.Value
) -> None:
    codes = []
    for index in range(BLOCK):
        scaled = builder.fdiv(read(builder, FLOATS, source, index * VECTOR), scales)
        is_usual = builder.fcmp_ordered(">=", magnitude(builder, scaled), FLOATS(LEAST))
        pairs = paired(builder, builder.select(is_usual, scaled, FLOATS(None)))
        codes.append(builder.and_(pairs, PAIRS(KEPT * BOTH)))
    for carrier, shift, mask in PIECES:
        move = builder.shl if shift > 0 else builder.lshr
        piece = move(builder.and_(codes[-1], PAIRS(mask * BOTH)), PAIRS(abs(shift)))
        codes[carrier] = builder.or_(codes[carrier], piece)
    for index, pairs in enumerate(codes[:-1]):
        write(builder, pairs, block, index * 2 * PANEL)


@kernel
def compress(source: int, in_features: int, columns: int, panel: int, size: int) -> bool:
    """Writes an fp32 panel of bf16 values. False if outliers abound, as after pruning."""
    scales, peaks = panel + in_features // BLOCK * BLOCK_BYTES, splat(0.0)
    for index in range(in_features):
        peaks = maximum(peaks, absolute(load(source + index * VECTOR)))
    store(scales, peaks)
    for output in range(PANEL):
        if floats(scales)[output]:  # an output of zeros gets them from its scale
            words(scales)[output] &= EXPONENT
            floats(scales)[output] = max(floats(scales)[output], LEAST_SCALE)
    for block in range(in_features // BLOCK):
        _compress_block(panel + block * BLOCK_BYTES, source + block * BLOCK * VECTOR, load(scales))
    entry, floors = scales + VECTOR, load(scales) * splat(LEAST)
    for index in range(columns):  # the padding meets inputs of zero
        if reduce_max(floors - absolute(load(source + index * VECTOR))) > 0:
            for place in range(index * PANEL, (index + 1) * PANEL):
                if abs(floats(source)[place]) < floats(scales)[place % PANEL] * LEAST:
                    if entry + 12 > panel + size:
                        return False
                    words(entry)[0], floats(entry)[1] = place + 1, floats(source)[place]
                    entry += 8
    words(entry)[0] = 0
    return True


def emit_decompress(builder: ir.IRBuilder, block: ir.Value) -> list[ir.Value]:
    """The weights of a block's inputs, still to be scaled."""
    carriers = [read(builder, PAIRS, block, n * 2 * PANEL) for n in range(3)]
    fourth = PAIRS(0)
    for carrier, shift, mask in PIECES:
        shift_back = builder.lshr if shift > 0 else builder.shl
        piece = shift_back(carriers[carrier], PAIRS(abs(shift)))
        fourth = builder.or_(fourth, builder.and_(piece, PAIRS(mask * BOTH)))
    kept = (builder.and_(pairs, PAIRS(KEPT * BOTH)) for pairs in (*carriers, fourth))
    return [widen(builder, builder.or_(pairs, PAIRS(FIXED * BOTH))) for pairs in kept]


@primitive(types.UniTuple(Vector, BLOCK), types.int64)
def _decompress_block(builder: ir.IRBuilder, block: ir.Value) -> ir.Value:
    return cgutils.pack_array(builder, emit_decompress(builder, block))


@kernel
def decompress(panel: int, in_features: int, target: int) -> None:
    """Writes the panel in bf16, with its stand-ins."""
    scales = load(panel + in_features // BLOCK * BLOCK_BYTES)
    for block in range(in_features // BLOCK):
        weights = _decompress_block(panel + block * BLOCK_BYTES)
        for index in range(BLOCK):
            store_pairs(target + (block * BLOCK + index) * 2 * PANEL, weights[index] * scales)


@kernel
def add_outliers(panel: int, in_features: int, source: int, target: int) -> None:
    """In one row's sums, puts the outliers in the place of their stand-ins."""
    scales = panel + in_features // BLOCK * BLOCK_BYTES
    entry = scales + 4 * PANEL
    while words(entry)[0]:
        place = words(entry)[0] - 1
        value, output = floats(source)[place // PANEL], place % PANEL
        floats(target)[output] -= value * (floats(scales)[output] * np.float32(LEAST))
        floats(target)[output] += value * floats(entry)[1]
        entry += 8
