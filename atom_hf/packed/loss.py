"""The head and its cross-entropy in one pass, a chunk of tokens at a time."""

import math
from typing import Any

import torch
from torch import Tensor

SLICE = 2048  # rows of the head; on a CPU, adding across dtypes makes a temporary copy


def summed_loss(hidden: Tensor, head: Tensor, targets: Tensor, scale: float = 0) -> Tensor:
    """The summed cross-entropy of `hidden @ head.T`, which is never held whole.

    Given the `scale` that the backward pass is likely to bring, it adds to a gradient that the head
    already has at once, and needs no second one. The backward pass must then follow.
    """
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.dtype
    if not torch.is_grad_enabled():
        return _through_head(hidden, head.to(dtype), targets)
    if scale and head.grad is not None:
        return _LeanHeadLoss.apply(hidden, head, targets, dtype, scale)
    return _HeadLoss.apply(hidden, head, targets, dtype)


class _HeadLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand; backward only scales them."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, dtype: torch.dtype
    ) -> Tensor:
        head_grad = torch.zeros_like(head) if head.requires_grad else None
        ctx.gradients = torch.empty_like(hidden), head_grad
        return _through_head(hidden, head.to(dtype), targets, *ctx.gradients)

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if grad is None else grad.mul_(scale) for grad in gradients), None, None


class _LeanHeadLoss(torch.autograd.Function):
    """Adds straight to `head.grad`. If the scale turns out otherwise, backward adds the rest."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, dtype: torch.dtype, scale: float
    ) -> Tensor:
        hidden_grad = torch.empty_like(hidden)
        ctx.save_for_backward(hidden, head, targets, hidden_grad)
        ctx.dtype, ctx.scale = dtype, scale
        return _through_head(hidden, head.to(dtype), targets, hidden_grad, head.grad, scale)

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        hidden, head, targets, hidden_grad = ctx.saved_tensors
        if not math.isclose(scale.item(), ctx.scale, rel_tol=1e-6):  # as in fp16
            rest = scale.item() - ctx.scale
            _through_head(hidden, head.to(ctx.dtype), targets, None, head.grad, rest)
        return hidden_grad * scale, None, None, None, None


def _through_head(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    hidden_grad: Tensor | None = None,
    head_grad: Tensor | None = None,
    head_scale: float = 1,
) -> Tensor:
    """The summed loss. It fills `hidden_grad` and adds to `head_grad`, where they are given."""
    # On a CPU, few enough logits to stay in cache; on a GPU, enough to fill it.
    rows = max(256, 2**22 // len(weight)) if hidden.is_cpu else 2048
    total = weight.new_zeros((), dtype=torch.float32)
    room = weight.new_empty(min(rows, len(hidden)), len(weight))
    for start in range(0, len(hidden), rows):
        chunk = hidden[start : start + rows].to(weight.dtype)
        logits = torch.mm(chunk, weight.T, out=room[: len(chunk)])
        losses, gradient = _score(logits, targets[start : start + rows])
        total += losses.sum()
        if hidden_grad is not None:
            hidden_grad[start : start + rows] = gradient @ weight
        if head_grad is not None:
            for part, columns in zip(head_grad.split(SLICE), gradient.split(SLICE, 1), strict=True):
                part.add_(columns.T @ chunk, alpha=head_scale)
    return total


def _score(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's loss, and its gradient with respect to the logits, which it may overwrite.

    Torch's softmax works in fp32 a row at a time. On a CPU it is several times faster than the
    code that `torch.compile` makes of it.
    """
    values = logits.float() if logits.dtype == torch.float16 else logits  # which would underflow
    values = torch.softmax(values, -1, out=values if values.is_cpu else None)
    # Indexed, because on a CPU `scatter_` copies all of a bf16 tensor twice.
    chosen = torch.arange(len(targets), device=targets.device), targets
    # A token's loss saturates at 87 nats, where fp32 ends. Its gradient stays right.
    losses = -values[chosen].float().clamp(min=torch.finfo(torch.float32).tiny).log()
    # The others' sum keeps its digits where the model is nearly sure, and p - 1 would not.
    values[chosen] = 0
    values[chosen] = -values.sum(-1, dtype=values.dtype)
    return losses, values.to(logits.dtype)
