"""Sequences being decoded together: their caches, and the checks that guard the kernels."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from atom_hf.engine.drafting import WIDTHS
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
from atom_hf.engine.team import TEAM
from atom_hf.engine.weights import Weights
from atom_hf.modeling.errors import AtomError

PROMPT_ROWS = 192  # tokens of a prompt that pass through the layers at once
FIRST_ROOM = 256  # positions that a cache has beyond its prompt, before it first doubles


@dataclass(frozen=True)
class _Cache:
    capacity: int
    tokens: np.ndarray
    keys: np.ndarray
    values: np.ndarray

    def segment(self, start: int, count: int, row: int) -> tuple[Any, ...]:
        places = map(address, (self.tokens, self.keys, self.values))
        return *places, self.capacity, start, count, row, 0, 0.0


def _new_caches(weights: Weights, positions: list[int]) -> list[_Cache]:
    """In one allocation, which large pages can cover."""
    shape, dtype = weights.shape, np.uint16 if weights.format == INT8 else np.float32
    capacities = [padded(min(count, shape.context), PANEL) for count in positions]
    heads, width = weights.layers * shape.key_heads, shape.head_width
    memory = aligned_zeros((sum(capacities), heads * (width + padded(width, PANEL))), dtype)
    caches = []
    for capacity in capacities:
        own, memory = memory[:capacity].ravel(), memory[capacity:]
        keys = own[: heads * capacity * width].reshape(heads, -1)
        values = own[keys.size :].reshape(-1, capacity * PANEL)
        caches.append(_Cache(capacity, np.zeros(capacity + 1, np.int32), keys, values))
    return caches


class Batch:
    """Reads the prompts. Then `forward` and `sample` take turns, a token at a time."""

    def __init__(
        self, weights: Weights, prompts: Sequence[Sequence[int]], sampling: Any, vocabulary: int
    ) -> None:
        shape = weights.shape
        for prompt in prompts:
            if not 0 < len(prompt) <= shape.context:
                raise AtomError(f"A prompt needs 1 to {shape.context} tokens, not {len(prompt)}.")
            if min(prompt) < 0 or max(prompt) >= shape.vocabulary:
                raise AtomError(f"Token ids must be from 0 to {shape.vocabulary - 1}.")
        self.weights, self.vocabulary = weights, min(vocabulary, shape.vocabulary)
        self.lengths = [len(prompt) for prompt in prompts]
        room = min(sampling.max_new_tokens, FIRST_ROOM)
        self.caches = _new_caches(weights, [length + room for length in self.lengths])
        for cache, prompt in zip(self.caches, prompts, strict=True):
            cache.tokens[: len(prompt)] = prompt
        self._allocate(max(len(prompts), min(PROMPT_ROWS, sum(self.lengths)), *WIDTHS), sampling)
        self._read_prompts()
        self.keep(range(len(prompts)))

    def _allocate(self, rows: int, sampling: Any) -> None:
        weights, shape = self.weights, self.weights.shape
        widest = max(shape.width, shape.mlp, (shape.heads + 2 * shape.key_heads) * shape.head_width)
        pitch = padded(widest, GROUP) + 3 * PANEL // 2  # an odd number of cache lines
        logit_pitch = padded(shape.vocabulary, PANEL)
        needs = (
            (rows + pitch // 2) * PANEL,  # an up panel's sums, and a trimmed panel in bf16
            QUERIES * (shape.head_width + shape.context + 4 * PANEL),
            3 * (logit_pitch + BUCKETS),
        )
        self._buffers = aligned_zeros((LOGITS, rows, pitch), np.float32)
        self._scratch = aligned_zeros((TEAM.cores, padded(max(needs), PANEL)), np.float32)
        self._logits = aligned_zeros((max(len(self.caches), *WIDTHS), logit_pitch), np.float32)
        settings = vars(shape) | vars(sampling) | {
            "cache_format": BFLOAT16 if weights.format == INT8 else FLOAT32,
            "rotations": address(weights.rotations),
            "buffers": address(self._buffers),
            "buffer_bytes": self._buffers.strides[0],
            "pitch": pitch,
            "logits": address(self._logits),
            "logit_pitch": logit_pitch,
            "scratch": address(self._scratch),
            "scratch_bytes": self._scratch.strides[0],
            "vocabulary": self.vocabulary,
            "top_k": min(sampling.top_k, self.vocabulary),
        }  # fmt: skip
        self._job = np.array([tuple(settings.get(name, 0) for name in JOB.names or ())], JOB)
        self._job_address, self._program = address(self._job), address(weights.program)
        self._lookahead = self._job["lookahead"]

    def _use(self, segments: list[tuple[Any, ...]]) -> None:
        self._segments = np.array(segments, SEGMENT)
        self._draws, self._chosen = self._segments["draw"], self._segments["chosen"]
        self._job["segments"], self._job["segment_count"] = address(self._segments), len(segments)
        self._job["row_count"] = self._segments["count"].sum()

    def _read_prompts(self) -> None:
        """All but each prompt's last token, which is the first step's input."""
        passes: list[list[tuple[Any, ...]]] = []
        row = 0
        for cache, length in zip(self.caches, self.lengths, strict=True):
            start = 0
            while count := min(length - 1 - start, PROMPT_ROWS - row):
                if not row:
                    passes.append([])
                passes[-1].append(cache.segment(start, count, row))
                start, row = start + count, (row + count) % PROMPT_ROWS
        program = self.weights.prompt_program
        for segments in passes:
            self._use(segments)
            TEAM.run(self._job_address, address(program), len(program))

    def keep(self, indices: Sequence[int]) -> None:
        """Goes on with these sequences only, each with room for another token."""
        self.lengths = [self.lengths[index] for index in indices]
        self.caches = [
            self._with_room(self.caches[i], n) for i, n in zip(indices, self.lengths, strict=True)
        ]
        pairs = list(zip(self.caches, self.lengths, strict=True))
        self._use([cache.segment(length - 1, 1, row) for row, (cache, length) in enumerate(pairs)])
        context = self.weights.shape.context
        self._room = min(min(cache.capacity, context) - length + 1 for cache, length in pairs)
        self._view = self._logits[: len(pairs), : self.vocabulary]

    def _with_room(self, cache: _Cache, length: int) -> _Cache:
        if length > (context := self.weights.shape.context):
            raise AtomError(f"A sequence has outgrown the model's context of {context} tokens.")
        if length <= cache.capacity:
            return cache
        (grown,) = _new_caches(self.weights, [2 * cache.capacity])
        for name in ("tokens", "keys", "values"):
            old = getattr(cache, name)
            getattr(grown, name)[..., : old.shape[-1]] = old
        return grown

    def forward(self) -> np.ndarray:
        """[sequences, vocabulary] logits for the next token, which may be changed in place."""
        if not self._room:
            self.keep(range(len(self.caches)))
        lookahead, began = self.weights.lookahead, time.perf_counter()
        self._lookahead[0] = distance = lookahead.distance
        TEAM.run(self._job_address, self._program, len(self.weights.program) - 1)
        if lookahead.on_trial and self._job["row_count"] == 1:
            lookahead.record(distance, time.perf_counter() - began)
        return self._view

    def forward_guessing(self, draws: list[float]) -> tuple[list[int], np.ndarray]:
        """For a lone sequence: guesses from these draws, and logits before and after each.

        There are fewer guesses than draws where the cache ends.
        """
        if not self._room:
            self.keep([0])
        job, segment, (length,) = self._job[0], self._segments[0], self.lengths
        count, program = min(len(draws), self._room - 1), self.weights.draft()[0]
        assert count < len(self._logits)
        for self._draws[0] in draws[:count]:  # their keys and values are overwritten below
            TEAM.run(self._job_address, address(program), len(program))
        segment["start"] = length - 1
        job["row_count"] = segment["count"] = count + 1
        self.forward()
        job["row_count"] = segment["count"] = 1
        guesses = self.caches[0].tokens[length : length + count].tolist()
        return guesses, self._logits[: count + 1, : self.vocabulary]

    def sample(self, draws: list[float], guessed: int = 0) -> list[int]:
        """Adds to each sequence the token at its draw, from 0 to 1, of the distribution.

        A lone sequence takes the logits that follow that many guesses.
        """
        assert self._room > 0
        self._draws[:] = draws
        if guessed:
            self._logits[0] = self._logits[guessed]
        last = self._program + (len(self.weights.program) - 1) * STEP.itemsize
        TEAM.run(self._job_address, last, 1)
        self._room, self.lengths = self._room - 1, [length + 1 for length in self.lengths]
        return self._chosen.tolist()
