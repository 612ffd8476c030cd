"""A request inside the scheduler: its tokens and pages, its hooks, and when it ends."""

import random
import sys
from collections.abc import Collection
from operator import index

import numpy as np

from atom_hf.engine.driver import Driver
from atom_hf.engine.generation import FinishReason, Generation
from atom_hf.engine.kv_cache import KVCache, Match, Page
from atom_hf.engine.layout import PAGE, SEQUENCE, address, record_of
from atom_hf.engine.llama import Shape
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.interfaces import Request

NEVER = sys.maxsize // 2


class NotFiniteError(AtomError):
    def __init__(self) -> None:
        super().__init__("The model's logits are not finite: its weights are damaged.")


class Sequence:
    def __init__(self, request: Request, shape: Shape, driver: Driver) -> None:
        self.request, self.ids = request, _checked_ids(request.prompt, shape)
        sampling, start = request.sampling, len(self.ids)
        self.vocab_size = min(request.vocab_size or shape.vocab_size, shape.vocab_size)
        _check(request, start, self.vocab_size, shape)
        self.prompt_length = start
        self.max_length = min(start + sampling.max_new_tokens, shape.max_positions + 1)
        self.logprobs_from = request.logprobs_from or NEVER
        self.end_ids = {token for token in request.end_ids if 0 <= token < shape.vocab_size}
        self.has_hooks = bool(request.steer or request.force)
        self.generation = Generation(request, driver, max(0, self.max_length - self.logprobs_from))

        self.pause_at = NEVER  # a length at which it waits for its caller
        self.ending: FinishReason | None = None  # set once it has all its tokens
        self.begun = False
        self.fed = 0  # tokens whose keys and values are in its pages
        self.pages: list[Page] = []
        self._published = 0  # full pages

        # What the kernels read and write.
        self.tokens = np.zeros(self.max_length + 1, np.int32)
        self.tokens[:start] = self.ids
        self._table = np.zeros(self.max_length // PAGE + 1, np.int64)
        logprobs, top_ids, top_logprobs = self.generation.scores
        draw = (request.rng or random.Random()).random
        self._arrays: dict[str, np.ndarray] = {
            "tokens": self.tokens,
            "pages": self._table,
            "uniforms": np.array([draw() for _ in range(self.max_length - start)]),
            "end_ids": np.array(list(self.end_ids), np.int32),
            "logprobs": logprobs,
            "top_ids": top_ids,
            "top_logprobs": top_logprobs,
        }
        fields = {name: address(array) for name, array in self._arrays.items()} | {
            "prompt_length": start,
            "end_count": len(self.end_ids),
            "min_length": min(start + sampling.min_new_tokens, NEVER),
            "logprobs_from": self.logprobs_from,
            "top_count": request.top_logprobs,
            "vocab_size": self.vocab_size,
            "top_k": min(sampling.top_k, self.vocab_size),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "repetition_penalty": sampling.repetition_penalty,
        }
        self._record = record_of(SEQUENCE, fields)
        self.address = address(self._record)

    @property
    def room(self) -> int:
        """Tokens that it may choose before it has to end or pause."""
        return min(self.max_length, self.pause_at) - len(self.ids)

    @property
    def reusable(self) -> int:
        """Tokens whose logits it has no need of."""
        return min(len(self.ids), self.logprobs_from) - 1

    def begin(self) -> None:
        self.begun = True
        self._check_length()
        if self.request.force and not self.ending:
            self._force()
        self._finish_if_scored()

    def attach(self, cache: KVCache, match: Match) -> None:
        self.pages, self.fed, self._published = cache.acquire(match), match.length, len(match.pages)
        self._table[: len(self.pages)] = [page.address for page in self.pages]
        self.generation.cached_tokens = min(match.length, self.prompt_length)

    def reserve(self, cache: KVCache, positions: int) -> None:
        while len(self.pages) * PAGE < positions:
            self.pages.append(page := cache.allocate())
            self._table[len(self.pages) - 1] = page.address

    def publish(self, cache: KVCache) -> None:
        """Offers what it has computed to the sequences that follow."""
        for start in range(self._published * PAGE, self.fed, PAGE):
            number = start // PAGE
            cache.publish(self.pages, number, tuple(self.ids[start : min(start + PAGE, self.fed)]))
            self._table[number] = self.pages[number].address
        self._published = self.fed // PAGE

    def steer(self, logits: np.ndarray) -> None:
        if self.request.steer and not self.generation.finish_reason:
            try:
                self.request.steer(self.ids, logits[: self.vocab_size])
            except Exception as error:
                self.fail(error)

    def advance(self, fed: int, chosen: int) -> None:
        """Takes in a step that fed it so many tokens, and had the kernel choose so many."""
        if self.generation.finish_reason:
            return
        self.fed += fed
        length = len(self.ids)
        tokens = self.tokens[length : length + chosen].tolist()
        if failed := chosen and tokens[-1] < 0:
            tokens.pop()
        if self.logprobs_from != NEVER:
            self.generation.scored = max(0, self.fed + (not failed) - self.logprobs_from)
        if tokens:
            self._extend(tokens)
            if self.request.force and not self.ending:
                self._force()
        if failed:
            self.fail(NotFiniteError())
        elif self.ending:
            self._finish_if_scored()

    def replace_last(self, token: int) -> None:
        """While it is paused."""
        self.tokens[len(self.ids) - 1] = self.ids[-1] = self.generation.tokens[-1] = token

    def notify(self) -> None:
        if self.request.notify and self.generation.finish_reason != "cancelled":
            try:
                self.request.notify(self.generation)
            except Exception as error:
                self.fail(error)

    def fail(self, error: BaseException) -> None:
        self.ending = "error"
        if not self.generation.finish_reason:
            self.generation.error = error
            self.generation.finish_reason = "error"

    def restart(self) -> None:
        """Forgets its pages, and anything that its caller has not been shown."""
        self.pages, self.fed, self._published = [], 0, 0
        self.ids[self.prompt_length :] = self.generation.tokens
        self.tokens[: len(self.ids)] = self.ids
        if self.generation.tokens and self.ids[-1] in self.end_ids:
            self.ending = "end"
        else:
            self.ending = None
            self._check_length()
        self._finish_if_scored()

    def _extend(self, tokens: list[int]) -> None:
        self.ids += tokens
        if tokens[-1] in self.end_ids:
            self.ending = "end"
        self._check_length()
        self.generation.tokens += tokens

    def _force(self) -> None:
        assert self.request.force
        try:
            forced = [index(token) for token in self.request.force(self.ids)]
            _check_range(forced, self.vocab_size)
        except Exception as error:
            self.fail(error)
            return
        for token in forced:
            if not self.ending:
                self.tokens[len(self.ids)] = token
                self._extend([token])

    def _check_length(self) -> None:
        if len(self.ids) == self.max_length and not self.ending:
            has_all = self.max_length - self.prompt_length == self.request.sampling.max_new_tokens
            self.ending = "length" if has_all else "context"

    def _finish_if_scored(self) -> None:
        is_scored = self.generation.scored >= len(self.ids) - self.logprobs_from
        if self.ending and is_scored and not self.generation.finish_reason:
            self.generation.finish_reason = self.ending


def _checked_ids(prompt: Collection[int], shape: Shape) -> list[int]:
    if not 0 < len(prompt) <= shape.max_positions:
        raise AtomError(f"A prompt needs 1 to {shape.max_positions} tokens, not {len(prompt)}.")
    try:
        ids = list(map(index, prompt))
    except TypeError as error:
        raise AtomError(f"Token ids must be whole numbers: {error}.") from error
    _check_range(ids, shape.vocab_size)
    return ids


def _check_range(ids: list[int], vocab_size: int) -> None:
    if ids and (min(ids) < 0 or max(ids) >= vocab_size):
        raise AtomError(f"Token ids must be from 0 to {vocab_size - 1}.")


def _check(request: Request, length: int, vocab_size: int, shape: Shape) -> None:
    """The kernels check no bounds."""
    limits = {
        "max_new_tokens": (request.sampling.max_new_tokens, 0, float("inf")),
        "vocab_size": (vocab_size, 1, shape.vocab_size),
        "logprobs_from": (1 if request.logprobs_from is None else request.logprobs_from, 1, length),
        "top_logprobs": (request.top_logprobs, 0, vocab_size),
    }
    for name, (value, least, most) in limits.items():
        if not least <= value <= most:
            raise AtomError(f"{name} must be from {least} to {most}, not {value}.")
