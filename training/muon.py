"""Muon for the layers' matrices and AdamW for the rest, as one optimizer.

Muon (Jordan et al. 2024) is Nesterov momentum, orthogonalised by a Newton-Schulz iteration.
"""

from collections import defaultdict
from typing import Any, cast

import torch
from torch import Tensor

# Each step maps a singular value s to a*s + b*s^3 + c*s^5. Each is the minimax fit to 1 on what the
# one before leaves, as in Polar Express (Amsel et al. 2025, arXiv 2505.16932). Together they take
# [0.01, 1] to within 0.29 of 1. The usual five steps reach the same loss.
NEWTON_SCHULZ_STEPS = [
    (7.872, -21.7533, 15.5879),
    (3.6213, -2.6587, 0.513),
    (2.6749, -1.9562, 0.4369),
]


class Muon(torch.optim.AdamW):
    """Groups marked `muon` take orthogonalised Nesterov steps; the others are AdamW's.

    Unlike `torch.optim.Muon`, it works on all matrices of one shape at once, in the run's own
    precision: bf16 without the hardware for it would take longer than the rest of the step.
    """

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype, **adamw: Any) -> None:
        super().__init__(groups, **adamw)
        self.dtype = dtype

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
                by_shape = defaultdict(list)
                for matrix in group["params"]:
                    if matrix.grad is not None:  # or its layer has yet to join
                        by_shape[matrix.shape].append(matrix)
                for matrices in by_shape.values():
                    self._update(matrices, group)

    def _update(self, matrices: list[Tensor], group: dict[str, Any]) -> None:
        rows, columns = matrices[0].shape
        for matrix in matrices:
            if not self.state[matrix]:
                # AdamW expects a step count in any state that it loads.
                self.state[matrix].update(step=torch.zeros(()), momentum=torch.zeros_like(matrix))
        momenta = [self.state[matrix]["momentum"] for matrix in matrices]
        gradients, is_finite = self._unscaled_gradients(matrices)
        directions = matrices[0].new_empty(len(matrices), rows, columns, dtype=self.dtype)
        torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
        torch._foreach_lerp_(gradients, momenta, group["momentum"])
        torch._foreach_copy_(directions.unbind(), gradients)
        updates = orthogonalise(directions)
        if is_finite is not None:
            updates *= is_finite
        torch._foreach_copy_(gradients, updates.unbind())  # back to the weights' dtype
        if group["weight_decay"]:
            torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
        # This factor gives every output the same update size, whatever the matrix's shape.
        torch._foreach_add_(matrices, gradients, alpha=-group["lr"] * max(1, rows / columns) ** 0.5)

    def _unscaled_gradients(self, matrices: list[Tensor]) -> tuple[list[Tensor], Tensor | None]:
        """Under fp16, the loss scaler leaves unscaling and overflow to a fused optimizer, so that
        the host need not wait to hear of one. Also returns whether there was none."""
        gradients = [cast(Tensor, matrix.grad) for matrix in matrices]
        if (found_inf := getattr(self, "found_inf", None)) is None:
            return gradients, None
        stacked = torch.stack(gradients).masked_fill_(found_inf > 0, 0)
        if (scale := getattr(self, "grad_scale", None)) is not None:
            stacked /= scale
        return list(stacked.unbind()), found_inf == 0


def orthogonalise(matrices: Tensor) -> Tensor:
    """Moves the singular values of each [rows, columns] matrix near 1, by Newton-Schulz steps."""
    tall = matrices.shape[1] >= matrices.shape[2]

    def gram_of(matrices: Tensor) -> Tensor:
        return matrices.mT @ matrices if tall else matrices @ matrices.mT

    def times(matrices: Tensor, factor: Tensor) -> Tensor:
        return matrices @ factor if tall else factor @ matrices

    first, second, third = NEWTON_SCHULZ_STEPS
    matrices = matrices / _frobenius_norm(matrices)
    # The Gram matrix bounds the largest singular value more tightly, which saves a step.
    gram = gram_of(matrices)
    bound = _frobenius_norm(gram) * 1.02
    matrices = times(matrices, _polynomial(gram / bound, *first).mul_(bound.rsqrt()))
    gram = gram_of(matrices)
    factor = _polynomial(gram, *second)
    if max(matrices.shape[1:]) > 1.5 * min(matrices.shape[1:]):
        # The last step can then be had for less from the small square matrices alone.
        return times(matrices, factor @ _polynomial(factor @ gram @ factor, *third))
    matrices = times(matrices, factor)
    return times(matrices, _polynomial(gram_of(matrices), *third))


def _polynomial(gram: Tensor, a: float, b: float, c: float) -> Tensor:
    """a*I + b*G + c*G^2"""
    factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    factor.diagonal(dim1=1, dim2=2).add_(a)
    return factor


def _frobenius_norm(matrices: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-12)
