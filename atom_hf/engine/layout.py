"""How weights, activations and instructions lie in memory. Python writes what kernels read."""

import numpy as np

# A matrix is stored as panels of PANEL outputs. A float panel is [in_features, PANEL]. In bf16,
# output n shares a word with output n + PANEL / 2, so that one shift or one mask widens each half.
PANEL = 32
FLOAT32, BFLOAT16, INT8, COMPRESSED = range(4)  # the last is described in `compression`
# int8 is absmax quantisation in groups of GROUP inputs, as in llama.cpp's Q8_0. A panel's group is
# [GROUP / 4, PANEL, 4] bytes, each a weight plus 128, and then PANEL bf16 scales. A row's group is
# GROUP signed bytes, an fp32 scale, and the int32 that cancels the weights' offset.
GROUP = PANEL  # with 64, SmolLM2's perplexity rises by twice as much
PANEL_GROUP_BYTES = (GROUP + 2) * PANEL
ROW_GROUP_BYTES = GROUP + 8
QUERIES = 8  # that attend at a time

# A program is an array of steps, and each step is split among the threads.
EMBED, PREPARE, PROJECT, ADD, GATE, ATTEND, WRITE_KV, SAMPLE, DIGEST = range(9)
# Steps name these buffers, each of which has a row of `stride` floats per token. INNER holds
# attention's output, and then the MLP's activations.
HIDDEN, INPUTS, QKV, INNER, LOGITS = range(5)
DIGEST_WORDS = 2**14  # hashed at a time


def _record(integers: str, floats: str = "") -> np.dtype:
    fields = [(name, "i8") for name in integers.split()] + [(name, "f8") for name in floats.split()]
    return np.dtype(fields, align=True)


# Arrays (weights, tokens, keys, buffers and so on) are given by their addresses.
STEP = _record("kind format weights source target in_features panels panel_bytes layer digest")
# `count` tokens of one sequence, from position `start`, in the buffers' rows from `row`.
SEGMENT = _record("tokens keys values capacity start count row chosen", "uniform")
JOB = _record(
    "cache_format num_heads num_kv_heads head_dim rope_table "
    "buffers buffer_bytes stride logits logit_stride scratch scratch_bytes "
    "segments segment_count row_count vocab_size top_k",
    "rms_norm_eps attention_scale temperature top_p repetition_penalty",
)


def padded(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def paired(halves: np.ndarray) -> np.ndarray:
    """[panels, PANEL, in_features] bf16 bits as [panels, in_features, PANEL / 2] words."""
    low, high = np.split(halves.astype(np.uint32, copy=False), 2, 1)
    return (low | high << 16).transpose(0, 2, 1)


def address(array: np.ndarray) -> int:
    return array.ctypes.data


def aligned_zeros(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Starts on a cache line, so that no vector load straddles two."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    start = -address(raw) % 64
    return raw[start : start + size].view(dtype).reshape(shape)
