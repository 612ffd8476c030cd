"""A packed batch as the forward pass takes it: laid out on the host, so that no step waits."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

IGNORED = -100


class Tensors(NamedTuple):
    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    cu_seqlens: Tensor  # [sequences + 1] int32: where each sequence starts, and the last one ends
    wanted: Tensor  # [targets]: the tokens whose next token carries loss
    targets: Tensor  # [targets]
    weights: Tensor  # [targets]: of each one's gradient. 0 marks padding.


class Capacity(NamedTuple):
    """The sizes that a batch is padded to."""

    tokens: int = 0
    targets: int = 0
    sequences: int = 0
    longest: int = 0


@dataclass(frozen=True)
class PackedBatch:
    tensors: Tensors
    lengths: list[int]
    longest: int  # no sequence is longer

    @classmethod
    def of(
        cls, ids: Tensor, positions: Tensor, labels: Tensor, weights: Tensor | None = None
    ) -> PackedBatch:
        """Each argument has one entry per token. A sequence starts at each position 0."""
        ids, positions, labels = ids.cpu(), positions.cpu(), labels.cpu()
        starts = (positions == 0).nonzero().flatten()
        cu_seqlens = pad(starts, (0, 1), value=len(ids)).int()
        wanted = (labels[1:] != IGNORED).nonzero().flatten()
        weights = torch.ones(len(wanted)) if weights is None else weights.cpu()[1:][wanted]
        tensors = Tensors(ids, positions, cu_seqlens, wanted, labels[1:][wanted], weights)
        lengths = cu_seqlens.diff().tolist()
        return cls(tensors, lengths, max(lengths))

    def to(self, device: torch.device) -> PackedBatch:
        if device.type != "cuda":
            return replace(self, tensors=Tensors(*(item.to(device) for item in self.tensors)))
        # Only a copy from pinned memory leaves the host free to go on.
        moved = (item.pin_memory().to(device, non_blocking=True) for item in self.tensors)
        return replace(self, tensors=Tensors(*moved))

    def capacity(self, least: Capacity) -> Capacity:
        """`least`, grown where this batch does not fit it."""
        tokens = max(least.tokens, _round_up(len(self.tensors.ids)))
        longest = max(least.longest, power_of_two(self.longest))
        sequences = len(self.lengths) + len(self._padding(tokens, longest))
        return Capacity(
            tokens=tokens,
            targets=max(least.targets, _round_up(len(self.tensors.targets))),
            sequences=least.sequences if sequences <= least.sequences else sequences * 9 // 8 + 2,
            longest=longest,
        )

    def padded(self, capacity: Capacity) -> PackedBatch:
        """With extra sequences and targets that change neither the loss nor its gradient."""
        lengths = self.lengths + self._padding(capacity.tokens, capacity.longest)
        empty = [0] * (capacity.sequences - len(lengths))
        cu_seqlens = torch.tensor([0, *accumulate(lengths + empty)], dtype=torch.int32)
        ids, positions = (pad(row, (0, capacity.tokens - len(row))) for row in self.tensors[:2])
        of_targets = (pad(row, (0, capacity.targets - len(row))) for row in self.tensors[3:])
        tensors = Tensors(ids, positions, cu_seqlens, *of_targets)
        return PackedBatch(tensors, lengths, capacity.longest)

    def _padding(self, tokens: int, longest: int) -> list[int]:
        """The lengths of the sequences that bring it to that many tokens."""
        return [min(longest, left) for left in range(tokens - len(self.tensors.ids), 0, -longest)]


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _round_up(count: int) -> int:
    """To four significant bits, which wastes an eighth at most, and to at least 64."""
    unit = max(64, 2 ** (count.bit_length() - 4))
    return int(max(1, -(-count // unit)) * unit)
