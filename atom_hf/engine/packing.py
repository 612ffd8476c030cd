"""Writes matrices as panels, in the formats that `layout` describes."""

from collections.abc import Sequence

import numpy as np

from atom_hf.engine.compression import compress, compressed_bytes
from atom_hf.engine.layout import (
    BFLOAT16,
    COMPRESSED,
    FLOAT32,
    GROUP,
    INT8,
    PANEL,
    PANEL_GROUP_BYTES,
    padded,
    paired,
)

AT_ONCE = 8 * PANEL  # out_features; few enough to stay in cache


def panel_bytes(weight_format: int, in_features: int) -> int:
    if weight_format == COMPRESSED:
        return compressed_bytes(in_features)
    if weight_format == INT8:
        return in_features // GROUP * PANEL_GROUP_BYTES
    return in_features * PANEL * (4 if weight_format == FLOAT32 else 2)


def max_packed_bytes(weight_format: int, out_features: int, columns: int) -> int:
    """The most bytes that `pack` writes."""
    weight_format = BFLOAT16 if weight_format == COMPRESSED else weight_format
    return padded(out_features, PANEL) // PANEL * panel_bytes(weight_format, padded(columns, GROUP))


def pack(matrices: Sequence[np.ndarray], weight_format: int, target: np.ndarray) -> int:
    """Two matrices are interleaved, panel by panel. Returns the format that it could use."""
    out_features, columns = matrices[0].shape
    in_features, free = padded(columns, GROUP), target
    for row in range(0, out_features, AT_ONCE):
        blocks = [_panels(matrix[row : row + AT_ONCE], in_features) for matrix in matrices]
        panels = np.stack(blocks, 1).reshape(-1, PANEL, in_features)
        if weight_format != COMPRESSED:
            data = _encode(panels, weight_format)
        elif (compressed := compress(panels, columns)) is not None:
            data = compressed.ravel()
        else:
            return pack(matrices, BFLOAT16, target)
        free[: data.size] = data
        free = free[data.size :]
    return weight_format


def _panels(matrix: np.ndarray, in_features: int) -> np.ndarray:
    """[panels, PANEL, in_features], filled out with zeros."""
    missing = -len(matrix) % PANEL, in_features - matrix.shape[1]
    matrix = np.pad(matrix, [(0, count) for count in missing]) if any(missing) else matrix
    return matrix.reshape(-1, PANEL, in_features)


def _encode(panels: np.ndarray, weight_format: int) -> np.ndarray:
    if weight_format == BFLOAT16:
        return paired(panels.view(np.uint32) >> 16).ravel().view(np.uint8)
    groups = panels.transpose(0, 2, 1).reshape(-1, GROUP, PANEL)
    return (quantise(groups) if weight_format == INT8 else groups).ravel().view(np.uint8)


def quantise(groups: np.ndarray) -> np.ndarray:
    """[groups, GROUP, PANEL] floats as [groups, PANEL_GROUP_BYTES] bytes."""
    exact = np.maximum(np.abs(groups).max(1, keepdims=True) / np.float32(127), np.float32(1e-20))
    bits = (exact.view(np.uint32) + 0xFFFF) >> 16  # rounded up to bf16, so that nothing clips
    levels = (groups / (bits << 16).view(np.float32) + np.float32(128.5)).astype(np.int32)
    quads = sum(levels[:, byte::4] << 8 * byte for byte in range(4))
    parts = (np.ascontiguousarray(part) for part in (quads, paired(bits.transpose(0, 2, 1))))
    return np.hstack([part.reshape(len(groups), -1).view(np.uint8) for part in parts])
