"""A model's weights as panels, with the program that runs them."""

import numpy as np

from atom_hf.engine import layout
from atom_hf.engine.layout import (
    BFLOAT16,
    COMPRESSED,
    FLOAT32,
    GROUP,
    HIDDEN,
    INNER,
    INT8,
    JOB,
    LOGITS,
    PANEL,
    QKV,
    STEP,
    address,
    aligned_zeros,
    padded,
    panel_bytes,
    record_of,
)
from atom_hf.engine.llama import EMBEDDING, HEAD, NORM, Llama, as_float32
from atom_hf.engine.thread_pool import THREAD_POOL
from atom_hf.modeling.errors import AtomError

COMPRESSED_FROM = 2**24  # weights; fewer are read mostly from a cache, faster than they unpack
# Bytes of fp32 weights. Fewer are read mostly from a cache, which a draft model would only crowd.
# With bf16 weights, a draft token costs too large a share of a real one.
SPECULATE_FROM = 2**26
DAMAGED = "The model's weights are damaged: some are not finite."


class _NotBfloat16Error(Exception):
    pass


class Weights:
    """A copy: in int8 if quantised, and otherwise in the smallest format that is exact."""

    def __init__(self, llama: Llama, quantised: bool) -> None:
        self.shape = shape = llama.shape
        matrices = [a for name, a in llama.arrays.items() if a.ndim == 2 and name != EMBEDDING]
        self._sizes = [matrix.shape for matrix in matrices]
        is_large = sum(matrix.size for matrix in matrices) >= COMPRESSED_FROM
        width = padded(max(columns for _, columns in self._sizes), GROUP)
        self._scratch = aligned_zeros((THREAD_POOL.cores, width + PANEL, PANEL), np.float32)
        try:
            self._build(llama, INT8 if quantised else COMPRESSED if is_large else BFLOAT16)
        except _NotBfloat16Error:
            self._build(llama, FLOAT32)
        self.speculates = self.format == FLOAT32 and self._packed.nbytes >= SPECULATE_FROM
        self._drafts: list[tuple[np.ndarray, np.ndarray]] = []

        positions = np.arange(shape.max_positions, dtype=np.float32)
        angles = np.outer(positions, _finite(llama.inv_freq))
        table = np.hstack([np.cos(angles), np.sin(angles)]) * np.float32(shape.rope_scale)
        self.rope_table = np.pad(table.ravel(), (0, PANEL))

    def _build(self, llama: Llama, weight_format: int) -> None:
        shape, arrays = llama.shape, llama.arrays
        self.format = weight_format
        # One allocation, in the order of use: large pages cover it, and prefetching runs on.
        self._free = self._packed = self._allocate(weight_format)
        self._steps: list[np.ndarray] = []
        self._held: list[np.ndarray] = []
        self._outputs_only = False

        if address(arrays[EMBEDDING]) != address(arrays[HEAD]):  # which packing checks
            _finite(arrays[EMBEDDING])
        (table,), stored = _readable([arrays[EMBEDDING]])
        embedding = np.empty_like(table)  # filled last, in case this format fails
        self._step(layout.EMBED, embedding, format=stored, in_features=shape.hidden_size)
        for index in range(shape.num_layers):
            tensors = [arrays[name] for name in shape.layer_tensors(index)]
            norm, query, key, value, output, mlp_norm, gate, up, down = tensors
            self._project(layout.PROJECT, HIDDEN, norm, QKV, query, key, value)
            if index == shape.num_layers - 1:
                self._step(layout.GATHER, in_features=shape.hidden_size)
                self._outputs_only = True
            self._step(layout.ATTEND, layer=index)
            self._project(layout.ADD, INNER, None, HIDDEN, output)
            self._project(layout.GATE, HIDDEN, mlp_norm, INNER, gate, up)
            self._project(layout.ADD, INNER, None, HIDDEN, down)
        self._project(layout.PROJECT, HIDDEN, arrays[NORM], LOGITS, arrays[HEAD])
        self._step(layout.SCORE)
        self._step(layout.SAMPLE)
        embedding[:] = table
        self.program = np.frombuffer(bytearray().join(map(bytes, self._steps)), STEP)

    def _allocate(self, weight_format: int) -> np.ndarray:
        widest = BFLOAT16 if weight_format == COMPRESSED else weight_format  # its fallback
        size = sum(
            padded(rows, PANEL) // PANEL * panel_bytes(widest, padded(columns, GROUP))
            for rows, columns in self._sizes
        )
        return aligned_zeros((size,), np.uint8)

    def _step(self, kind: int, weights: np.ndarray | None = None, **fields: int) -> None:
        fields |= {"kind": kind, "outputs_only": self._outputs_only}
        if weights is not None:
            self._held.append(weights)
            fields["weights"] = address(weights)
        self._steps.append(record_of(STEP, fields))

    def _project(
        self,
        kind: int,
        source: int,
        norm_weight: np.ndarray | None,
        target: int,
        *matrices: np.ndarray,
    ) -> None:
        """The matrices' outputs follow each other or, for a gate, alternate by panels."""
        columns = matrices[0].shape[1]
        if norm_weight is not None:
            norm_weight = np.concatenate([_finite(norm_weight), np.zeros(GROUP, np.float32)])
        self._step(
            layout.PREPARE, norm_weight, format=self.format, source=source, in_features=columns
        )
        readable, stored = _readable(list(matrices))
        rows = [address(each) + np.arange(len(each)) * each.strides[0] for each in readable]
        parts = rows if kind == layout.GATE else [np.concatenate(rows)]
        table = np.hstack([_in_panels(part) for part in parts])
        count, in_features = table.size // PANEL, padded(columns, GROUP)
        for weight_format in (self.format, BFLOAT16):
            size = panel_bytes(weight_format, in_features)
            where = {"format": weight_format, "in_features": in_features, "panel_bytes": size}
            given = {"source": address(table), "source_format": stored, "columns": columns}
            if self._pack(self._free, panels=count, **where, **given):
                break
        self._step(kind, self._free, target=target, panels=len(table), **where)
        self._free = self._free[count * size :]

    def _pack(self, target: np.ndarray, **fields: int) -> bool:
        """False if the matrix does not compress."""
        step = record_of(STEP, fields | {"kind": layout.PACK, "weights": address(target)})
        scratch = {"scratch": address(self._scratch), "scratch_bytes": self._scratch.strides[0]}
        job = record_of(JOB, scratch)
        THREAD_POOL.run(address(job), address(step), 1)
        (result,) = step["result"]
        if result == layout.NOT_FINITE:
            raise AtomError(DAMAGED)
        if result == layout.NOT_BFLOAT16:
            raise _NotBfloat16Error
        return result == layout.PACKED

    def draft_program(self) -> np.ndarray:
        """The same program on an int8 copy of these fp32 panels."""
        if not self._drafts:  # of two threads that both make one, each goes on with the first
            self._drafts.append(self._make_draft())
        program, _panels = self._drafts[0]
        return program

    def _make_draft(self) -> tuple[np.ndarray, np.ndarray]:
        assert self.format == FLOAT32
        program = self.program.copy()
        free = rounded = self._allocate(INT8)
        program["format"][program["kind"] != layout.EMBED] = INT8
        for step in program:
            if count := step["panels"] * (2 if step["kind"] == layout.GATE else 1):
                size = panel_bytes(INT8, step["in_features"])
                self._pack(
                    free, format=INT8, panels=count, panel_bytes=size, source=step["weights"],
                    source_format=layout.PANELS, in_features=step["in_features"],
                )  # fmt: skip
                step["weights"], step["panel_bytes"] = address(free), size
                free = free[count * size :]
        return program, rounded


def _readable(arrays: list[np.ndarray]) -> tuple[list[np.ndarray], int]:
    """The arrays in one format that the kernels read, and that format."""
    if all(array.dtype == np.uint16 for array in arrays):
        return list(map(np.ascontiguousarray, arrays)), BFLOAT16
    return [np.ascontiguousarray(as_float32(array)) for array in arrays], FLOAT32


def _in_panels(rows: np.ndarray) -> np.ndarray:
    return np.concatenate([rows, np.zeros(-len(rows) % PANEL, np.int64)]).reshape(-1, PANEL)


def _finite(array: np.ndarray) -> np.ndarray:
    if not np.isfinite(values := as_float32(array)).all():
        raise AtomError(DAMAGED)
    return values
