"""Steers one story's logits until it holds every phrase, on either decoder."""

import math
import random
from collections.abc import Iterable
from weakref import WeakKeyDictionary

import numpy as np

from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.interfaces import TextTokenizer
from atom_hf.stories.annotation import FUNCTION_WORDS
from atom_hf.stories.request import TRAILER, Request
from atom_hf.stories.text import ends_cleanly, whole_sentences

# A missing phrase's odds are multiplied by e^(START + SLOPE * tokens written). Since the push
# grows slowly, the phrase lands where the model found it least surprising.
START, SLOPE = 1.0, 0.09
UNSEEN_TOKEN = 1.5  # nats that each further token of a word is taken to cost
MID_WORD = 0.2  # the chance that a word goes on, above which no phrase may cut it short
GAP = 8  # tokens between placed phrases, so that they make no list
TAIL = 16  # tokens that follow the last one, so that it is not tacked on
WIND_DOWN = 32  # with this few tokens left, the story stops at a sentence's end
# A tiny model that is asked for a word of several tokens keeps starting it and misspelling it.
STAMMER = 3.0  # nats taken off such a word's first token, unless that is a word like "to"

_JOINERS: WeakKeyDictionary[TextTokenizer, np.ndarray] = WeakKeyDictionary()


class Spellings:
    """The token ids of a request's phrases, which all its candidates share."""

    def __init__(self, request: Request, tokenizer: TextTokenizer, end_ids: list[int]) -> None:
        self.request, self.tokenizer, self.end_ids = request, tokenizer, end_ids
        self.patterns = request.patterns
        self.anchor = tokenizer.encode("a", add_special_tokens=False)
        self.ids = {phrase: self._after("a", f" {phrase}") for phrase in self.patterns}
        for phrase, ids in self.ids.items():
            if not ids or self.patterns[phrase].search(self.decode(ids)) is None:
                raise AtomError(f"This model's tokenizer cannot spell {phrase!r}.")
        starts = {ids[0] for word in request.words if len(ids := self.ids[word]) > 1}
        self.stammers = [
            i for i in starts if self.decode([i]).strip().lower() not in FUNCTION_WORDS
        ]
        self.full_stop, self.trailer = self._after("a", ".")[:1], self._after("a\n", TRAILER)[:1]

    def _after(self, context: str, text: str) -> list[int]:
        before, both = (
            self.tokenizer.encode(part, add_special_tokens=False, verbose=False)
            for part in (context, context + text)
        )
        return list(both[len(before) :])

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.backend_tokenizer.decode(ids))

    def tokens_needed(self, phrases: Iterable[str]) -> int:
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
    def __init__(self, spellings: Spellings, room: int, rng: random.Random) -> None:
        self.spellings, self.room, self.rng = spellings, room, rng
        self.missing = list(spellings.ids)
        self.placed: list[str] = []
        self._prompt_length = 0
        self._queue: list[int] = []
        self._placed_until = -TAIL

    def __call__(self, window: list[int], logits: np.ndarray) -> None:
        self._prompt_length = self._prompt_length or len(window)
        spellings, written = self.spellings, len(window) - self._prompt_length
        since, left = written - self._placed_until, self.room - written
        if not (self.missing or since < TAIL or left <= WIND_DOWN):
            logits[spellings.stammers] -= STAMMER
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
            return _force(logits, self._queue.pop(0))
        logits[spellings.stammers] -= STAMMER
        if since == 0:
            logits[spellings.joiners[: len(logits)]] = -np.inf
        if not self.missing and left <= WIND_DOWN and since >= TAIL and ends_cleanly(text):
            return _force(logits, spellings.end_ids[0])
        if left == 1 and spellings.full_stop and spellings.request.missing(whole_sentences(text)):
            return _force(logits, spellings.full_stop[0])
        if self.missing or since < TAIL:
            endings = spellings.end_ids + spellings.trailer * text.endswith("\n")
            logits[endings] = -np.inf

    def _next(self, text: str, written: int, scores: np.ndarray) -> str | None:
        """The phrase to begin now, if any."""
        spellings = self.spellings
        # One that the model has just written by itself needs no help.
        wanted = [phrase for phrase in self.missing if not spellings.patterns[phrase].search(text)]
        deadline = self.room - spellings.tokens_needed(wanted) - min(WIND_DOWN, self.room // 4)
        if written - self._placed_until < GAP or not wanted:
            return None
        is_mid_word = text[-1:].isalpha() and np.exp(scores[spellings.joiners]).sum() > MID_WORD
        if is_mid_word and written < deadline + GAP:
            return None
        if written >= deadline:
            return max(wanted, key=lambda phrase: scores[spellings.ids[phrase][0]])
        if not text or text[-1].isspace():
            return None
        for phrase in wanted:
            first, *rest = spellings.ids[phrase]
            is_sentence = phrase == spellings.request.sentence
            if is_sentence and not ends_cleanly(text):
                continue
            unseen = UNSEEN_TOKEN * min(len(rest), 2)
            odds = math.exp(min(30, float(scores[first]) - unseen + START + SLOPE * written))
            if self.rng.random() < odds / (1 + odds):
                return phrase
        return None


def _force(logits: np.ndarray, token: int) -> None:
    logits[:] = -np.inf
    logits[token] = 0
