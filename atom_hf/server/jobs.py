"""Carries a request's progress from the scheduler's thread to the event loop.

The scheduler never waits for a client. It adds to each completion, and a reader takes whatever is
new whenever it is ready to.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass

from atom_hf.constraints.grammar import Unfinished
from atom_hf.modeling.completion import Completion, Logprob
from atom_hf.modeling.errors import AtomError
from atom_hf.server.errors import ApiError, internal_error
from atom_hf.server.model import Choice

# After its first text, a stream sends one chunk per tick. A tiny model writes a token in less time
# than HTTP takes to send one.
TICK_SECONDS = 0.025


@dataclass(frozen=True)
class Delta:
    """What one choice has gained."""

    index: int
    choice: Choice
    is_first: bool
    text: str
    logprobs: list[Logprob]
    finish_reason: str | None  # OpenAI's: "stop" or "length"


class Queue:
    """The jobs that are under way. Only `wake` may be called from outside the event loop."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.jobs: set[Job] = set()
        self._woken: deque[asyncio.Event] = deque()
        self._is_scheduled = False

    def __len__(self) -> int:
        return sum(job.unfinished for job in self.jobs)

    def admit(self, size: int, is_streamed: bool) -> Job:
        if size > self.capacity:
            raise ApiError(f"A request can have at most {self.capacity} choices in all.", "n")
        if len(self) + size > self.capacity:
            raise ApiError("The queue is full. Try again soon.", code="queue_full", status=429)
        self._loop = asyncio.get_running_loop()
        self.jobs.add(job := Job(self, size, is_streamed))
        return job

    def wake(self, event: asyncio.Event) -> None:
        """All the wake-ups of one step share a system call."""
        self._woken.append(event)
        if not self._is_scheduled:
            self._is_scheduled = True
            self._loop.call_soon_threadsafe(self._set_events)

    def _set_events(self) -> None:
        self._is_scheduled = False
        while self._woken:
            self._woken.popleft().set()


class Job:
    """The choices of one request."""

    def __init__(self, queue: Queue, size: int, is_streamed: bool) -> None:
        self.choices: list[Choice] = []
        self._queue, self._size, self._is_streamed = queue, size, is_streamed
        self._changed = asyncio.Event()
        self._tick: float | None = None

    @property
    def unfinished(self) -> int:
        """Its places in the queue. Text that only waits to be read takes none."""
        return self._size - sum(bool(each.completion.finish_reason) for each in self.choices)

    def start(self, choices: list[Choice]) -> None:
        self.choices = choices
        for choice in choices:
            choice.completion.start()

    def close(self) -> None:
        """Cancels what is left."""
        for choice in self.choices:
            choice.completion.cancel()
        self._queue.jobs.discard(self)
        self._changed.set()

    def notify(self, completion: Completion) -> None:
        if completion.finish_reason:
            self._queue.wake(self._changed)
        elif self._is_streamed and completion.pieces:
            tick = time.monotonic() // TICK_SECONDS
            if tick != self._tick:
                self._tick = tick
                self._queue.wake(self._changed)

    async def deltas(self) -> AsyncIterator[list[Delta]]:
        """Ends early if the job is closed. Unless it is streamed, a choice comes in one delta."""
        readers = [_Reader(*numbered, self._is_streamed) for numbered in enumerate(self.choices)]
        while readers:
            await self._changed.wait()
            self._changed.clear()
            if self not in self._queue.jobs:
                return
            if deltas := [delta for reader in readers if (delta := reader.read())]:
                yield deltas
            readers = [reader for reader in readers if not reader.is_done]


class _Reader:
    def __init__(self, index: int, choice: Choice, is_streamed: bool) -> None:
        self.index, self.choice, self.is_done = index, choice, False
        # As in `stream_chat`, a constrained answer is given only once it has been checked.
        self._gives_parts = is_streamed and not choice.grammar
        self._pieces = self._logprobs = 0

    def read(self) -> Delta | None:
        completion = self.choice.completion
        reason = completion.finish_reason  # read first, as it is set last
        pieces = completion.pieces[self._pieces :]
        if not (reason or (pieces and self._gives_parts)):
            return None
        logprobs, is_first = completion.logprobs[self._logprobs :], not self._pieces
        self._pieces += len(pieces)
        self._logprobs += len(logprobs)
        self.is_done = bool(reason)
        text = self._final_text("".join(pieces)) if reason else "".join(pieces)
        reason = reason and ("length" if reason == "length" else "stop")
        return Delta(self.index, self.choice, is_first, text, logprobs, reason)

    def _final_text(self, text: str) -> str:
        completion, grammar = self.choice.completion, self.choice.grammar
        if grammar and isinstance(completion.error, Unfinished):
            return "" if grammar.choices else text.removeprefix(" ")  # half a label is no label
        if grammar and isinstance(completion.error, AtomError):
            raise ApiError(str(completion.error), "response_format", "invalid_answer", 422)
        if completion.error:
            raise internal_error(completion.error)
        return text if completion.answer is None else completion.answer
