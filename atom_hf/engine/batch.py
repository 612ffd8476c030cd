"""Sequences being decoded together: their KV caches, and the checks that guard the kernels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from atom_hf.engine.layout import (
    BFLOAT16,
    FLOAT32,
    GROUP,
    INT8,
    JOB,
    LOGITS,
    PANEL,
    QUERIES,
    SEGMENT,
    STEP,
    address,
    aligned_zeros,
    padded,
)
from atom_hf.engine.sampler import BUCKETS
from atom_hf.engine.speculative import DRAFT_LENGTHS
from atom_hf.engine.thread_pool import THREAD_POOL
from atom_hf.engine.weights import Weights
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.sampling import Sampling

PREFILL_CHUNK = 192  # tokens of a prompt that pass through the layers at once
HEADROOM = 256  # positions that a cache has beyond its prompt, before it first doubles
MAX_DRAFT_ROWS = max(DRAFT_LENGTHS) + 1
Segment = tuple[float, ...]  # the fields of a SEGMENT


@dataclass(frozen=True)
class _KVCache:
    capacity: int
    tokens: np.ndarray
    keys: np.ndarray
    values: np.ndarray

    def segment(self, start: int, count: int, row: int) -> Segment:
        places = map(address, (self.tokens, self.keys, self.values))
        return *places, self.capacity, start, count, row, 0, 0.0


def _new_caches(weights: Weights, positions: list[int]) -> list[_KVCache]:
    """In one allocation, which large pages can cover."""
    shape, dtype = weights.shape, np.uint16 if weights.format == INT8 else np.float32
    capacities = [padded(min(count, shape.max_positions), PANEL) for count in positions]
    heads, head_dim = weights.layers * shape.num_kv_heads, shape.head_dim
    memory = aligned_zeros((sum(capacities), heads * (head_dim + padded(head_dim, PANEL))), dtype)
    caches = []
    for capacity in capacities:
        own, memory = memory[:capacity].ravel(), memory[capacity:]
        keys = own[: heads * capacity * head_dim].reshape(heads, -1)
        values = own[keys.size :].reshape(-1, capacity * PANEL)
        caches.append(_KVCache(capacity, np.zeros(capacity + 1, np.int32), keys, values))
    return caches


class Batch:
    """Prefills the prompts. Then `forward` and `sample` take turns, a token at a time."""

    def __init__(
        self,
        weights: Weights,
        prompts: Sequence[Sequence[int]],
        sampling: Sampling,
        vocab_size: int,
    ) -> None:
        shape = weights.shape
        for prompt in prompts:
            if not 0 < len(prompt) <= shape.max_positions:
                raise AtomError(
                    f"A prompt needs 1 to {shape.max_positions} tokens, not {len(prompt)}."
                )
            if min(prompt) < 0 or max(prompt) >= shape.vocab_size:
                raise AtomError(f"Token ids must be from 0 to {shape.vocab_size - 1}.")
        self.weights, self.vocab_size = weights, min(vocab_size, shape.vocab_size)
        self.lengths = [len(prompt) for prompt in prompts]
        room = min(sampling.max_new_tokens, HEADROOM)
        self.caches = _new_caches(weights, [length + room for length in self.lengths])
        for cache, prompt in zip(self.caches, prompts, strict=True):
            cache.tokens[: len(prompt)] = prompt
        self._allocate(
            max(len(prompts), min(PREFILL_CHUNK, sum(self.lengths)), MAX_DRAFT_ROWS), sampling
        )
        self._prefill()
        self.keep(range(len(prompts)))

    def _allocate(self, rows: int, sampling: Sampling) -> None:
        weights, shape = self.weights, self.weights.shape
        widest = max(
            shape.hidden_size,
            shape.intermediate_size,
            (shape.num_heads + 2 * shape.num_kv_heads) * shape.head_dim,
        )
        stride = padded(widest, GROUP) + 3 * PANEL // 2  # an odd number of cache lines
        logit_stride = padded(shape.vocab_size, PANEL)
        needs = (
            (rows + stride // 2) * PANEL,  # an up panel's sums, and a compressed panel in bf16
            QUERIES * (shape.head_dim + shape.max_positions + 4 * PANEL),
            3 * (logit_stride + BUCKETS),
        )
        self._buffers = aligned_zeros((LOGITS, rows, stride), np.float32)
        self._scratch = aligned_zeros((THREAD_POOL.cores, padded(max(needs), PANEL)), np.float32)
        self._logits = aligned_zeros(
            (max(len(self.caches), MAX_DRAFT_ROWS), logit_stride), np.float32
        )
        settings = vars(shape) | vars(sampling) | {
            "cache_format": BFLOAT16 if weights.format == INT8 else FLOAT32,
            "rope_table": address(weights.rope_table),
            "buffers": address(self._buffers),
            "buffer_bytes": self._buffers.strides[0],
            "stride": stride,
            "logits": address(self._logits),
            "logit_stride": logit_stride,
            "scratch": address(self._scratch),
            "scratch_bytes": self._scratch.strides[0],
            "vocab_size": self.vocab_size,
            "top_k": min(sampling.top_k, self.vocab_size),
        }  # fmt: skip
        self._job = np.array([tuple(settings.get(name, 0) for name in JOB.names or ())], JOB)
        self._job_address, self._program = address(self._job), address(weights.program)

    def _set_segments(self, segments: list[Segment]) -> None:
        self._segments = np.array(segments, SEGMENT)
        self._uniforms, self._chosen = self._segments["uniform"], self._segments["chosen"]
        self._job["segments"], self._job["segment_count"] = address(self._segments), len(segments)
        self._job["row_count"] = self._segments["count"].sum()

    def _prefill(self) -> None:
        """All but each prompt's last token, which is the first step's input (chunked prefill)."""
        passes: list[list[Segment]] = []
        row = 0
        for cache, length in zip(self.caches, self.lengths, strict=True):
            start = 0
            while count := min(length - 1 - start, PREFILL_CHUNK - row):
                if not row:
                    passes.append([])
                passes[-1].append(cache.segment(start, count, row))
                start, row = start + count, (row + count) % PREFILL_CHUNK
        program = self.weights.prefill_program
        for segments in passes:
            self._set_segments(segments)
            THREAD_POOL.run(self._job_address, address(program), len(program))

    def keep(self, indices: Sequence[int]) -> None:
        """Goes on with these sequences only, each with room for another token."""
        self.lengths = [self.lengths[index] for index in indices]
        self.caches = [
            self._grown(self.caches[i], n) for i, n in zip(indices, self.lengths, strict=True)
        ]
        pairs = list(zip(self.caches, self.lengths, strict=True))
        self._set_segments(
            [cache.segment(length - 1, 1, row) for row, (cache, length) in enumerate(pairs)]
        )
        context = self.weights.shape.max_positions
        self._free_positions = min(
            min(cache.capacity, context) - length + 1 for cache, length in pairs
        )
        self._active_logits = self._logits[: len(pairs), : self.vocab_size]

    def _grown(self, cache: _KVCache, length: int) -> _KVCache:
        if length > (context := self.weights.shape.max_positions):
            raise AtomError(f"A sequence has outgrown the model's context of {context} tokens.")
        if length <= cache.capacity:
            return cache
        (grown,) = _new_caches(self.weights, [2 * cache.capacity])
        for name in ("tokens", "keys", "values"):
            old = getattr(cache, name)
            getattr(grown, name)[..., : old.shape[-1]] = old
        return grown

    def forward(self) -> np.ndarray:
        """[sequences, vocab_size] logits for the next token, which may be changed in place."""
        if not self._free_positions:
            self.keep(range(len(self.caches)))
        THREAD_POOL.run(self._job_address, self._program, len(self.weights.program) - 1)
        return self._active_logits

    def forward_with_draft(self, uniforms: list[float]) -> tuple[list[int], np.ndarray]:
        """For a single sequence: draft tokens, and the real logits before and after each.

        There is a draft token for each random number, or fewer where the KV cache ends.
        """
        if not self._free_positions:
            self.keep([0])
        job, segment, length = self._job[0], self._segments[0], self.lengths[0]
        count, program = min(len(uniforms), self._free_positions - 1), self.weights.draft_program()
        assert count < len(self._logits)
        for uniform in uniforms[:count]:  # the draft's keys and values are overwritten below
            self._uniforms[0] = uniform
            THREAD_POOL.run(self._job_address, address(program), len(program))
        segment["start"] = length - 1
        job["row_count"] = segment["count"] = count + 1
        self.forward()
        job["row_count"] = segment["count"] = 1
        draft = self.caches[0].tokens[length : length + count].tolist()
        return draft, self._logits[: count + 1, : self.vocab_size]

    def sample(self, uniforms: list[float], accepted: int = 0) -> list[int]:
        """Adds to each sequence the token that its random number, from 0 to 1, selects.

        A single sequence takes the logits that follow that many accepted draft tokens.
        """
        assert self._free_positions > 0
        self._uniforms[:] = uniforms
        if accepted:
            self._logits[0] = self._logits[accepted]
        last = self._program + (len(self.weights.program) - 1) * STEP.itemsize
        THREAD_POOL.run(self._job_address, last, 1)
        self._free_positions -= 1
        self.lengths = [length + 1 for length in self.lengths]
        return self._chosen.tolist()
