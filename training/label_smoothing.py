"""Label smoothing (Szegedy et al. 2015, arXiv 1512.00567) in the packed forward pass."""

import torch
from torch import Tensor
from torch.nn.functional import embedding

from atom_hf.packed.batch import PackedBatch
from atom_hf.packed.forward import PackedForward
from atom_hf.packed.loss import summed_loss


class SmoothedForward(PackedForward):
    """The smoothed loss is the plain one plus `smoothing` x (the target's logit - the mean logit).

    That term is linear in the head, so it needs no logits. Validation leaves it out.
    """

    smoothing = 0.0

    def summed_loss(self, batch: PackedBatch) -> Tensor:
        if not (self.smoothing and torch.is_grad_enabled()):
            return super().summed_loss(batch)
        hidden, head = self.hidden_states(batch), self.model.lm_head.weight
        targets, weights = batch.tensors.targets, batch.tensors.weights
        margins = (hidden * (embedding(targets, head) - head.mean(0))).sum(-1)
        # As in the plain loss, a weight scales the gradient and not the value.
        margins = margins * weights - margins.detach() * (weights - weights.sign())
        return summed_loss(hidden, head, targets, weights) + self.smoothing * margins.sum()
