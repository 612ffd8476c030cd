"""Llama's forward pass for training: on packed sequences, with logits only where there is loss.

It calls the model's own modules, so the weights, LoRA layers and saved files are the stock ones.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from atom_hf.hardware import processes
from atom_hf.packed.attention import Sequences, attend
from atom_hf.packed.loss import summed_loss

IGNORED = -100
# What the backward pass computes again instead of keeping. With "cheap", which is all but the
# matrix products, about half of the activations stay; with "layers", a tenth.
Recompute = Literal["nothing", "cheap", "layers"]


class PackedForward:
    """Stands in for a Llama's `forward`, taking the batches of `collate` and returning the loss."""

    def __init__(
        self, model: Any, compiled: bool = False, recompute: Recompute = "nothing"
    ) -> None:
        self.model, self.recompute = model, recompute
        self.gradients: dict[Tensor, Tensor] = {}
        # Half a layer at a time: every layer shares the two graphs, so they compile in seconds.
        halves = _HALVES_RECOMPUTED if recompute == "cheap" else _HALVES
        self.learning = tuple(map(_compile, halves)) if compiled else halves

    def __call__(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        labels: Tensor,
        num_items_in_batch: Tensor | int | None = None,
        stressed: Tensor | None = None,
        word_weight: float = 1,
        **unused: Any,
    ) -> dict[str, Tensor]:
        targets = labels[0, 1:]
        wanted = (targets != IGNORED).nonzero().flatten()
        head, lean = self.model.lm_head.weight, self.recompute != "nothing"
        if lean and torch.is_grad_enabled():
            self._place_gradients()
        hidden = self.hidden_states(input_ids[0], position_ids[0], wanted)
        count = len(wanted) if num_items_in_batch is None else num_items_in_batch
        # The Trainer multiplies the loss by the processes, whose gradients are then averaged.
        scale = processes() / max(1, int(count)) if lean else 0
        total = summed_loss(hidden, head, targets[wanted], scale)
        if stressed is not None and (chosen := stressed[0, 1:][wanted]).any():
            extra = (word_weight - 1) * summed_loss(hidden[chosen], head, targets[wanted][chosen])
            total = total + (extra - extra.detach())  # in the gradient, and not in the logged loss
        return {"loss": total / count}

    def hidden_states(self, ids: Tensor, positions: Tensor, wanted: Tensor) -> Tensor:
        """What the head sees at the wanted tokens: [wanted, width]."""
        decoder = self.model.model
        hidden = self._embed(ids)
        # [tokens, 1, half a head]: the library repeats each angle for the other half.
        cos, sin = (
            table[0, :, None].chunk(2, -1)[0].contiguous()
            for table in decoder.rotary_emb(hidden, positions[None])
        )
        batch = Sequences(positions)
        # Nothing reads the last layer's output at the other tokens, so most of that layer skips
        # them, where they are enough to repay the copy.
        early = len(wanted) < 0.9 * len(ids)
        for layer in decoder.layers:
            keep = wanted if early and layer is decoder.layers[-1] else None
            run: Callable[..., Tensor] = partial(self._layer, layer, cos, sin, batch, keep)
            hidden = _recomputed(run, hidden) if self.recompute == "layers" else run(hidden)
            torch.clear_autocast_cache()  # no other layer has a use for these weights' casts
        return decoder.norm(hidden if early else hidden[wanted])

    def _place_gradients(self) -> None:
        # Made anew in each backward pass, they would lie among the activations and split up the
        # memory that the next pass needs.
        for weight in self.model.parameters():
            if weight.requires_grad and weight.grad is None:
                if weight not in self.gradients:
                    self.gradients[weight] = torch.empty_like(weight)
                weight.grad = self.gradients[weight].zero_()

    def _embed(self, ids: Tensor) -> Tensor:
        # A tied table has a dense gradient from the head, to which these few rows are added.
        table = self.model.model.embed_tokens
        table.sparse = ids.is_cpu and table.weight is self.model.lm_head.weight
        try:
            return table(ids[None])[0]  # NEFTune's hook expects a batch
        finally:
            table.sparse = False  # or DDP would expect the whole gradient to be sparse

    def _layer(
        self,
        layer: Any,
        cos: Tensor,
        sin: Tensor,
        batch: Sequences,
        keep: Tensor | None,
        hidden: Tensor,
    ) -> Tensor:
        # Evaluation is too short to repay graphs of its own.
        before, after = self.learning if torch.is_grad_enabled() else _HALVES
        query, key, value = before(layer, hidden, cos, sin)
        dropout = layer.self_attn.attention_dropout if layer.training else 0.0
        mixed = attend(query, key, value, batch, dropout).flatten(1)
        if keep is not None:
            hidden, mixed = hidden[keep], mixed[keep]
        return after(layer, hidden, mixed)


def _before_attention(layer: Any, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    attention = layer.self_attn
    normed = _normalise(layer.input_layernorm, hidden)
    query, key, value = (
        project(normed).unflatten(-1, (-1, attention.head_dim))
        for project in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    return _rotate(query, cos, sin), _rotate(key, cos, sin), value


def _after_attention(layer: Any, hidden: Tensor, mixed: Tensor) -> Tensor:
    hidden = hidden + layer.self_attn.o_proj(mixed)
    return hidden + layer.mlp(_normalise(layer.post_attention_layernorm, hidden))


def _normalise(norm: Any, hidden: Tensor) -> Tensor:
    # Cast here, once, or autocast would do it again for each projection.
    device = hidden.device.type
    normed: Tensor = norm(hidden)
    return (
        normed.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else normed
    )


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, -1)
    halves = (first * cos - second * sin, second * cos + first * sin)
    return torch.cat([half.to(heads.dtype) for half in halves], -1)


_recomputed = partial(checkpoint, use_reentrant=False)
_keep_products = partial(
    create_selective_checkpoint_contexts, [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
)
_HALVES: tuple[Callable[..., Any], ...] = _before_attention, _after_attention
_HALVES_RECOMPUTED = tuple(
    partial(_recomputed, half, context_fn=_keep_products) for half in _HALVES
)


def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles once for any number of tokens, which is each tensor's first dimension."""
    # It would warn of operations in place within a recomputed function. Ours have none.
    logging.getLogger("torch._higher_order_ops.wrap").setLevel(logging.ERROR)
    compiled = torch.compile(function)

    def call(*arguments: Any) -> Any:
        for argument in arguments:
            if isinstance(argument, Tensor):
                torch._dynamo.maybe_mark_dynamic(argument, 0)
        return compiled(*arguments)

    return call
