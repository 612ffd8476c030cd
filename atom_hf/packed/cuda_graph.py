"""The forward and backward passes as CUDA graphs.

A tiny model's kernels take less time to run than to launch, and a graph launches them all at once.
It has fixed shapes, so batches are padded to the largest so far; a larger one is captured anew.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from atom_hf.packed.batch import Capacity, PackedBatch

Loss = Callable[[PackedBatch], Tensor]


class GraphedLoss:
    """Gives what `loss` gives, for a batch on the host. Its backward pass must run before the
    next call, which overwrites the activations."""

    def __init__(self, loss: Loss, parameters: list[Tensor]) -> None:
        self.loss, self.parameters = loss, parameters
        self.capacity = Capacity()
        self.graphs: _Graphs | None = None

    def __call__(self, batch: PackedBatch) -> Tensor:
        capacity = batch.capacity(self.capacity)
        batch = batch.padded(capacity).to(self.parameters[0].device)
        if not self.graphs or capacity != self.capacity:
            self.graphs = None  # which frees their memory for the new ones
            self.graphs, self.capacity = _Graphs(self.loss, self.parameters, batch), capacity
        for captured, tensor in zip(self.graphs.batch.tensors, batch.tensors, strict=True):
            captured.copy_(tensor)
        return _Replay.apply(self.graphs, *self.parameters)


class _Graphs:
    """Two graphs, and the tensors that they read and write."""

    def __init__(self, loss: Loss, parameters: list[Tensor], batch: PackedBatch) -> None:
        self.batch, self.shapes = batch, [parameter.shape for parameter in parameters]
        self.scale = torch.ones((), device=parameters[0].device)  # the gradient of the loss
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()

        def gradients(total: Tensor) -> Tensor:
            with torch.autocast("cuda", enabled=False):
                parts = torch.autograd.grad(total, parameters, self.scale)
                return torch.cat([part.flatten() for part in parts])

        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):  # once uncaptured, to compile and to load the libraries
            gradients(loss(batch))
        with torch.cuda.graph(self.forward, stream=stream):
            total = loss(batch)
        with torch.cuda.graph(self.backward, self.forward.pool(), stream):
            self.gradients = gradients(total)
        self.total = total.detach()


class _Replay(torch.autograd.Function):
    """Results are cloned, because the next replay writes over the originals."""

    @staticmethod
    def forward(ctx: Any, graphs: _Graphs, *parameters: Tensor) -> Tensor:
        ctx.graphs = graphs
        graphs.forward.replay()
        return graphs.total.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        graphs = ctx.graphs
        graphs.scale.copy_(scale)
        graphs.backward.replay()
        parts = graphs.gradients.clone().split([shape.numel() for shape in graphs.shapes])
        return None, *map(Tensor.view, parts, graphs.shapes, strict=True)
