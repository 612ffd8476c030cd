"""The buffers of one pass through the model, and the calls that run it."""

import numpy as np

from atom_hf.engine.layout import (
    BFLOAT16,
    BUCKETS,
    FLOAT32,
    GROUP,
    INT8,
    JOB,
    LOGITS,
    PAGE,
    PANEL,
    QUERIES,
    SEGMENT,
    STEP,
    address,
    aligned_zeros,
    padded,
    record_of,
)
from atom_hf.engine.thread_pool import THREAD_POOL
from atom_hf.engine.weights import Weights

MAX_ROWS = 192  # tokens in one pass
FIELDS = len(SEGMENT.names or ())
START = (SEGMENT.names or ()).index("start")


class Batch:
    def __init__(self, weights: Weights) -> None:
        self.weights, shape = weights, weights.shape
        cache_format, size = (BFLOAT16, 2) if weights.format == INT8 else (FLOAT32, 4)
        head_bytes = PAGE * (shape.head_dim + padded(shape.head_dim, PANEL)) * size
        self.page_bytes = shape.num_layers * shape.num_kv_heads * head_bytes
        widest = max(
            shape.hidden_size,
            shape.intermediate_size,
            (shape.num_heads + 2 * shape.num_kv_heads) * shape.head_dim,
        )
        stride = padded(widest, GROUP) + 3 * PANEL // 2  # an odd number of cache lines
        logit_stride = padded(shape.vocab_size, PANEL) + PANEL // 2  # likewise
        needs = (
            (MAX_ROWS + stride // 2) * PANEL,  # an up panel's sums, and a compressed panel in bf16
            QUERIES * (shape.head_dim + shape.max_positions + 4 * PANEL),
            3 * (logit_stride + BUCKETS),
        )
        self.buffers = aligned_zeros((LOGITS, MAX_ROWS, stride), np.float32)
        self._scratch = aligned_zeros((THREAD_POOL.cores, padded(max(needs), PANEL)), np.float32)
        self.logits, self._logprobs = aligned_zeros((2, MAX_ROWS, logit_stride), np.float32)
        self._segments = np.zeros(MAX_ROWS * FIELDS, np.int64)
        settings = vars(shape) | {
            "segments": address(self._segments),
            "cache_format": cache_format,
            "head_bytes": head_bytes,
            "rope_table": address(weights.rope_table),
            "buffers": address(self.buffers),
            "buffer_bytes": self.buffers.strides[0],
            "stride": stride,
            "logits": address(self.logits),
            "logprobs": address(self._logprobs),
            "logit_stride": logit_stride,
            "scratch": address(self._scratch),
            "scratch_bytes": self._scratch.strides[0],
        }
        job = record_of(JOB, settings)
        self._counts = job.view(np.int64)[:4]
        self.job, self._program = address(job), address(weights.program)
        self._length = len(weights.program)

    def load(self, segments: list[int], rows: int, outputs: int, repeats: int = 1) -> None:
        """Takes the fields of each SEGMENT, one after another."""
        self._segments[: len(segments)] = segments
        self._counts[:] = len(segments) // FIELDS, rows, outputs, repeats

    def forward(self) -> None:
        """Fills `logits`, which may be changed before `sample`."""
        THREAD_POOL.run(self.job, self._program, self._length - 1)

    def sample(self) -> None:
        THREAD_POOL.run(self.job, self._program + (self._length - 1) * STEP.itemsize, 1)

    def forward_and_sample(self, draft: bool = False) -> int:
        """Up to `repeats` times. Returns how far the first segment has moved."""
        program = address(self.weights.draft_program()) if draft else self._program
        before = self._segments.item(START)
        THREAD_POOL.run(self.job, program, self._length)
        return self._segments.item(START) - before
