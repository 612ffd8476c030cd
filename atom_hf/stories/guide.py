"""Steers one story's logits until it holds every phrase, on either decoder."""

import math
import random
import weakref
from typing import Any

import numpy as np

from atom_hf.modeling.errors import AtomError
from atom_hf.stories.request import TRAILER, Request
from atom_hf.stories.text import ends_cleanly

# A missing phrase's odds are multiplied by e^(START + SLOPE * tokens written). Since the push
# grows slowly, the phrase lands where the model found it least surprising.
START, SLOPE = 1.0, 0.09
UNSEEN_TOKEN = 1.5  # nats that each further token of a word is taken to cost
GAP = 8  # tokens between placed phrases, so that they make no list
TAIL = 16  # tokens that follow the last one, so that it is not tacked on
WIND_DOWN = 32  # with this few tokens left, the story stops at a sentence's end

_JOINERS: "weakref.WeakKeyDictionary[Any, np.ndarray]" = weakref.WeakKeyDictionary()


class Spellings:
    """The token ids of a request's phrases, which all its candidates share."""

    def __init__(self, request: Request, tokenizer: Any, end_ids: list[int]) -> None:
        self.request, self.tokenizer, self.end_ids = request, tokenizer, end_ids
        self.patterns = request.patterns
        self.anchor = tokenizer.encode("a", add_special_tokens=False)
        self.ids = {phrase: self._after("a", f" {phrase}") for phrase in self.patterns}
        for phrase, ids in self.ids.items():
            if not ids or request.patterns[phrase].search(self.decode(ids)) is None:
                raise AtomError(f"This model's tokenizer cannot spell {phrase!r}.")
        self.full_stop, self.trailer = self._after("a", ".")[:1], self._after("a\n", TRAILER)[:1]

    def _after(self, context: str, text: str) -> list[int]:
        before, both = (
            self.tokenizer.encode(part, add_special_tokens=False, verbose=False)
            for part in (context, context + text)
        )
        return list(both[len(before) :])

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.backend_tokenizer.decode(ids))

    def tokens_needed(self, phrases: Any) -> int:
        return sum(len(self.ids[phrase]) + GAP for phrase in phrases) + TAIL

    @property
    def joiners(self) -> np.ndarray:
        """Whether each token would run on from the word before it."""
        if len(_JOINERS.get(self.tokenizer, ())) != len(self.tokenizer):
            pairs = [[*self.anchor, token] for token in range(len(self.tokenizer))]
            start = len(self.decode(self.anchor))
            heads = [
                text[start:][:1] for text in self.tokenizer.backend_tokenizer.decode_batch(pairs)
            ]
            _JOINERS[self.tokenizer] = np.array([h.isalnum() or h in "_\ufffd" for h in heads])
        return _JOINERS[self.tokenizer]


class Guide:
    def __init__(self, spellings: Spellings, room: int, draws: random.Random) -> None:
        self.spellings, self.room, self.draws = spellings, room, draws
        self.missing = list(spellings.ids)
        self.placed: list[str] = []
        self.surprise = 0.0  # nats by which the guide overruled the model
        self._prompt_length = 0
        self._queue: list[int] = []
        self._placed_until = -TAIL

    def __call__(self, window: list[int], logits: np.ndarray) -> None:
        self._prompt_length = self._prompt_length or len(window)
        spellings, written = self.spellings, len(window) - self._prompt_length
        since, left = written - self._placed_until, self.room - written
        if not (self.missing or since < TAIL or left <= WIND_DOWN):
            return
        scale = float(logits.max())
        scale += math.log(np.exp(logits - scale).sum())  # logits - scale are log-probabilities
        text = spellings.decode(window[self._prompt_length :])
        # The last word may yet grow into another, so it does not count.
        settled = f"{text}_" if since else text
        self.missing = [p for p in self.missing if not spellings.patterns[p].search(settled)]
        if not self._queue and since > 0 and (phrase := self._next(text, written, logits - scale)):
            self.placed.append(phrase)
            self._queue = list(spellings.ids[phrase])
            self._placed_until = written + len(self._queue)
        if self._queue:
            self.surprise += scale - float(logits[self._queue[0]])
            return _force(logits, self._queue.pop(0))
        if since == 0:
            logits[spellings.joiners[: len(logits)]] = -np.inf
        if not self.missing and left <= WIND_DOWN and since > 0 and ends_cleanly(text):
            return _force(logits, spellings.end_ids[0])
        if left == 1 and spellings.full_stop:
            return _force(logits, spellings.full_stop[0])
        if self.missing or since < TAIL:
            endings = spellings.end_ids + spellings.trailer * text.endswith("\n")
            self.surprise -= math.log(max(1e-6, 1 - np.exp(logits[endings] - scale).sum()))
            logits[endings] = -np.inf

    def _next(self, text: str, written: int, scores: np.ndarray) -> str | None:
        """The phrase to begin now, if any."""
        spellings = self.spellings
        # One that the model has just written by itself needs no help.
        wanted = [phrase for phrase in self.missing if not spellings.patterns[phrase].search(text)]
        if wanted and self.room - written <= spellings.tokens_needed(wanted):
            return max(wanted, key=lambda phrase: scores[spellings.ids[phrase][0]])
        if written - self._placed_until < GAP or not text or text[-1].isspace():
            return None
        for phrase in wanted:
            first, *rest = spellings.ids[phrase]
            is_sentence = phrase == spellings.request.sentence
            if is_sentence and not ends_cleanly(text):
                continue
            unseen = UNSEEN_TOKEN * min(len(rest), 2)
            odds = math.exp(min(30, float(scores[first]) - unseen + START + SLOPE * written))
            if self.draws.random() < odds / (1 + odds):
                return phrase
        return None


def _force(logits: np.ndarray, token: int) -> None:
    logits[:] = -np.inf
    logits[token] = 0
