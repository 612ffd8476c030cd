"""Sequences that move a token at a time, for a caller that chooses the tokens itself."""

from collections.abc import Sequence
from functools import partial
from typing import Self

import numpy as np

from atom_hf.engine.scheduler import Engine
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.interfaces import Request
from atom_hf.modeling.sampling import Sampling


class Lockstep:
    """`forward` and `append` take turns. Other callers' requests share the passes."""

    def __init__(self, engine: Engine, prompts: Sequence[Sequence[int]]) -> None:
        self._engine = engine
        self._logits = np.zeros((len(prompts), engine.vocab_size), np.float32)
        greedy = Sampling(engine.context + 1, temperature=0)
        self._sequences, self._steps = {}, 1
        try:
            for row, prompt in enumerate(prompts):
                request = Request(prompt, greedy, steer=partial(_keep, self._logits[row]))
                self._sequences[row] = engine.enqueue(request, paced=True)
        except BaseException:
            self.close()
            raise

    def forward(self) -> np.ndarray:
        """[rows, vocab_size] logits for the next token, which the caller may change."""
        for sequence in self._sequences.values():
            sequence.pause_at = sequence.prompt_length + self._steps
        for sequence in self._sequences.values():
            if not sequence.generation.wait_for(self._steps):
                context = self._engine.context
                raise AtomError(f"A sequence has outgrown the model's context of {context} tokens.")
        return self._logits

    def append(self, tokens: Sequence[int | None]) -> None:
        """A token for each row. None drops a row for good."""
        assert all(len(each.generation.tokens) == self._steps for each in self._sequences.values())
        for row, sequence in list(self._sequences.items()):
            if (token := tokens[row]) is None:
                self._sequences.pop(row).generation.cancel()
            elif 0 <= token < self._engine.vocab_size:
                sequence.replace_last(int(token))
            else:
                raise AtomError(f"Token ids must be from 0 to {self._engine.vocab_size - 1}.")
        self._steps += 1

    def close(self) -> None:
        while self._sequences:
            self._sequences.popitem()[1].generation.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _keep(target: np.ndarray, ids: list[int], logits: np.ndarray) -> None:
    target[:] = logits
