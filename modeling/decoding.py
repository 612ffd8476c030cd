"""Token ids in, token ids out: batched decoding with a KV cache, on any torch device."""

import random
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from .errors import AtomError
from .interfaces import Request
from .locks import holding
from .logits_processors import warp
from .sampling import Sampling

MAX_BATCH_SIZE = 64  # more requests run in turns, which bounds the KV cache
MAX_LOGIT_ROWS = 1024  # in a batch whose prompts are scored


class Forward(Protocol):
    """Forward passes over rows that each grow by any number of tokens."""

    def __call__(self, new: list[list[int]], keep: int = 1) -> Tensor: ...
    def keep_rows(self, indices: list[int]) -> None: ...


class CachedForward:
    """A `Forward` on the model's own KV cache."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._mask: Tensor | None = None
        self._past: dict[str, Cache] = {}

    @torch.inference_mode()
    def __call__(self, new: list[list[int]], keep: int = 1) -> Tensor:
        """[rows, keep, vocabulary] logits, after each row's last `keep` tokens."""
        device = self._model.device
        ids, lengths = _left_padded(new).to(device), torch.tensor([len(row) for row in new])
        mask = (torch.arange(ids.shape[1], 0, -1) <= lengths[:, None]).to(device)
        self._mask = mask if self._mask is None else torch.cat([self._mask, mask], dim=1)
        positions = (self._mask.cumsum(-1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        inputs = {"input_ids": ids, "attention_mask": self._mask, "position_ids": positions}
        output = self._model(**inputs, **self._past, use_cache=True, logits_to_keep=keep)
        name = "cache" if "cache" in output else "past_key_values"  # renamed within version 5
        self._past = {name: output[name]}
        return output.logits.float()

    def keep_rows(self, indices: list[int]) -> None:
        if self._mask is not None:
            self._mask = self._mask[indices]
            for cache in self._past.values():
                cache.batch_select_indices(torch.tensor(indices, device=self._mask.device))


class Row:
    """A request's progress: a `Generation`."""

    cached_tokens = 0

    def __init__(self, request: Request, context: int, step: Callable[[], object]) -> None:
        self.request, self._context, self._step = request, context, step
        self.ids, self.fed = list(request.prompt), 0
        self.rng = request.rng or random.Random()
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.top_ids: list[np.ndarray] = []
        self.top_logprobs: list[np.ndarray] = []
        self.ending = None if request.sampling.max_new_tokens else "length"
        self.finish_reason: str | None = None  # the ending, once its tokens are scored
        self.error: BaseException | None = None

    def __iter__(self) -> Iterator[int]:
        given = 0
        try:
            while not self.finish_reason or given < len(self.tokens):
                if given < len(self.tokens):
                    yield self.tokens[given]
                    given += 1
                else:
                    self._step()
        finally:
            self.cancel()
        if self.error:
            raise self.error

    def result(self) -> "Row":
        deque(self, maxlen=0)
        return self

    def cancel(self) -> None:
        self.finish_reason = self.finish_reason or "cancelled"

    @property
    def unscored(self) -> int:
        start = self.request.logprobs_from
        return 0 if start is None else len(self.ids) - start - len(self.logprobs)

    def append(self, token: int) -> None:
        self.ids.append(token)
        self.tokens.append(token)
        if token in self.request.end_ids:
            self.ending = "end"
        elif len(self.tokens) == self.request.sampling.max_new_tokens:
            self.ending = "length"
        elif len(self.ids) > self._context:
            self.ending = "context"

    def end_step(self) -> None:
        if self.request.force and not self.ending:
            for token in self.request.force(self.ids):
                if not self.ending:
                    self.rng.random()  # each new token has a number of its own
                    self.append(token)
        if not (self.unscored or self.finish_reason):
            self.finish_reason = self.ending
        if self.request.notify:
            self.request.notify(self)

    @contextmanager
    def failing_alone(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        if not self.finish_reason:
            self.error, self.finish_reason = error, "error"
            if self.request.notify:
                self.request.notify(self)


class TorchDecoder:
    """Runs what is queued as one batch, to its end. Whoever waits for a request runs the steps."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self._waiting: deque[Row] = deque()
        self._steps: Iterator[bool] = iter(())
        self._lock = threading.RLock()

    def submit(self, request: Request) -> Row:
        row = Row(request, self.model.config.max_position_embeddings, self.step)
        self._waiting.append(row)
        return row

    def step(self) -> bool:
        """Whether there was any work."""
        return holding(self._lock, self._step)

    @torch.inference_mode()
    def _step(self) -> bool:
        if next(self._steps, False):
            return True
        rows: list[Row] = []
        while self._waiting and len(rows) < MAX_BATCH_SIZE:
            most = max(row.unscored for row in (*rows, self._waiting[0]))
            if rows and most * (len(rows) + 1) > MAX_LOGIT_ROWS:
                break
            rows.append(self._waiting.popleft())
        self._steps = self._decode(rows) if rows else iter(())
        return next(self._steps, False)

    def open_forward(self, rows: list[Row]) -> Forward:
        return CachedForward(self.model)

    def _decode(self, rows: list[Row]) -> Iterator[bool]:
        try:
            forward = self.open_forward(rows)
            while True:
                for row in rows:
                    if not row.finish_reason:
                        with row.failing_alone():
                            row.end_step()
                yield True
                kept = [index for index, row in enumerate(rows) if not row.finish_reason]
                if not kept:
                    return
                if len(kept) < len(rows):
                    forward.keep_rows(kept)
                    rows = [rows[index] for index in kept]
                _advance(forward, rows)
        except GeneratorExit:
            raise
        except BaseException as error:  # the cache may be half written
            for row in rows:
                row.fail(error)
            if not isinstance(error, Exception):
                raise
            yield True


def _advance(forward: Forward, rows: list[Row]) -> None:
    """Feeds each row its new tokens, chooses one more, and scores them all if asked."""
    logits = forward([row.ids[row.fed :] for row in rows], 1 + max(row.unscored for row in rows))
    logits = logits[..., : rows[0].request.vocab_size]
    alike = defaultdict(list)
    for index, row in enumerate(rows):
        row.fed = len(row.ids)
        if not row.ending:
            alike[replace(row.request.sampling, max_new_tokens=0, min_new_tokens=0)].append(index)
    for sampling, indices in alike.items():
        group = [rows[index] for index in indices]
        last = logits[:, -1].clone() if len(group) == len(rows) else logits[indices, -1]
        for row, token in zip(group, _sample(_steer(last, group), group, sampling), strict=True):
            if token < 0:
                row.fail(AtomError("The model's logits are not finite: its weights are damaged."))
            elif not row.finish_reason:
                row.append(token)
    _score(logits, rows)


def _steer(logits: Tensor, rows: list[Row]) -> Tensor:
    """Changes [rows, vocabulary] logits in place. Only rows with a hook leave the device."""
    too_early = [
        (index, token)
        for index, row in enumerate(rows)
        if len(row.tokens) < row.request.sampling.min_new_tokens
        for token in row.request.end_ids
        if token < logits.shape[1]
    ]
    if too_early:
        logits[torch.tensor(too_early).unbind(1)] = -torch.inf
    if hooks := {index: row.request.steer for index, row in enumerate(rows) if row.request.steer}:
        on_host = logits[list(hooks)].cpu()
        for (index, steer), scores in zip(hooks.items(), on_host.numpy(), strict=True):
            with rows[index].failing_alone():
                steer(rows[index].ids, scores)
        logits[list(hooks)] = on_host.to(logits.device)
    return logits


def _sample(logits: Tensor, rows: list[Row], sampling: Sampling) -> list[int]:
    """A token for each row by inverse transform sampling, or -1 if its logits are not finite."""
    is_finite = logits.amax(-1).isfinite()
    windows = [row.ids if sampling.repetition_penalty != 1 else [] for row in rows]
    logits = warp(_left_padded(windows).to(logits.device), logits, sampling)
    if sampling.temperature == 0:
        return logits.argmax(-1).where(is_finite, -1).tolist()
    if logits.is_mps:  # which has no float64
        logits, is_finite = logits.cpu(), is_finite.cpu()
    cumulative = logits.softmax(-1).double().cumsum(-1)
    uniform = cumulative.new_tensor([[row.rng.random()] for row in rows])
    chosen = torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True)
    return chosen[:, 0].where(is_finite, -1).tolist()


def _score(logits: Tensor, rows: list[Row]) -> None:
    """Takes [rows, positions, vocabulary] logits that end after each row's last fed token."""
    wanted = [
        (index, position - 1 - row.fed, row.ids[position])
        for index, row in enumerate(rows)
        if not row.finish_reason
        for position in range(len(row.ids) - row.unscored, len(row.ids))
    ]
    if not wanted:
        return
    indices, positions, tokens = torch.tensor(wanted, device=logits.device).T
    scores = logits[indices, positions].log_softmax(-1)
    top = scores.topk(max(row.request.top_logprobs for row in rows))
    own = scores.gather(1, tokens[:, None])[:, 0].tolist()
    top_ids, top_logprobs = top.indices.cpu().numpy(), top.values.cpu().numpy()
    for place, (index, _, _) in enumerate(wanted):
        row = rows[index]
        row.top_ids.append(top_ids[place, : row.request.top_logprobs])
        row.top_logprobs.append(top_logprobs[place, : row.request.top_logprobs])
        row.logprobs.append(own[place])


def _left_padded(rows: Sequence[list[int]]) -> Tensor:
    # A row is padded with its own first token, which the repetition penalty counts anyway.
    width = max(map(len, rows))
    return torch.tensor([row[:1] * (width - len(row)) + row for row in rows], dtype=torch.long)
