"""Causal attention over sequences that lie end to end, each seeing only itself."""

from itertools import groupby, islice
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from atom_hf.packed.batch import PackedBatch

CAUSAL_MASK = 1  # as the memory-efficient kernel numbers its masks
QUERY_BLOCK = 128
# Up to this length the backward pass reuses the probabilities. Past it they would outweigh
# every other activation, so it computes them again.
MAX_SAVED_LENGTH = 512


def attend(query: Tensor, key: Tensor, value: Tensor, batch: PackedBatch, dropout: float) -> Tensor:
    """[tokens, num_heads, head_dim] in and out. Keys and values may have fewer heads (GQA)."""
    if query.is_cpu and not dropout:
        return _BlockedAttention.apply(query, key, value, batch.lengths)
    if has_varlen_kernel(query.device, query.shape[-1]):
        return varlen_attention(query, key, value, batch, dropout)
    return bucketed_attention(query, key, value, batch, dropout)


def has_varlen_kernel(device: torch.device, head_dim: int) -> bool:
    return device.type == "cuda" and not torch.version.hip and head_dim % 8 == 0


def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, batch: PackedBatch, dropout: float
) -> Tensor:
    """One CUDA kernel over all the sequences, with no padding and no mask.

    These operators are behind SDPA on nested tensors. The public `varlen_attn` has only the first,
    which a T4 cannot run, and no dropout.
    """
    bounds = (batch.tensors.cu_seqlens,) * 2 + (batch.longest,) * 2  # for queries, and for keys
    if _has_flash_attention(query):
        flash = torch.ops.aten._flash_attention_forward
        return flash(query, key, value, *bounds, dropout, True, False)[0]  # causal; no debug mask
    inputs = (_with_heads_of(query, tensor)[None] for tensor in (query, key, value))
    efficient = torch.ops.aten._efficient_attention_forward
    return efficient(*inputs, None, *bounds, dropout, CAUSAL_MASK, True)[0].squeeze(0)


def _has_flash_attention(query: Tensor) -> bool:
    cuda = torch.backends.cuda
    return (
        query.dtype != torch.float32
        and query.shape[-1] <= 128
        and cuda.is_flash_attention_available()
        and cuda.flash_sdp_enabled()
        and torch.cuda.get_device_capability(query.device)[0] >= 8
    )


def bucketed_attention(
    query: Tensor, key: Tensor, value: Tensor, batch: PackedBatch, dropout: float
) -> Tensor:
    """Torch's SDPA, once for each run of sequences of one length."""
    buckets = _buckets(batch.lengths, key.shape[1])
    sizes = [bucket.count * bucket.length for bucket in buckets]
    split = (_with_heads_of(query, tensor).split(sizes) for tensor in (query, key, value))
    outputs = []
    for bucket, *parts in zip(buckets, *split, strict=True):
        queries, keys, values = (
            part.unflatten(0, (bucket.count, bucket.length)).transpose(1, 2) for part in parts
        )
        output = scaled_dot_product_attention(queries, keys, values, None, dropout, is_causal=True)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)


def _with_heads_of(query: Tensor, tensor: Tensor) -> Tensor:
    groups = query.shape[1] // tensor.shape[1]
    return tensor[:, :, None].expand(-1, -1, groups, -1).flatten(1, 2)


