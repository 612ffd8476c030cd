"""Speculative decoding (Leviathan et al. 2023, arXiv 2211.17192) of a single sequence.

One token's pass waits on memory, so several cost little more than one. The draft model is an int8
copy of the weights, and samples with the random numbers that the real model will use. One pass with
the real weights gives the logits after each draft token. Tokens are sampled from those logits
alone, up to the first that differs from the draft, so only the speed changes.
"""

from itertools import cycle

# Bytes of fp32 weights. Fewer are read mostly from a cache, which the draft model would only crowd.
# With bf16 weights, a draft token costs too large a share of a real one.
MIN_WEIGHT_BYTES = 2**26
DRAFT_LENGTHS = (0, 3, 7)  # with the last real token, a pass has 1, 4 or 8 rows
# Tokens that a model writes before its draft model is made, which by then repays the making.
WARMUP_TOKENS = 256
MAX_TRIAL_INTERVAL = 100  # passes between trials, which start close together
DECAY = 0.9  # of the moving averages


class DraftLengthTuner:
    """Finds the fastest draft length by timing each: it depends on the CPU, model and text."""

    def __init__(self) -> None:
        self._passes, self._next_trial = -WARMUP_TOKENS, 1
        self._tokens = dict.fromkeys(DRAFT_LENGTHS, 0.0)
        self._seconds = dict.fromkeys(DRAFT_LENGTHS, 0.0)
        self._trials = cycle(DRAFT_LENGTHS)

    def choose(self, tokens_left: int) -> int:
        self._passes += 1
        if self._passes <= 0:
            return 0
        if self._passes >= self._next_trial:
            self._next_trial += 1 + min(self._passes // 4, MAX_TRIAL_INTERVAL)
            if (trial := next(self._trials)) < tokens_left:
                return trial
        fitting = (length for length in DRAFT_LENGTHS if length < tokens_left)
        return min(fitting, key=lambda length: self._seconds[length] / (self._tokens[length] or 1))

    def record(self, draft_length: int, tokens: int, seconds: float) -> None:
        if draft_length in DRAFT_LENGTHS:  # which it is not at the end of a KV cache
            self._tokens[draft_length] = DECAY * self._tokens[draft_length] + tokens
            self._seconds[draft_length] = DECAY * self._seconds[draft_length] + seconds
