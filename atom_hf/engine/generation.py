"""What comes back for a request."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from atom_hf.engine.driver import Driver
from atom_hf.modeling.interfaces import Request

FinishReason = Literal["end", "length", "context", "cancelled", "error"]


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

    def result(self) -> Generation:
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
