"""bf16 weights held exactly in 12 bits, since a large model's token waits on memory.

Each weight is divided by a power of two for its output. That leaves nearly all between LEAST and 2,
where four bits of the exponent never change. Of every four inputs, three are stored as in bf16, and
host the fourth's pieces in those bits. A panel ends with its PANEL fp32 scales and a list of the
few smaller weights, for which LEAST stands in: an int32 (input * PANEL + output + 1) and an fp32
each, and then a zero.
"""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from atom_hf.engine.layout import PANEL, padded, paired
from atom_hf.engine.machine import floats, kernel, primitive, read, words
from atom_hf.engine.vectors import PAIRS, Vector, load, store_pairs, widen

BLOCK, BLOCK_BYTES = 4, 6 * PANEL  # inputs
LEAST = 2.0**-15
SIGN, EXPONENT, KEPT, FIXED = 0x8000, 0x7F80, 0x87FF, 0x3800  # bits of a bf16
PIECES = ((0, 11, 0x000F), (1, 7, 0x00F0), (2, 3, 0x0700), (2, -1, SIGN))  # host, shift, mask
BOTH = 0x10001  # repeats a mask for each half of a word


def trimmed_bytes(depth: int) -> int:
    """A panel's size. Its list has room for one weight in 500, several times the usual."""
    return padded(depth // BLOCK * BLOCK_BYTES + 4 * PANEL + depth // 2 + 8, 64)


def trim(panels: np.ndarray, width: int) -> np.ndarray | None:
    """[panels, PANEL, depth] floats as bytes, or None if a list overflows, as after pruning."""
    count, _, depth = panels.shape
    bits = (panels.view(np.uint32) >> 16).astype(np.uint16)
    sizes = (bits & SIGN - 1).view(np.int16)
    peaks = sizes.max(2, keepdims=True)
    # No stand-in is denormal, and an output of zeros gets them from its scale.
    tops = np.maximum(peaks & EXPONENT, 16 << 7) * (peaks > 0)
    floors = tops - (15 << 7)
    small = sizes < floors
    small[..., width:] = False  # these meet inputs of zero
    places = np.flatnonzero(small)
    panel, output, source = np.unravel_index(places, small.shape)
    turn = np.arange(len(panel)) - np.searchsorted(panel, panel)

    data = np.zeros((count, trimmed_bytes(depth) // 4), np.uint32)
    body, scales, listed = np.split(data, np.cumsum([depth // BLOCK * BLOCK_BYTES // 4, PANEL]), 1)
    if 2 * turn.max(initial=0) + 2 >= listed.shape[1]:
        return None
    listed[panel, 2 * turn] = source * PANEL + output + 1
    listed[panel, 2 * turn + 1] = panels[panel, output, source].view(np.uint32)
    scales[:] = tops[..., 0].astype(np.uint32) << 16

    codes = (sizes - floors).view(np.uint16) & KEPT - SIGN | bits & SIGN
    codes.flat[places] = 0
    pairs = paired(codes).reshape(count, -1, BLOCK, PANEL // 2).transpose(2, 0, 1, 3).copy()
    for host, shift, mask in PIECES:
        piece = pairs[3] & mask * BOTH
        pairs[host] |= piece << shift if shift > 0 else piece >> -shift
    body[:] = pairs[:3].transpose(1, 2, 0, 3).reshape(count, -1)
    return data.view(np.uint8)


def restored(builder: Any, block: Any) -> list[Any]:
    """The weights of a block's inputs, still to be scaled."""
    hosts, guest = [read(builder, PAIRS, block, n * 2 * PANEL) for n in range(3)], PAIRS(0)
    for host, shift, mask in PIECES:
        moved = (builder.lshr if shift > 0 else builder.shl)(hosts[host], PAIRS(abs(shift)))
        guest = builder.or_(guest, builder.and_(moved, PAIRS(mask * BOTH)))
    kept = (builder.and_(pairs, PAIRS(KEPT * BOTH)) for pairs in (*hosts, guest))
    return [widen(builder, builder.or_(pairs, PAIRS(FIXED * BOTH))) for pairs in kept]


_restored = primitive(types.UniTuple(Vector, BLOCK), types.int64)(
    lambda builder, block: cgutils.pack_array(builder, restored(builder, block))
)


@kernel
def expand(panel: int, depth: int, target: int) -> None:
    """Writes the panel in bf16, with its stand-ins."""
    scales = load(panel + depth // BLOCK * BLOCK_BYTES)
    for block in range(depth // BLOCK):
        weights = _restored(panel + block * BLOCK_BYTES)
        for index in range(BLOCK):
            store_pairs(target + (block * BLOCK + index) * 2 * PANEL, weights[index] * scales)


@kernel
def add_listed(panel: int, depth: int, source: int, target: int) -> None:
    """In one row's sums, puts the listed weights in the place of their stand-ins."""
    scales = panel + depth // BLOCK * BLOCK_BYTES
    entry = scales + 4 * PANEL
    while words(entry)[0]:
        place = words(entry)[0] - 1
        value, output = floats(source)[place // PANEL], place % PANEL
        floats(target)[output] -= value * (floats(scales)[output] * np.float32(LEAST))
        floats(target)[output] += value * floats(entry)[1]
        entry += 8
