"""A model's weights as panels, with the program that runs them. Repacked when any bit changes."""

from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from atom_hf.engine import layout, speculative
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
    PANEL_GROUP_BYTES,
    QKV,
    STEP,
    address,
    aligned_zeros,
    padded,
)
from atom_hf.engine.llama import Llama
from atom_hf.engine.packing import max_packed_bytes, pack, panel_bytes, quantise
from atom_hf.engine.thread_pool import THREAD_POOL
from atom_hf.modeling.errors import AtomError

COMPRESSED_FROM = 2**24  # weights; fewer are read mostly from a cache, faster than they unpack
_PACKED: WeakKeyDictionary[PreTrainedModel, dict[bool, "Weights"]] = WeakKeyDictionary()


def weights_of(model: PreTrainedModel, llama: Llama, quantised: bool) -> "Weights":
    current = llama.shape, _fingerprint(llama.tensors())
    known = _PACKED.setdefault(model, {})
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
    steps["kind"] = layout.DIGEST
    steps["weights"], steps["in_features"] = zip(*places, strict=True)
    THREAD_POOL.run(address(job), address(steps), len(steps))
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
        size = sum(max_packed_bytes(self.format, *matrix.shape) for matrix in matrices)
        self._free = self._packed = aligned_zeros((size,), np.uint8)
        speculate = self.format == FLOAT32 and self._packed.nbytes >= speculative.MIN_WEIGHT_BYTES
        self.draft_tuner = speculative.DraftLengthTuner() if speculate else None
        self._drafts: list[tuple[np.ndarray, np.ndarray]] = []
        self._steps: list[tuple[int, ...]] = []
        self._held: list[np.ndarray] = []

        shape = self.shape
        self._step(layout.EMBED, _array(llama.embedding), in_features=shape.hidden_size)
        for index, layer in enumerate(llama.layers):
            norm, query, key, value, output, mlp_norm, gate, up, down = map(_array, layer)
            self._project(layout.PROJECT, HIDDEN, norm, QKV, np.concatenate([query, key, value]))
            self._step(layout.ATTEND, layer=index)
            prefill_steps = len(self._steps)
            self._project(layout.ADD, INNER, None, HIDDEN, output)
            self._project(layout.GATE, HIDDEN, mlp_norm, INNER, gate, up)
            self._project(layout.ADD, INNER, None, HIDDEN, down)
        self._project(layout.PROJECT, HIDDEN, _array(llama.norm), LOGITS, _array(llama.head))
        self._step(layout.SAMPLE)
        self.program = np.array(self._steps, STEP)
        # Nothing reads what the last layer makes of a prompt, but for its keys and values.
        self.prefill_program = self.program[:prefill_steps].copy()
        self.prefill_program["kind"][-1] = layout.WRITE_KV

        angles = np.outer(np.arange(shape.max_positions, dtype=np.float32), _array(llama.inv_freq))
        table = np.hstack([np.cos(angles), np.sin(angles)]) * np.float32(shape.rope_scale)
        self.rope_table = np.pad(table.ravel(), (0, PANEL))

    def draft_program(self) -> np.ndarray:
        """The same program on an int8 copy of these fp32 panels."""
        if not self._drafts:  # of two threads that both make one, each goes on with the first
            self._drafts.append(self._make_draft())
        program, _panels = self._drafts[0]
        return program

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
                step["panel_bytes"] = panel_bytes(INT8, step["in_features"])
        return program, rounded

    def _step(self, kind: int, weights: np.ndarray | None = None, **fields: int) -> None:
        fields["kind"] = kind
        if weights is not None:
            self._held.append(weights)
            fields["weights"] = address(weights)
        self._steps.append(tuple(fields.get(name, 0) for name in STEP.names or ()))

    def _project(
        self,
        kind: int,
        source: int,
        norm_weight: np.ndarray | None,
        target: int,
        *matrices: np.ndarray,
    ) -> None:
        columns = matrices[0].shape[1]
        norm_weight = None if norm_weight is None else np.pad(norm_weight, (0, GROUP))
        self._step(
            layout.PREPARE, norm_weight, format=self.format, source=source, in_features=columns
        )
        count, in_features = padded(len(matrices[0]), PANEL) // PANEL, padded(columns, GROUP)
        weight_format = pack(matrices, self.format, self._free)
        size = panel_bytes(weight_format, in_features)
        where = {"target": target, "in_features": in_features, "panels": count, "panel_bytes": size}
        self._step(kind, self._free, format=weight_format, **where)
        self._free = self._free[len(matrices) * count * size :]


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().to(torch.float32).numpy()


def _exact_format(matrices: list[Tensor]) -> int:
    if not all(map(_is_bf16, matrices)):
        return FLOAT32
    return COMPRESSED if sum(matrix.numel() for matrix in matrices) >= COMPRESSED_FROM else BFLOAT16


def _is_bf16(tensor: Tensor) -> bool:
    if tensor.dtype == torch.bfloat16:
        return True
    used_bits = np.bitwise_or.reduce(_array(tensor).view(np.uint32), axis=None)
    return used_bits & 0xFFFF == 0
