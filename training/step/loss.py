"""The head and its cross-entropy in one pass, a chunk of tokens at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Score = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def score(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's loss, and its gradient with respect to the logits. Computed in fp32."""
    probabilities = logits.softmax(-1, dtype=torch.float32)
    chosen = probabilities.gather(1, targets[:, None])
    # Subtract before rounding, or the gradient would vanish where the model is nearly sure.
    gradient = probabilities.to(logits.dtype).scatter_(
        1, targets[:, None], (chosen - 1).to(logits.dtype)
    )
    # A token's loss saturates at 87 nats, where fp32 ends. Its gradient stays right.
    return -chosen.clamp(min=torch.finfo(torch.float32).tiny).log(), gradient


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
                    head_grad.split(2048), gradient.split(2048, 1), strict=True
                ):
                    part += columns.T @ chunk
        ctx.gradients = hidden_grad, head_grad
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if grad is None else grad.mul_(scale) for grad in gradients), None, None, None