class _BlockedAttention(torch.autograd.Function):
    """Block-causal attention as batched matrix products, which on a CPU beat torch's SDPA.

    A block of queries meets only the keys up to its end, which skips most of the masked half.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, lengths: list[int]) -> Tensor:
        output = torch.empty_like(query)
        ctx.buckets, ctx.key_shape = _buckets(lengths, key.shape[1]), key.shape
        saved: list[Tensor | None] = []
        for bucket in ctx.buckets:
            queries = bucket.gather(query) * query.shape[-1] ** -0.5
            keys, values = bucket.gather(key), bucket.gather(value)
            saved += queries, keys, values
            for start, end in bucket.blocks:
                weights = _probabilities(queries[:, start:end], _prefix(keys, end))
                bucket.scatter(output, start, end, weights @ _prefix(values, end))
                saved.append(weights if bucket.length <= MAX_SAVED_LENGTH else None)
        ctx.save_for_backward(*saved)
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        output_grad = output_grad.contiguous()
        query_grad = torch.empty_like(output_grad)
        key_grad, value_grad = (output_grad.new_empty(ctx.key_shape) for _ in range(2))
        saved = iter(ctx.saved_tensors)
        for bucket in ctx.buckets:
            queries, keys, values = islice(saved, 3)
            grads = bucket.gather(output_grad)
            for start, end in bucket.blocks:
                block, seen = queries[:, start:end].contiguous(), _prefix(keys, end)
                if (weights := next(saved)) is None:
                    weights = _probabilities(block, seen)
                block, grad = block.flatten(1, 2), grads[:, start:end].contiguous().flatten(1, 2)
                score_grad = torch.ops.aten._softmax_backward_data(
                    grad @ _prefix(values, end).mT, weights, -1, weights.dtype
                )
                bucket.scatter(query_grad, start, end, score_grad @ seen)
                if end == bucket.length:
                    key_sum, value_sum = score_grad.mT @ block, weights.mT @ grad
                else:
                    key_sum[:, :end] += score_grad.mT @ block
                    value_sum[:, :end] += weights.mT @ grad
            bucket.scatter(key_grad, 0, bucket.length, key_sum)
            bucket.scatter(value_grad, 0, bucket.length, value_sum)
        return query_grad.mul_(query_grad.shape[-1] ** -0.5), key_grad, value_grad, None


class _Bucket:
    """Neighbouring sequences of one length, which share their matrix products."""

    def __init__(self, offset: int, count: int, length: int, num_kv_heads: int) -> None:
        self.tokens = slice(offset, offset + count * length)
        self.count, self.length, self.num_kv_heads = count, length, num_kv_heads
        starts = reversed(range(0, length, QUERY_BLOCK))  # the first block meets every key
        self.blocks = [(start, min(start + QUERY_BLOCK, length)) for start in starts]

    def _by_head(self, tensor: Tensor) -> Tensor:
        shape = (self.count, self.length, self.num_kv_heads, -1, tensor.shape[-1])
        return tensor[self.tokens].reshape(shape).transpose(1, 2)

    def gather(self, tensor: Tensor) -> Tensor:
        """[sequences * num_kv_heads, length, query heads per KV head, head_dim]"""
        return self._by_head(tensor).contiguous().flatten(0, 1)

    def scatter(self, tensor: Tensor, start: int, end: int, block: Tensor) -> None:
        target = self._by_head(tensor)[:, :, start:end]
        target.copy_(block.view(target.shape))


def _buckets(lengths: list[int], num_kv_heads: int) -> list[_Bucket]:
    buckets, offset = [], 0
    for length, sequences in groupby(lengths):
        buckets.append(_Bucket(offset, len(list(sequences)), length, num_kv_heads))
        offset = buckets[-1].tokens.stop
    return buckets


def _prefix(gathered: Tensor, end: int) -> Tensor:
    # Copied here, because torch would copy a slice after transposing it, a value at a time.
    return gathered[:, :end, 0].contiguous()


def _probabilities(queries: Tensor, keys: Tensor) -> Tensor:
    """Attention weights of the last `rows` positions: [batch, rows * heads per KV head, keys]."""
    batch, rows, groups, _ = queries.shape
    scores = queries.flatten(1, 2) @ keys.mT
    future = scores.new_full((rows, rows), -torch.inf).triu_(1)
    scores.view(batch, rows, groups, -1)[..., -rows:] += future[:, None]
    return torch.softmax(scores, -1, out=scores)
