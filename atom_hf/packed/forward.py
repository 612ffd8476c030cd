"""Llama's forward pass for training: on packed sequences, with logits only where there is loss.

It calls the model's own modules, so the weights, LoRA layers and saved files are the stock ones.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm
from torch.utils.checkpoint import checkpoint
from transformers import LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRMSNorm

from atom_hf.architecture import require_llama
from atom_hf.packed.attention import attend, has_varlen_kernel
from atom_hf.packed.batch import PackedBatch
from atom_hf.packed.cuda_graph import GraphedLoss
from atom_hf.packed.loss import summed_loss


class PackedForward:
    """Stands in for a Llama's `forward`, taking the batches of `collate` and returning the loss.

    Batches are best left on the host. `recompute` keeps only each layer's input (gradient
    checkpointing: Chen et al. 2016, arXiv 1604.06174). `graphed` asks for CUDA graphs.
    """

    def __init__(
        self,
        model: LlamaForCausalLM,
        compiled: bool = False,
        recompute: bool = False,
        graphed: bool = False,
    ) -> None:
        require_llama(model)
        self.model, self.recompute = model, recompute
        # Half a layer at a time: every layer shares the two graphs, so they compile in seconds.
        self.training_halves = tuple(map(_compile, _HALVES)) if compiled else _HALVES
        self.graphed_loss = None
        has_kernel = has_varlen_kernel(model.device, model.config.head_dim)
        if graphed and has_kernel and has_static_rope(model) and not recompute:
            trained = [weight for weight in model.parameters() if weight.requires_grad]
            self.graphed_loss = GraphedLoss(self.summed_loss, trained)

    def __call__(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        labels: Tensor,
        num_items_in_batch: Tensor | int | None = None,
        weights: Tensor | None = None,
        **unused: object,
    ) -> dict[str, Tensor]:
        weights = None if weights is None else weights[0]
        batch = PackedBatch.of(input_ids[0], position_ids[0], labels[0], weights)
        if self.graphed_loss and torch.is_grad_enabled():
            total = self.graphed_loss(batch)
        else:
            total = self.summed_loss(batch.to(self.model.device))
        count = len(batch.tensors.targets) if num_items_in_batch is None else num_items_in_batch
        return {"loss": total / count}

    def summed_loss(self, batch: PackedBatch) -> Tensor:
        head, tensors = self.model.lm_head.weight, batch.tensors
        return summed_loss(self.hidden_states(batch), head, tensors.targets, tensors.weights)

    def hidden_states(self, batch: PackedBatch, depth: int | None = None) -> Tensor:
        """What the head sees at the wanted tokens, after `depth` layers: [wanted, hidden_size]."""
        decoder, (ids, positions, _, wanted, *_) = self.model.model, batch.tensors
        hidden = self._embed(ids)
        cos, sin = rope_angles(self.model, hidden, positions)
        layers = decoder.layers[: depth or self.model.config.num_hidden_layers]
        # Nothing reads the last layer's output at the other tokens, so most of that layer skips
        # them, where they are enough to repay the copy.
        drop_early = len(wanted) < 0.9 * len(ids)
        for layer in layers:
            keep = wanted if drop_early and layer is layers[-1] else None
            run: Callable[..., Tensor] = partial(self._layer, layer, cos, sin, batch, keep)
            hidden = checkpoint(run, hidden, use_reentrant=False) if self.recompute else run(hidden)
            torch.clear_autocast_cache()  # no other layer has a use for these weights' casts
        return decoder.norm(hidden if drop_early else hidden.index_select(0, wanted))

    def _embed(self, ids: Tensor) -> Tensor:
        # A sparse gradient: a tied table has a dense one from the head, to which these rows add.
        table = self.model.model.embed_tokens
        table.sparse = ids.is_cpu and table.weight is self.model.lm_head.weight
        try:
            return table(ids[None])[0]  # NEFTune's hook expects a batch
        finally:
            table.sparse = False  # or DDP would expect the whole gradient to be sparse

    def _layer(
        self,
        layer: LlamaDecoderLayer,
        cos: Tensor,
        sin: Tensor,
        batch: PackedBatch,
        keep: Tensor | None,
        hidden: Tensor,
    ) -> Tensor:
        # Evaluation is too short to repay graphs of its own.
        before, after = self.training_halves if torch.is_grad_enabled() else _HALVES
        query, key, value = before(layer, hidden, cos, sin)
        dropout = layer.self_attn.attention_dropout if layer.training else 0.0
        attended = attend(query, key, value, batch, dropout).flatten(1)
        if keep is not None:
            hidden, attended = hidden.index_select(0, keep), attended.index_select(0, keep)
        return after(layer, hidden, attended)


def has_static_rope(model: LlamaForCausalLM) -> bool:
    """The other kinds ask the device for the longest position, which a CUDA graph cannot do."""
    return model.model.rotary_emb.rope_type not in ("dynamic", "longrope")


def rope_angles(
    model: LlamaForCausalLM, hidden: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """Their cosines and sines: [tokens, 1, head_dim / 2]. The library repeats each one."""
    cos, sin = model.model.rotary_emb(hidden, positions[None])
    half = cos.shape[-1] // 2
    return cos[0, :, None, :half].contiguous(), sin[0, :, None, :half].contiguous()


def before_attention(
    layer: LlamaDecoderLayer, hidden: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, ...]:
    attention = layer.self_attn
    normed = _normalise(layer.input_layernorm, hidden)
    query, key, value = (
        project(normed).unflatten(-1, (-1, attention.head_dim))
        for project in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    return _apply_rope(query, cos, sin), _apply_rope(key, cos, sin), value


def after_attention(layer: LlamaDecoderLayer, hidden: Tensor, attended: Tensor) -> Tensor:
    hidden = hidden + layer.self_attn.o_proj(attended)
    return hidden + layer.mlp(_normalise(layer.post_attention_layernorm, hidden))


def _normalise(norm: LlamaRMSNorm, hidden: Tensor) -> Tensor:
    # Cast here, once, or autocast would do it again for each projection.
    device = hidden.device.type
    if hidden.is_cuda and type(norm) is LlamaRMSNorm:  # one kernel there, in place of six
        normed = rms_norm(hidden, norm.weight.shape, norm.weight, norm.variance_epsilon)
    else:
        normed = norm(hidden)
    return (
        normed.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else normed
    )


def _apply_rope(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary position embedding (Su et al. 2021, arXiv 2104.09864)."""
    first, second = heads.chunk(2, -1)
    halves = (first * cos - second * sin, second * cos + first * sin)
    return torch.cat([half.to(heads.dtype) for half in halves], -1)


_HALVES: tuple[Callable[..., Any], ...] = before_attention, after_attention


def _compile[T](function: Callable[..., T]) -> Callable[..., T]:
    """Compiles once for any number of tokens, which is each tensor's first dimension."""
    compiled = torch.compile(function)

    def call(*arguments: object) -> T:
        for argument in arguments:
            if isinstance(argument, Tensor):
                torch._dynamo.maybe_mark_dynamic(argument, 0)
        return compiled(*arguments)

    return call
