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

from atom_hf.engine.intrinsics import floats, kernel, primitive, read, words
from atom_hf.engine.layout import PANEL, padded, paired
from atom_hf.engine.vectors import PAIRS, Vector, load, store_pairs, widen

BLOCK, BLOCK_BYTES = 4, 6 * PANEL  # inputs
LEAST = 2.0**-15
SIGN, EXPONENT, KEPT, FIXED = 0x8000, 0x7F80, 0x87FF, 0x3800  # bits of a bf16
MANTISSA_BITS = 7
# For each piece of a block's fourth weight: the weight that carries it, its shift, and its mask.
PIECES = ((0, 11, 0x000F), (1, 7, 0x00F0), (2, 3, 0x0700), (2, -1, SIGN))
BOTH = 0x10001  # repeats a mask for each half of a word


def compressed_bytes(in_features: int) -> int:
    """A panel's size. It has room for one outlier in 500 weights, several times the usual."""
    return padded(in_features // BLOCK * BLOCK_BYTES + 4 * PANEL + in_features // 2 + 8, 64)


def compress(panels: np.ndarray, columns: int) -> np.ndarray | None:
    """[panels, PANEL, in_features] floats as bytes. None if outliers abound, as after pruning."""
    count, _, in_features = panels.shape
    bits = (panels.view(np.uint32) >> 16).astype(np.uint16)
    magnitudes = (bits & (SIGN - 1)).view(np.int16)
    peaks = magnitudes.max(2, keepdims=True)
    # No stand-in is denormal, and an output of zeros gets them from its scale.
    scale_bits = np.maximum(peaks & EXPONENT, 16 << MANTISSA_BITS) * (peaks > 0)
    floors = scale_bits - (15 << MANTISSA_BITS)
    is_outlier = magnitudes < floors
    is_outlier[..., columns:] = False  # padding, which meets inputs of zero
    places = np.flatnonzero(is_outlier)
    panel, output, source = np.unravel_index(places, is_outlier.shape)
    rank = np.arange(len(panel)) - np.searchsorted(panel, panel)  # within its panel

    data = np.zeros((count, compressed_bytes(in_features) // 4), np.uint32)
    body_words = in_features // BLOCK * BLOCK_BYTES // 4
    body, scales, outliers = np.split(data, [body_words, body_words + PANEL], 1)
    if 2 * rank.max(initial=0) + 2 >= outliers.shape[1]:
        return None
    outliers[panel, 2 * rank] = source * PANEL + output + 1
    outliers[panel, 2 * rank + 1] = panels[panel, output, source].view(np.uint32)
    scales[:] = scale_bits[..., 0].astype(np.uint32) << 16

    codes = ((magnitudes - floors).view(np.uint16) & (KEPT - SIGN)) | (bits & SIGN)
    codes.flat[places] = 0
    pairs = paired(codes).reshape(count, -1, BLOCK, PANEL // 2).transpose(2, 0, 1, 3).copy()
    for carrier, shift, mask in PIECES:
        piece = pairs[3] & (mask * BOTH)
        pairs[carrier] |= piece << shift if shift > 0 else piece >> -shift
    body[:] = pairs[:3].transpose(1, 2, 0, 3).reshape(count, -1)
    return data.view(np.uint8)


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
