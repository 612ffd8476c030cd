"""One prompt's continuation as text: streaming, stop strings and the sliding window."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from .interfaces import Decoder, Generation, Request
from .locks import holding

READ_AHEAD = 256  # completions; enough to keep a batch full while its oldest one is awaited
# Takes the tokens that have slid out of the window, the window, and the logits to change.
Process = Callable[[list[int], list[int], np.ndarray], None]


class Logprob(NamedTuple):
    token: int
    logprob: float  # the model's own, before any hook, penalty or temperature
    top: list[tuple[int, float]]  # the likeliest tokens in its place


class Detokenizer:
    """Incremental detokenisation, holding back partial UTF-8 and what may become a stop string."""

    def __init__(self, backend: Tokenizer, anchor: list[int], stops: list[str], skip: str) -> None:
        self.backend, self.stops = backend, stops
        self.stream = DecodeStream(anchor, skip_special_tokens=True)
        self.skip = skip  # the start of the first token, which the prompt already holds
        self.held = ""
        self.stopped = False

    def add(self, token: int) -> str:
        if piece := self.stream.step(self.backend, token) or "":
            piece, self.skip = piece.removeprefix(self.skip), ""
        text = self.held + piece
        if not self.stops:
            return text
        if found := [text.index(stop) for stop in self.stops if stop in text]:
            self.stopped, self.held = True, ""
            return text[: min(found)]
        prefixes = (n for stop in self.stops for n in range(len(stop)) if text.endswith(stop[:n]))
        safe = len(text) - max(prefixes, default=0)
        self.held = text[safe:]
        return text[:safe]


class Completion:
    """Iterate over it for the text in pieces, or call `result`. Any thread may read or cancel it.

    `finish_reason` is set last: "end", "stop", "length", "cancelled" or "error".
    """

    def __init__(
        self,
        decoder: Decoder,
        context: int,
        request: Request,
        detokenizer: Detokenizer,
        process: Process | None,
        is_done: Callable[[list[int]], bool] | None,
        notify: "Callable[[Completion], None] | None",
    ) -> None:
        self.prompt_ids = list(request.prompt)
        self.tokens: list[int] = []
        self.pieces: list[str] = []
        self.logprobs: list[Logprob] = []
        self.cached_tokens = 0
        self.finish_reason: str | None = None
        self.error: BaseException | None = None
        # A constraint's last word: it turns the new tokens into `answer`, or raises a ValueError.
        self.validate: Callable[[list[int]], str] | None = None
        self.answer: str | None = None
        self._decoder, self._context, self._request = decoder, context, request
        self._detokenizer, self._process, self._is_done = detokenizer, process, is_done
        self._notify = notify
        self._lock = threading.RLock()
        self._generation: Generation | None = None
        self._earlier = 0  # tokens from before the window last slid

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def start(self) -> "Completion":
        """Queues it, if it is not yet queued. Its steps are run by whoever waits."""
        holding(self._lock, self._start)
        return self

    def _start(self) -> None:
        if not (self._generation or self.finish_reason):
            self._submit(self._context)

    def __iter__(self) -> Iterator[str]:
        given = 0
        with closing(self._run(by_token=True)) as progress:
            for _ in progress:
                while given < len(self.pieces):
                    yield self.pieces[given]
                    given += 1
        if self.error:
            raise self.error

    def wait(self) -> "Completion":
        """Returns once it has finished, even with an error."""
        deque(self._run(by_token=False), maxlen=0)
        return self

    def result(self) -> "Completion":
        if error := self.wait().error:
            raise error
        return self

    def cancel(self) -> None:
        holding(self._lock, self._cancel)

    def _cancel(self) -> None:
        if not self.finish_reason:
            self._finish("cancelled")

    def _run(self, by_token: bool) -> Generator[None, None, None]:
        try:
            self.start()
            while generation := self._generation:
                try:
                    for _ in generation if by_token else [generation.result()]:
                        yield
                except Exception as error:
                    if error is not generation.error:
                        raise
                self._collect(generation)  # the thread that stepped may not have come to it yet
            yield
        finally:
            self.cancel()

    def _submit(self, width: int) -> None:
        """Has the decoder go on from that many of the last tokens."""
        request, ids, written = self._request, self.prompt_ids + self.tokens, len(self.tokens)
        window, left = ids[-width:], request.sampling.max_new_tokens - written
        least = max(0, request.sampling.min_new_tokens - written)
        is_scored = request.logprobs_from is not None
        self._earlier = written
        self._generation = self._decoder.submit(
            replace(
                request,
                prompt=window,
                sampling=replace(request.sampling, max_new_tokens=left, min_new_tokens=least),
                steer=self._process and partial(self._process, ids[:-width]),
                notify=self._collect,
                logprobs_from=len(window) - self._unscored() if is_scored else None,
            )
        )
        self._collect(self._generation)

    def _unscored(self) -> int:
        scored_until = (self._request.logprobs_from or 0) + len(self.logprobs)
        return len(self.prompt_ids) + len(self.tokens) - scored_until

    def _collect(self, generation: Generation) -> None:
        if holding(self._lock, self._take_news, generation) and self._notify:
            self._notify(self)

    def _take_news(self, generation: Generation) -> bool:
        """Whether there was any."""
        if generation is not self._generation:
            return False
        reason, count = generation.finish_reason, len(self.tokens)  # first, as it is set last
        for token in generation.tokens[count - self._earlier :]:
            if self._add(token):
                reason = "stop"
                break
        if self._request.logprobs_from is not None:
            self._add_logprobs(generation)
        if not self._earlier:
            self.cached_tokens = generation.cached_tokens
        if reason == "context" and not self._request.force:
            # Sliding window: keeping the newer half costs one prefill per half context.
            self._submit((self._context + 1) // 2)
        elif reason:
            self.error = generation.error if reason == "error" else None
            self._finish("length" if reason == "context" else reason)
        return bool(reason) or len(self.tokens) > count

    def _add(self, token: int) -> bool:
        """Whether it completes a stop string."""
        self.tokens.append(token)
        if token in self._request.end_ids:
            return False
        if piece := self._detokenizer.add(token):
            self.pieces.append(piece)
        if self._is_done:
            return self._is_done(self.prompt_ids + self.tokens)
        return self._detokenizer.stopped

    def _add_logprobs(self, generation: Generation) -> None:
        ids = (self.prompt_ids + self.tokens)[self._request.logprobs_from :]
        slid = len(ids) - len(self.tokens) + self._earlier if self._earlier else 0
        columns = generation.logprobs, generation.top_ids, generation.top_logprobs
        rows = zip(*(column[len(self.logprobs) - slid :] for column in columns), strict=False)
        for token, (logprob, top_ids, top) in zip(ids[len(self.logprobs) :], rows, strict=False):
            pairs = list(zip(top_ids.tolist(), top.tolist(), strict=True))
            self.logprobs.append(Logprob(token, float(logprob), pairs))

    def _finish(self, reason: str) -> None:
        if reason in ("end", "stop", "length"):
            self.pieces += filter(None, [self._detokenizer.held])
            try:
                if self.validate:
                    self.answer, reason = self.validate(self.tokens), "end"
            except ValueError as error:
                self.error, reason = error, "length" if reason == "length" else "error"
        if self._generation:
            self._generation.cancel()
        self.finish_reason, self._generation = reason, None


def in_order(completions: Iterable[Completion]) -> Generator[Completion, None, None]:
    """Runs them together, and yields each once it has finished. Closing this cancels the rest."""
    source, started = iter(completions), deque[Completion]()
    try:
        while True:
            for completion in islice(source, READ_AHEAD - len(started)):
                started.append(completion.start())
            if not started:
                return
            yield started.popleft().wait()
    finally:
        for completion in started:
            completion.cancel()
