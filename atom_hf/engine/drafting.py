"""Speculative decoding of a lone sequence, which changes its speed and not its tokens.

One token's pass waits on memory, so several cost little more than one. An int8 copy of the weights
guesses the next tokens from the same random draws, and one pass with the real weights gives the
logits after each guess. Tokens are chosen from those logits alone, up to the first wrong guess.
"""

from itertools import cycle

# Bytes of fp32 weights. Fewer are read mostly from a cache, which the copy would only crowd. With
# bf16 weights, a guess costs too large a share of a real token.
LEAST_BYTES = 2**26
WIDTHS = (1, 4, 8)  # tokens in a pass: the last one chosen, and the guesses
# Tokens that a model writes unaided before its copy is made, which by then repays the making.
WARM_TOKENS = 256
LONGEST_WAIT = 100  # passes between trials, which start close together
MEMORY = 0.9  # how much of a width's record outlasts each pass


class Pace:
    """Finds the fastest width by trying them: it depends on the caches, the model and the text."""

    def __init__(self) -> None:
        self._passes, self._next_trial = -WARM_TOKENS, 1
        self._tokens, self._seconds = dict.fromkeys(WIDTHS, 0.0), dict.fromkeys(WIDTHS, 0.0)
        self._trials = cycle(WIDTHS)

    def width(self, tokens_left: int) -> int:
        self._passes += 1
        if self._passes <= 0:
            return 1
        if self._passes >= self._next_trial:
            self._next_trial += 1 + min(self._passes // 4, LONGEST_WAIT)
            if (trial := next(self._trials)) <= tokens_left:
                return trial
        fitting = (width for width in WIDTHS if width <= tokens_left)
        return min(fitting, key=lambda width: self._seconds[width] / (self._tokens[width] or 1))

    def record(self, width: int, tokens: int, seconds: float) -> None:
        if width in WIDTHS:  # which it is not at the end of a cache
            self._tokens[width] = MEMORY * self._tokens[width] + tokens
            self._seconds[width] = MEMORY * self._seconds[width] + seconds
