"""The head and its cross-entropy in one pass, a chunk of tokens at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Score = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def score(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's loss, and its gradient with respect to the logits. Computed in fp32."""
    log_probabilities = logits.log_softmax(-1, dtype=torch.float32)
    losses = -log_probabilities.gather(1, targets[:, None])
    gradient = log_probabilities.exp_().to(logits.dtype)
    # p - 1 from the loss itself: a rounded p would lose it where the model is sure.
    return losses, gradient.scatter_(1, targets[:, None], (-losses).expm1().to(logits.dtype))


def summed_loss(hidden: Tensor, head: Tensor, targets: Tensor, scorer: Score = score) -> Tensor:
    """The summed cross-entropy of `hidden @ head.T`, which is never held whole."""
    return _HeadLoss.apply(hidden, head, targets, scorer, torch.is_grad_enabled())


class _HeadLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand; backward only scales them."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, scorer: Score, learning: bool
    ) -> Tensor:
        device = hidden.device.type
        dtype = (
            torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.dtype
        )
        # On a CPU, few enough logits to stay in cache; on a GPU, enough to fill it.
        rows = max(256, 2**22 // len(head)) if device == "cpu" else 2048
        hidden_grad = torch.empty_like(hidden) if learning else None
        head_grad = torch.zeros_like(head) if learning and head.requires_grad else None
        total = head.new_zeros((), dtype=torch.float32)
        weight = head.to(dtype)
        for start in range(0, len(hidden), rows):
            chunk = hidden[start : start + rows].to(dtype)
            losses, gradient = scorer(chunk @ weight.T, targets[start : start + rows])
            total += losses.sum()
            if hidden_grad is not None:
                hidden_grad[start : start + rows] = gradient @ weight
            if head_grad is not None:
                # In slices, because adding across dtypes makes a temporary copy.
                for part, columns in zip(
                    head_grad.split(8192), gradient.split(8192, 1), strict=True
                ):
                    part += columns.T @ chunk
        ctx.gradients = hidden_grad, head_grad
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if grad is None else grad.mul_(scale) for grad in gradients), None, None, None
