"""What a story is asked to hold."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.prompts import SURROGATE, story_prompt
from atom_hf.stories.lexicon import is_first_name
from atom_hf.stories.text import FEATURES, sentence_pattern
from atom_hf.words import word_pattern

TRAILER = "Summary:"  # which the published Atom writes after its stories
GENDER = re.compile(r"(.*?)(?: ?: ?(girl|boy))?", re.IGNORECASE)
FIELDS = ("words", "features", "summary", "sentence", "names")  # that `Request.parse` takes
LONGEST_REQUEST = 20_000


@dataclass(frozen=True)
class Request:
    words: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    summary: str | None = None
    sentence: str | None = None
    names: tuple[str, ...] = ()  # those of the words that are names, the hero's first
    genders: tuple[str | None, ...] = ()  # of each name, where it was given

    @classmethod
    def parse(
        cls,
        words: str | Sequence[str] | None = None,
        features: str | Sequence[str] | None = None,
        summary: str | None = None,
        sentence: str | None = None,
        names: str | Sequence[str] | None = None,
    ) -> Request:
        """Without `names`, capitalised words are taken for names. "Robin:girl" gives a gender."""
        if len(f"{words}{summary}{sentence}{names}") > LONGEST_REQUEST:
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
        asked = _with_genders(_items("words", words))
        people = _with_genders(_items("names", names))
        if names is None:
            capitalised = _capitalised(asked)
            people = {word: kind for word, kind in asked.items() if kind or word in capitalised}
        people = {name.title() if name.islower() else name: kind for name, kind in people.items()}
        things = (word for word in asked if word.lower() not in map(str.lower, people))
        request = cls(
            words=(*people, *things),
            features=tuple(known[name.lower()] for name in named),
            summary=summary,
            sentence=sentence,
            names=tuple(people),
            genders=tuple(people.values()),
        )
        for phrase in (*request.words, *filter(None, [sentence])):
            if TRAILER in phrase or not re.search(r"\w", phrase) or not phrase.isprintable():
                raise AtomError(f"A story cannot be made to hold {phrase!r}.")
        return request

    @property
    def prompt(self) -> str:
        return story_prompt(self.words, self.features, self.summary, self.sentence)

    @property
    def in_plain_words(self) -> str:
        """For a chat model."""
        lines = ["Write a short story of about 150 words for a young child."]
        if self.names:
            people = zip(self.names, self.genders, strict=True)
            cast = (f"a {kind} named {name}" if kind else name for name, kind in people)
            lines.append(f"It is about {' and '.join(cast)}.")
        if others := self.words[len(self.names) :]:
            lines.append(f"Use each of these words: {', '.join(others)}.")
        if self.features:
            spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", ", ".join(self.features))
            lines.append(f"It should have: {spaced.lower()}.")
        if self.summary:
            lines.append(f"This is what happens: {self.summary}")
        if self.sentence:
            lines.append(f"Include this sentence: {self.sentence}")
        return " ".join(lines)

    @property
    def patterns(self) -> dict[str, re.Pattern[str]]:
        """Each phrase that must appear, and what finds it."""
        sentence = {self.sentence: sentence_pattern(self.sentence)} if self.sentence else {}
        names = {name: sentence_pattern(name) for name in self.names}  # as spelled, with no ending
        return {word: word_pattern(word) for word in self.words} | names | sentence

    def missing(self, text: str) -> list[str]:
        return [phrase for phrase, pattern in self.patterns.items() if not pattern.search(text)]


def _with_genders(items: Sequence[str]) -> dict[str, str | None]:
    matches = filter(None, map(GENDER.fullmatch, items))
    return {match[1] or match[0]: match[2] and match[2].lower() for match in matches}


def _capitalised(words: Collection[str]) -> tuple[str, ...]:
    """In a list that capitalises every word, that tells nothing, so only known names count."""
    found = tuple(word for word in words if word[0].isupper() and not word.isupper())
    return tuple(filter(is_first_name, found)) if len(found) == len(words) > 2 else found


def _items(name: str, given: str | Sequence[str] | None) -> tuple[str, ...]:
    listed = list(given) if isinstance(given, list | tuple) else [given or ""]
    if not all(isinstance(item, str) for item in listed):
        raise AtomError(f"{name} must be text, or a list of texts, not {given!r}.")
    items = (" ".join(part.split()) for item in listed for part in re.split("[,;]", str(item)))
    return tuple(dict.fromkeys(filter(None, items)))
