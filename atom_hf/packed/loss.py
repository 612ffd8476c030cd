"""Fused linear cross-entropy: the LM head and its loss in one pass, a chunk of tokens at a time.

The method is Liger Kernel's (Hsu et al. 2024, arXiv 2410.10989).
"""

from typing import Any

import torch
from torch import Tensor

CPU_LOGITS, GPU_LOGITS = 2**22, 2**27  # at once: few enough to stay in cache, or enough to fill it
CPU_HEAD_ROWS = 2048  # at once, since adding across dtypes makes a temporary copy there


def summed_loss(
    hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor | None = None
) -> Tensor:
    """The summed cross-entropy of the logits `hidden @ head.T`, which are never held whole.

    `weights` scale each target's gradient but not its loss, except that 0 leaves it out of both.
    """
    weights = torch.ones_like(targets) if weights is None else weights
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.dtype
    if not torch.is_grad_enabled():
        return _chunked_loss(hidden, head.to(dtype), targets, weights)
    return _LinearCrossEntropy.apply(hidden, head, targets, weights, dtype)


class _LinearCrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand; backward only scales them."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor, dtype: torch.dtype
    ) -> Tensor:
        head_grad = torch.zeros_like(head) if head.requires_grad else None
        ctx.gradients = torch.empty_like(hidden), head_grad
        return _chunked_loss(hidden, head.to(dtype), targets, weights, *ctx.gradients)

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, Tensor | None, None, None, None]:
        hidden_grad, head_grad = ctx.gradients
        del ctx.gradients  # so that autograd takes them over without a copy
        if head_grad is not None:
            head_grad.mul_(scale)
        return hidden_grad.mul_(scale), head_grad, None, None, None


def _chunked_loss(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    weights: Tensor,
    hidden_grad: Tensor | None = None,
    head_grad: Tensor | None = None,
) -> Tensor:
    """The summed loss. It fills `hidden_grad` and adds to `head_grad`, where they are given."""
    rows = max(256, (CPU_LOGITS if hidden.is_cpu else GPU_LOGITS) // len(head))
    head_rows = CPU_HEAD_ROWS if hidden.is_cpu else len(head)
    total = head.new_zeros((), dtype=torch.float32)
    buffer = head.new_empty(min(rows, len(hidden)), len(head))
    for start in range(0, len(hidden), rows):
        span = slice(start, start + rows)
        chunk, weight = hidden[span].to(head.dtype), weights[span, None].to(head.dtype)
        logits = torch.mm(chunk, head.T, out=buffer[: len(chunk)])
        losses, logits_grad = _cross_entropy(logits, targets[span])
        total += (losses * weights[span].sign()).sum()
        if hidden_grad is not None:
            hidden_grad[span] = logits_grad @ head * weight
        if head_grad is not None:
            chunk = chunk * weight
            for first in range(0, len(head), head_rows):
                part = slice(first, first + head_rows)
                head_grad[part].add_(logits_grad[:, part].T @ chunk)
    return total


def _cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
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
    values[chosen] = values.new_zeros(())  # a Python number would be copied from the host
    values[chosen] = -values.sum(-1, dtype=values.dtype)
    return losses, values.to(logits.dtype)
