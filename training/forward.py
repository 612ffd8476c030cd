"""The packed forward pass, with what a step may change and validation leaves as it is."""

import torch
from torch import Tensor
from torch.nn.functional import embedding

from atom_hf.packed.batch import PackedBatch
from atom_hf.packed.forward import PackedForward
from atom_hf.packed.loss import summed_loss
from atom_hf.packed.sampled_loss import Candidates, sampled_losses


class TrainingForward(PackedForward):
    smoothing = 0.0
    depth: int | None = None  # the layers to run, where the rest are still the identity
    candidates: Candidates | None = None  # which stand in for the vocabulary

    def summed_loss(self, batch: PackedBatch) -> Tensor:
        if not torch.is_grad_enabled():
            return super().summed_loss(batch)
        hidden, head = self.hidden_states(batch, self.depth), self.model.lm_head.weight
        targets, weights = batch.tensors.targets, batch.tensors.weights
        if self.candidates:
            loss = _weighted_sum(sampled_losses(hidden, head, targets, self.candidates), weights)
        else:
            loss = summed_loss(hidden, head, targets, weights)
        if self.smoothing:
            # Label smoothing (Szegedy et al. 2015, arXiv 1512.00567) adds the target's logit less
            # the mean logit. That is linear in the head, so it needs no logits.
            margins = (hidden * (embedding(targets, head) - head.mean(0))).sum(-1)
            loss = loss + self.smoothing * _weighted_sum(margins, weights)
        return loss


def _weighted_sum(losses: Tensor, weights: Tensor) -> Tensor:
    """As in the plain loss, a weight scales the gradient and not the value."""
    return (losses * weights - losses.detach() * (weights - weights.sign())).sum()
