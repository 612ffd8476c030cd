"""How weights, activations and instructions lie in memory. Python writes what kernels read."""

import numpy as np

# A matrix is stored as panels of PANEL outputs. A float panel is [depth, PANEL]. In bf16, output n
# shares a word with output n + PANEL / 2, so that one shift or one mask widens each half.
PANEL = 32
FLOAT32, BFLOAT16, INT8, TRIMMED = range(4)  # the last is described in `trimming`
# In int8, GROUP inputs share a scale. A panel's group is [GROUP / 4, PANEL, 4] bytes, each a weight
# plus 128, and then PANEL bf16 scales. A row's group is GROUP signed bytes, an fp32 scale, and the
# int32 that cancels the weights' offset.
GROUP = PANEL  # with 64, SmolLM2's perplexity rises by twice as much
PANEL_GROUP_BYTES = (GROUP + 2) * PANEL
ROW_GROUP_BYTES = GROUP + 8
QUERIES = 8  # attend at a time

# A program is an array of steps, and each step is shared among the threads.
EMBED, PREPARE, PROJECT, ADD, GATE, ATTEND, REMEMBER, SAMPLE, DIGEST = range(9)
# Steps name these buffers, each of which has a row of `pitch` floats per token.
HIDDEN, INPUTS, QKV, MIXED, LOGITS = range(5)
DIGEST_WORDS = 2**14  # hashed at a time


def _record(integers: str, floats: str = "") -> np.dtype:
    fields = [(name, "i8") for name in integers.split()] + [(name, "f8") for name in floats.split()]
    return np.dtype(fields, align=True)


# Arrays (weights, tokens, keys, buffers and so on) are given by their addresses.
STEP = _record("kind format weights source target depth panels panel_bytes layer digest")
# `count` tokens of one sequence, from position `start`, in the buffers' rows from `row`.
SEGMENT = _record("tokens keys values capacity start count row chosen", "draw")
JOB = _record(
    "cache_format heads key_heads head_width rotations "
    "buffers buffer_bytes pitch logits logit_pitch scratch scratch_bytes "
    "segments segment_count row_count lookahead vocabulary top_k",
    "epsilon attention_scale temperature top_p repetition_penalty",
)


def padded(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def paired(halves: np.ndarray) -> np.ndarray:
    """[panels, PANEL, depth] bf16 bits as [panels, depth, PANEL / 2] words."""
    low, high = np.split(halves.astype(np.uint32, copy=False), 2, 1)
    return (low | high << 16).transpose(0, 2, 1)


def address(array: np.ndarray) -> int:
    return array.ctypes.data


def aligned_zeros(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Starts on a cache line, so that no vector load straddles two."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    return raw[-address(raw) % 64 :][:size].view(dtype).reshape(shape)
