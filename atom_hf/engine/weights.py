"""A model's weights as panels, with the program that runs them. Repacked when any bit changes."""

import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from atom_hf.engine import drafting, layout
from atom_hf.engine.layout import (
    BFLOAT16,
    FLOAT32,
    GROUP,
    HIDDEN,
    INT8,
    JOB,
    LOGITS,
    MIXED,
    PANEL,
    PANEL_GROUP_BYTES,
    QKV,
    STEP,
    TRIMMED,
    address,
    aligned_zeros,
    padded,
)
from atom_hf.engine.lookahead import Lookahead
from atom_hf.engine.packing import pack, panel_bytes, quantise, room_for
from atom_hf.engine.support import Llama
from atom_hf.engine.team import TEAM
from atom_hf.modeling.errors import AtomError

TRIMMED_FROM = 2**24  # weights; fewer are read mostly from a cache, faster than they unpack
_PACKED: "weakref.WeakKeyDictionary[Any, dict[bool, Weights]]" = weakref.WeakKeyDictionary()


def weights_of(model: Any, llama: Llama, quantised: bool) -> "Weights":
    current, known = (llama.shape, _fingerprint(llama.tensors())), _PACKED.setdefault(model, {})
    weights = known.get(quantised)
    if weights is None or weights.fingerprint != current:
        known.pop(quantised, None)
        del weights  # so that the old and the new are not held at once
        weights = known[quantised] = Weights(llama, quantised, current)
    return weights


def _fingerprint(tensors: list[Tensor]) -> object:
    """Reads every byte, because a write through `.data` or NumPy leaves no other trace."""
    places = [(tensor.data_ptr(), tensor.nbytes // 4) for tensor in tensors]
    steps, job = np.zeros(len(tensors), STEP), np.zeros(1, JOB)
    steps["kind"], (steps["weights"], steps["depth"]) = layout.DIGEST, zip(*places, strict=True)
    TEAM.run(address(job), address(steps), len(steps))
    return places, [tensor.dtype for tensor in tensors], steps["digest"].tobytes()


class Weights:
    def __init__(self, llama: Llama, quantised: bool, fingerprint: object) -> None:
        self.shape, self.fingerprint, self.layers = llama.shape, fingerprint, len(llama.layers)
        if not all(np.isfinite(_array(tensor)).all() for tensor in llama.tensors()):
            raise AtomError("The model's weights are damaged: some are not finite.")
        matrices = [tensor for layer in llama.layers for tensor in layer if tensor.ndim == 2]
        matrices.append(llama.head)
        self.format = INT8 if quantised else _exact_format(matrices)
        # One allocation, in the order of use: large pages cover it, and prefetching runs on.
        size = sum(room_for(self.format, *matrix.shape) for matrix in matrices)
        self._free = self._packed = aligned_zeros((size,), np.uint8)
        may_gain = self.format == FLOAT32 and self._packed.nbytes >= drafting.LEAST_BYTES
        self.pace = drafting.Pace() if may_gain else None
        self.lookahead = Lookahead()
        self._drafts: list[tuple[np.ndarray, np.ndarray]] = []
        self._steps: list[tuple[int, ...]] = []
        self._held: list[np.ndarray] = []

        shape = self.shape
        self._step(layout.EMBED, _array(llama.embedding), depth=shape.width)
        for index, layer in enumerate(llama.layers):
            norm, query, key, value, output, mlp_norm, gate, up, down = map(_array, layer)
            self._project(layout.PROJECT, HIDDEN, norm, QKV, np.concatenate([query, key, value]))
            self._step(layout.ATTEND, layer=index)
            prompt_steps = len(self._steps)
            self._project(layout.ADD, MIXED, None, HIDDEN, output)
            self._project(layout.GATE, HIDDEN, mlp_norm, MIXED, gate, up)
            self._project(layout.ADD, MIXED, None, HIDDEN, down)
        self._project(layout.PROJECT, HIDDEN, _array(llama.norm), LOGITS, _array(llama.head))
        self._step(layout.SAMPLE)
        self.program = np.array(self._steps, STEP)
        # Nothing reads what the last layer makes of a prompt, but for its keys and values.
        self.prompt_program = self.program[:prompt_steps].copy()
        self.prompt_program["kind"][-1] = layout.REMEMBER

        angles = np.outer(np.arange(shape.context, dtype=np.float32), _array(llama.frequencies))
        table = np.hstack([np.cos(angles), np.sin(angles)]) * np.float32(shape.rope_scale)
        self.rotations = np.pad(table.ravel(), (0, PANEL))

    def draft(self) -> tuple[np.ndarray, np.ndarray]:
        """The same program on an int8 copy of these fp32 panels, and that copy."""
        if not self._drafts:  # of two threads that both make one, each goes on with the first
            self._drafts.append(self._make_draft())
        return self._drafts[0]

    def _make_draft(self) -> tuple[np.ndarray, np.ndarray]:
        assert self.format == FLOAT32
        groups = self._packed.view(np.float32).reshape(-1, GROUP, PANEL)
        program = self.program.copy()
        rounded = aligned_zeros((len(groups), PANEL_GROUP_BYTES), np.uint8)
        for start in range(0, len(groups), 128):  # few enough to stay in cache
            rounded[start : start + 128] = quantise(groups[start : start + 128])
        program["format"] = INT8
        for step in program:
            if step["panels"]:
                earlier = (step["weights"] - address(groups)) // groups.strides[0]
                step["weights"] = address(rounded) + earlier * PANEL_GROUP_BYTES
                step["panel_bytes"] = panel_bytes(INT8, step["depth"])
        return program, rounded

    def _step(self, kind: int, weights: np.ndarray | None = None, **fields: int) -> None:
        fields["kind"] = kind
        if weights is not None:
            self._held.append(weights)
            fields["weights"] = address(weights)
        self._steps.append(tuple(fields.get(name, 0) for name in STEP.names or ()))

    def _project(
        self, kind: int, source: int, gains: np.ndarray | None, target: int, *matrices: np.ndarray
    ) -> None:
        width = matrices[0].shape[1]
        gains = None if gains is None else np.pad(gains, (0, GROUP))
        self._step(layout.PREPARE, gains, format=self.format, source=source, depth=width)
        count, depth = padded(len(matrices[0]), PANEL) // PANEL, padded(width, GROUP)
        form = pack(matrices, self.format, self._free)
        size = panel_bytes(form, depth)
        where = {"target": target, "depth": depth, "panels": count, "panel_bytes": size}
        self._step(kind, self._free, format=form, **where)
        self._free = self._free[len(matrices) * count * size :]


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().to(torch.float32).numpy()


def _exact_format(matrices: list[Tensor]) -> int:
    if not all(map(_is_bf16, matrices)):
        return FLOAT32
    return TRIMMED if sum(matrix.numel() for matrix in matrices) >= TRIMMED_FROM else BFLOAT16


def _is_bf16(tensor: Tensor) -> bool:
    return tensor.dtype == torch.bfloat16 or not np.bitwise_or.reduce(
        _array(tensor).view(np.uint32), None
    ) & np.uint32(0xFFFF)
