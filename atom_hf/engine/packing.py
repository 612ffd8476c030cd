"""Writes matrices as panels, in the formats that `layout` describes."""

from collections.abc import Sequence

import numpy as np

from atom_hf.engine.layout import (
    BFLOAT16,
    FLOAT32,
    GROUP,
    INT8,
    PANEL,
    PANEL_GROUP_BYTES,
    TRIMMED,
    padded,
    paired,
)
from atom_hf.engine.trimming import trim, trimmed_bytes

AT_ONCE = 8 * PANEL  # outputs; few enough to stay in cache


def panel_bytes(form: int, depth: int) -> int:
    if form == TRIMMED:
        return trimmed_bytes(depth)
    if form == INT8:
        return depth // GROUP * PANEL_GROUP_BYTES
    return depth * PANEL * (4 if form == FLOAT32 else 2)


def room_for(form: int, outputs: int, width: int) -> int:
    """The most bytes that `pack` writes."""
    form = BFLOAT16 if form == TRIMMED else form
    return padded(outputs, PANEL) // PANEL * panel_bytes(form, padded(width, GROUP))


def pack(matrices: Sequence[np.ndarray], form: int, target: np.ndarray) -> int:
    """Two matrices take turns, panel by panel. Returns `form`, or bf16 if trimming fails."""
    outputs, width = matrices[0].shape
    depth, free = padded(width, GROUP), target
    for row in range(0, outputs, AT_ONCE):
        blocks = [_panels(matrix[row : row + AT_ONCE], depth) for matrix in matrices]
        panels = np.stack(blocks, 1).reshape(-1, PANEL, depth) if len(blocks) > 1 else blocks[0]
        data = trim(panels, width) if form == TRIMMED else _encode(panels, form)
        if data is None:
            return pack(matrices, BFLOAT16, target)
        free[: data.size], free = data.ravel(), free[data.size :]
    return form


def _panels(matrix: np.ndarray, depth: int) -> np.ndarray:
    """[panels, PANEL, depth], filled out with zeros."""
    missing = -len(matrix) % PANEL, depth - matrix.shape[1]
    matrix = np.pad(matrix, [(0, count) for count in missing]) if any(missing) else matrix
    return matrix.reshape(-1, PANEL, depth)


def _encode(panels: np.ndarray, form: int) -> np.ndarray:
    if form == BFLOAT16:
        return paired(panels.view(np.uint32) >> 16).ravel().view(np.uint8)
    groups = panels.transpose(0, 2, 1).reshape(-1, GROUP, PANEL)
    return (quantise(groups) if form == INT8 else groups).ravel().view(np.uint8)


def quantise(groups: np.ndarray) -> np.ndarray:
    """[groups, GROUP, PANEL] floats as [groups, PANEL_GROUP_BYTES] bytes."""
    exact = np.maximum(np.abs(groups).max(1, keepdims=True) / np.float32(127), np.float32(1e-20))
    bits = (exact.view(np.uint32) + 0xFFFF) >> 16  # rounded up to bf16, so that nothing clips
    levels = (groups / (bits << 16).view(np.float32) + np.float32(128.5)).astype(np.int32)
    quads = sum(levels[:, byte::4] << 8 * byte for byte in range(4))
    parts = (np.ascontiguousarray(part) for part in (quads, paired(bits.transpose(0, 2, 1))))
    return np.hstack([part.reshape(len(groups), -1).view(np.uint8) for part in parts])
