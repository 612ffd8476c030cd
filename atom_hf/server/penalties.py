"""OpenAI's changes to the logits: `logit_bias`, and its two penalties."""

import numpy as np

from atom_hf.server.errors import ApiError
from atom_hf.server.parameters import Parameters


def logit_bias(request: Parameters, vocab_size: int) -> np.ndarray | None:
    """[vocab_size]"""
    if not request.logit_bias:
        return None
    tokens = list(map(int, request.logit_bias))
    if max(tokens) >= vocab_size:
        raise ApiError(f"Token ids must be from 0 to {vocab_size - 1}.", "logit_bias")
    bias = np.zeros(vocab_size, np.float32)
    bias[tokens] = list(request.logit_bias.values())
    return bias


class Penalties:
    """A `Steer` hook for one completion. The prompt's tokens are not penalised."""

    def __init__(self, request: Parameters, bias: np.ndarray | None) -> None:
        self.written: list[int] = []  # to be set to the completion's own list, which grows
        self._frequency, self._presence = request.frequency_penalty, request.presence_penalty
        self._bias = bias

    def __call__(self, window: list[int], logits: np.ndarray) -> None:
        if self._bias is not None:
            logits += self._bias
        if self.written:
            tokens, counts = np.unique(self.written, return_counts=True)
            logits[tokens] -= self._presence + self._frequency * counts
