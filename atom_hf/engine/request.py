"""What a caller asks of the engine, and what comes back."""

import random
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from atom_hf.engine.driver import Driver

FinishReason = Literal["end", "stop", "length", "context", "cancelled", "error"]


class Settings(Protocol):
    """`modeling.sampling.Sampling`, or the copy of it in a checkpoint."""

    @property
    def max_new_tokens(self) -> int: ...
    @property
    def min_new_tokens(self) -> int: ...
    @property
    def temperature(self) -> float: ...
    @property
    def top_k(self) -> int: ...
    @property
    def top_p(self) -> float: ...
    @property
    def repetition_penalty(self) -> float: ...


@dataclass(frozen=True)
class Request:
    """Hooks run on whichever thread takes the step. Their `ids` are the prompt and new tokens."""

    prompt: Sequence[int]
    sampling: Settings
    rng: random.Random | None = None  # new token n takes its n-th number; all are drawn at once
    end_ids: Collection[int] = ()  # the one that ends it is kept as its last token
    vocab_size: int | None = None  # higher ids are never chosen
    steer: Callable[[list[int], np.ndarray], None] | None = None  # edits logits before each choice
    force: Callable[[list[int]], Sequence[int]] | None = None  # at the start, and after each choice
    stop: Callable[[list[int]], bool] | None = None  # after each new token
    notify: Callable[["Generation"], None] | None = None  # after a step gave it tokens or ended it
    logprobs_from: int | None = None  # the first position to score, from 1 to len(prompt)
    top_logprobs: int = 0  # alternatives at each of those positions


class Generation:
    """A request's progress, which any thread may read.

    Log-probabilities are the model's own, before hooks, penalty and temperature.
    """

    def __init__(self, request: Request, driver: Driver, scored: int) -> None:
        self.request, self._driver = request, driver
        self.tokens: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.error: BaseException | None = None
        self.cached_tokens = 0  # of the prompt
        # The kernels write these, and the scheduler counts the rows that are final.
        top = (scored, request.top_logprobs)
        self.scores = np.zeros(scored, np.float32), np.zeros(top, np.int32), np.zeros(top, "f4")
        self.scored = 0

    @property
    def logprobs(self) -> np.ndarray:
        """[positions], of the prompt and new tokens from `request.logprobs_from`."""
        return self.scores[0][: self.scored]

    @property
    def top_ids(self) -> np.ndarray:
        """[positions, request.top_logprobs], the likeliest first."""
        return self.scores[1][: self.scored]

    @property
    def top_logprobs(self) -> np.ndarray:
        return self.scores[2][: self.scored]

    def wait_for(self, count: int) -> bool:
        """Whether it reached that many new tokens. If it failed before then, raises its error."""
        if len(self.tokens) < count:
            self._driver.run_until(lambda: len(self.tokens) >= count or bool(self.finish_reason))
            if len(self.tokens) < count and self.error:
                raise self.error
        return len(self.tokens) >= count

    def __iter__(self) -> Iterator[int]:
        """Streams the new tokens. Closing the iterator cancels the request."""
        try:
            count = 0
            while self.wait_for(count + 1):
                news = self.tokens[count:]
                count += len(news)
                yield from news
        finally:
            self.cancel()

    def result(self) -> "Generation":
        """Waits for the end."""
        try:
            self._driver.run_until(lambda: bool(self.finish_reason))
        finally:
            self.cancel()
        if self.error:
            raise self.error
        return self

    def cancel(self) -> None:
        if not self.finish_reason:
            self.finish_reason = "cancelled"
            self._driver.tidy()
