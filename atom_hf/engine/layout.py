"""How weights, activations and instructions lie in memory. Python writes what kernels read."""

import math
from collections.abc import Mapping

import numpy as np

# A matrix is stored as panels of PANEL outputs. A float panel is [in_features, PANEL]. In bf16,
# output n shares a word with output n + PANEL / 2, so that one shift or one mask widens each half.
PANEL = 32
FLOAT32, BFLOAT16, INT8, COMPRESSED = range(4)  # the last is described in `kernels.compression`
BLOCK, BLOCK_BYTES = 4, 6 * PANEL  # inputs that are compressed together
# int8 is absmax quantisation in groups of GROUP inputs, as in llama.cpp's Q8_0. A panel's group is
# [GROUP / 4, PANEL, 4] bytes, each a weight plus the CPU's WEIGHT_OFFSET, and then PANEL bf16
# scales. A row's group is GROUP signed inputs in INPUT_BYTES, an fp32 scale, and the int32 that
# cancels the offset. Both constants are in `kernels.target`.
GROUP = PANEL  # with 64, SmolLM2's perplexity rises by twice as much
PANEL_GROUP_BYTES = (GROUP + 2) * PANEL
QUERIES = 8  # that attend at a time
BUCKETS = 8 * PANEL  # into which the sampler deals the logits
# The KV cache is paged. A page holds PAGE positions: for each layer and KV head, the keys as one
# panel of [head_dim, PAGE], and then the values as panels of [PAGE, PANEL].
PAGE = PANEL

# A program is an array of steps, and each step is split among the threads.
EMBED, PREPARE, PROJECT, ADD, GATE, ATTEND, GATHER, SCORE, SAMPLE, PACK, DIGEST = range(11)
# Steps name these buffers, each of which has a row of `stride` floats per token. INNER holds
# attention's output, and then the MLP's activations.
HIDDEN, INPUTS, QKV, INNER, LOGITS = range(5)
# A PACK step reads a table of the addresses of fp32 or bf16 rows, or else fp32 panels.
PANELS = -1
PACKED, TOO_MANY_OUTLIERS, NOT_BFLOAT16, NOT_FINITE = range(4)  # its result: the worst of these
DIGEST_WORDS = 2**14  # hashed at a time
QUEUE_LENGTH = 32  # of the task queue, in int64


def _record(integers: str, floats: str = "") -> np.dtype:
    fields = [(name, "i8") for name in integers.split()] + [(name, "f8") for name in floats.split()]
    return np.dtype(fields, align=True)


# Arrays (weights, tokens, pages, buffers and so on) are given by their addresses.
# From the last layer's attention on, steps are `outputs_only`: they skip the rows of a prompt that
# give no logits.
STEP = _record(
    "kind format weights source target in_features panels panel_bytes layer outputs_only "
    "source_format columns result"
)
# A request's settings and arrays. `uniforms` starts at position `prompt_length`, and the three
# arrays of log-probabilities at `logprobs_from`.
SEQUENCE = _record(
    "tokens pages uniforms prompt_length end_ids end_count min_length "
    "logprobs_from logprobs top_count top_ids top_logprobs vocab_size top_k",
    "temperature top_p repetition_penalty",
)
# `count` tokens of a sequence, from position `start`, in the buffers' rows from `row`. The last
# `outputs` of them give logits, in the rows from `output_row`. If it `chooses`, the last of those
# picks the next token.
SEGMENT = _record("sequence start count row outputs output_row chooses")
# The program runs `repeats` times, or until some sequence ends.
JOB = _record(
    "segment_count row_count output_count repeats segments cache_format head_bytes "
    "num_heads num_kv_heads head_dim vocab_size rope_table "
    "buffers buffer_bytes stride logits logprobs logit_stride scratch scratch_bytes",
    "rms_norm_eps attention_scale",
)


def record_of(dtype: np.dtype, fields: Mapping[str, float]) -> np.ndarray:
    """One record, with 0 in the fields that are not given."""
    return np.array([tuple(fields.get(name, 0) for name in dtype.names or ())], dtype)


def padded(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def panel_bytes(weight_format: int, in_features: int) -> int:
    if weight_format == COMPRESSED:  # with room for one outlier in 500, several times the usual
        return padded(in_features // BLOCK * BLOCK_BYTES + 4 * PANEL + in_features // 2 + 8, 64)
    if weight_format == INT8:
        return in_features // GROUP * PANEL_GROUP_BYTES
    return in_features * PANEL * (4 if weight_format == FLOAT32 else 2)


def address(array: np.ndarray) -> int:
    return array.ctypes.data


def aligned_zeros(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Starts on a cache line, so that no vector load straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    start = -address(raw) % 64
    return raw[start : start + size].view(dtype).reshape(shape)
