"""Muon for the layers' matrices and AdamW for the rest, as one optimizer."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

# Each step maps a singular value s to a*s + b*s^3 + c*s^5. Each is the minimax fit to 1 on
# what the one before leaves, and together they take [0.01, 1] to within 0.29 of 1. The usual five
# steps reach the same loss.
STEPS = [(7.872, -21.7533, 15.5879), (3.6213, -2.6587, 0.513), (2.6749, -1.9562, 0.4369)]


class Muon(torch.optim.AdamW):
    """Groups marked `muon` take orthogonalised Nesterov steps; the others are AdamW's.

    Unlike `torch.optim.Muon`, it works on all matrices of one shape at once, in the run's own
    precision: bf16 without the hardware for it would take longer than the rest of the step.
    A matrix in `blocks` is taken that many rows at a time, as if each were a matrix of its own.
    """

    def __init__(
        self,
        groups: list[dict[str, Any]],
        dtype: torch.dtype,
        blocks: dict[Tensor, int] | None = None,
        **adamw: Any,
    ) -> None:
        super().__init__(groups, **adamw)
        self.dtype, self.blocks = dtype, blocks or {}
        # A fused AdamW would have the loss scaler leave unscaling and skipping to the step.
        self._step_supports_amp_scaling = False

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group.get("muon")]
        try:
            super().step()
        finally:
            self.param_groups = groups
        for group in groups:
            if group.get("muon"):
                alike = defaultdict(list)
                for matrix in group["params"]:
                    alike[matrix.shape, self.blocks.get(matrix, len(matrix))].append(matrix)
                for (_, rows), matrices in alike.items():
                    self._update(matrices, rows, group)

    def _update(self, matrices: list[Tensor], rows: int, group: dict[str, Any]) -> None:
        columns = matrices[0].shape[1]
        directions = matrices[0].new_empty(len(matrices), *matrices[0].shape, dtype=self.dtype)
        for matrix, direction in zip(matrices, directions, strict=True):
            state, gradient = self.state[matrix], matrix.grad
            assert gradient is not None
            if not state:
                # AdamW expects a step count in any state that it loads.
                state.update(step=torch.zeros(()), momentum=torch.zeros_like(matrix))
            state["momentum"].lerp_(gradient, 1 - group["momentum"])
            direction.copy_(gradient.lerp_(state["momentum"], group["momentum"]))
        # This factor gives every output the same update size, whatever the matrix's shape.
        rate = group["lr"] * max(1, rows / columns) ** 0.5
        updates = orthogonalise(directions.view(-1, rows, columns)).view_as(directions)
        for matrix, update in zip(matrices, updates, strict=True):
            if group["weight_decay"]:
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
            matrix.add_(update, alpha=-rate)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Moves the singular values of each [rows, columns] matrix near 1, by Newton-Schulz steps."""
    tall = matrices.shape[1] >= matrices.shape[2]

    def gram_of(matrices: Tensor) -> Tensor:
        return matrices.mT @ matrices if tall else matrices @ matrices.mT

    def times(matrices: Tensor, factor: Tensor) -> Tensor:
        return matrices @ factor if tall else factor @ matrices

    first, second, third = STEPS
    matrices = matrices / _norm(matrices)
    # The Gram matrix bounds the largest singular value more tightly, which saves a step.
    gram = gram_of(matrices)
    bound = _norm(gram) * 1.02
    matrices = times(matrices, _factor(gram / bound, *first).mul_(bound.rsqrt()))
    factor = _factor(gram := gram_of(matrices), *second)
    if max(matrices.shape[1:]) > 1.5 * min(matrices.shape[1:]):
        # The last step can then be had for less from the small square matrices alone.
        return times(matrices, factor @ _factor(factor @ gram @ factor, *third))
    matrices = times(matrices, factor)
    return times(matrices, _factor(gram_of(matrices), *third))


def _factor(gram: Tensor, a: float, b: float, c: float) -> Tensor:
    factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    factor.diagonal(dim1=1, dim2=2).add_(a)
    return factor


def _norm(matrices: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-12)
