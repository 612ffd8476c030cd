"""What a story is asked to hold."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.prompts import SURROGATE, story_prompt
from atom_hf.stories.text import FEATURES, sentence_pattern
from atom_hf.words import word_pattern

TRAILER = "Summary:"  # which the published Atom writes after its stories
LONGEST_REQUEST = 20_000


@dataclass(frozen=True)
class Request:
    words: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    summary: str | None = None
    sentence: str | None = None

    @classmethod
    def parse(
        cls,
        words: str | Sequence[str] | None = None,
        features: str | Sequence[str] | None = None,
        summary: str | None = None,
        sentence: str | None = None,
    ) -> "Request":
        if len(f"{words}{summary}{sentence}") > LONGEST_REQUEST:
            raise AtomError(f"A request can hold at most {LONGEST_REQUEST:,} characters.")
        known = {name.lower(): name for name in FEATURES}
        named = [re.sub("[ _-]", "", name) for name in _items("features", features)]
        if unknown := [name for name in named if name.lower() not in known]:
            raise AtomError(
                f"Unknown feature {unknown[0]}. The features are {', '.join(FEATURES)}."
            )
        for name, value in (("summary", summary), ("sentence", sentence)):
            if not isinstance(value, str | None):
                raise AtomError(f"{name} must be text, not {value!r}.")
            if SURROGATE.search(value or ""):
                raise AtomError(f"{name} holds bytes that are not UTF-8.")
        sentence = " ".join((sentence or "").split()) or None
        request = cls(
            _items("words", words), tuple(known[n.lower()] for n in named), summary, sentence
        )
        for phrase in (*request.words, *filter(None, [sentence])):
            if TRAILER in phrase or not re.search(r"\w", phrase) or not phrase.isprintable():
                raise AtomError(f"A story cannot be made to hold {phrase!r}.")
        return request

    @property
    def prompt(self) -> str:
        return story_prompt(self.words, self.features, self.summary, self.sentence)

    @property
    def patterns(self) -> dict[str, re.Pattern[str]]:
        """Each phrase that must appear, and what finds it."""
        sentence = {self.sentence: sentence_pattern(self.sentence)} if self.sentence else {}
        return {word: word_pattern(word) for word in self.words} | sentence

    def missing(self, text: str) -> list[str]:
        return [phrase for phrase, pattern in self.patterns.items() if not pattern.search(text)]


def _items(name: str, given: str | Sequence[str] | None) -> tuple[str, ...]:
    listed = list(given) if isinstance(given, list | tuple) else [given or ""]
    if not all(isinstance(item, str) for item in listed):
        raise AtomError(f"{name} must be text, or a list of texts, not {given!r}.")
    items = (" ".join(part.split()) for item in listed for part in re.split("[,;]", str(item)))
    return tuple(dict.fromkeys(filter(None, items)))
