"""Lets a tiny model write with words that it knows, and then puts the user's words in their place.

It has never seen "lantern", and would garble the text around it. It writes well about a lamp.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from atom_hf.stories.lexicon import gender_of, is_english, look_up
from atom_hf.stories.request import Request
from atom_hf.words import endings

NAMES = {
    "girl": ("Lily", "Mia", "Anna", "Sue", "Amy", "Lucy", "Sara", "Jane"),
    "boy": ("Tim", "Tom", "Ben", "Sam", "Jack", "John", "Bob", "Timmy"),
}
THINGS = ("toy", "ball", "doll", "robot", "kite")  # for a word that no dictionary has
TAKES_AN = re.compile(
    r"(?!uni[^nm]|us[eu]|ut[aeio]|uk|eu|ewe|on[ec]e?\b)[aeiou]|hour|hon[eo][rs]|heir", re.I
)


@dataclass
class StandIns:
    chosen: dict[str, str] = field(default_factory=dict)  # for each of the user's words
    originals: dict[str, str] = field(default_factory=dict)  # for each form of a stand-in

    @classmethod
    def choose(cls, request: Request, is_familiar: Callable[[str], bool]) -> StandIns:
        """A word that the model knows stays, as does one for which it knows no stand-in."""
        found = cls()
        taken = set(re.findall(r"\w+", request.prompt.lower()))
        genders = dict(zip(request.names, request.genders, strict=True))
        for word in request.words:
            options = _options(word, is_familiar)
            if word in genders:
                options = ({name: word} for name in NAMES[genders[word] or gender_of(word)])
            for forms in options:
                lower = {form.lower() for form in forms}
                stand_in = next(iter(forms))
                if is_familiar(stand_in) and not lower & (taken - set(word.lower().split())):
                    found.chosen[word], found.originals = stand_in, found.originals | forms
                    taken |= lower
                    break
        return found

    def applied_to(self, request: Request) -> Request:
        """The request that the model is given."""
        words, names = (
            tuple(self.chosen.get(word, word) for word in group)
            for group in (request.words, request.names)
        )
        summary, sentence = (
            text and _replaced(text, self.chosen) for text in (request.summary, request.sentence)
        )
        return replace(request, words=words, names=names, summary=summary, sentence=sentence)

    def restore(self, text: str) -> str:
        return _replaced(text, self.originals)


def _options(phrase: str, is_familiar: Callable[[str], bool]) -> Iterator[dict[str, str]]:
    """Each maps the forms of a stand-in to those of the phrase. The form asked for comes first."""
    if all(map(is_familiar, phrase.lower().split())):
        return
    phrase = phrase.lower() if phrase.istitle() and is_english(phrase) else phrase
    start, space, last = phrase.rpartition(" ")  # the last word of a phrase says what it is
    if entry := look_up(last.lower()):
        for lemma in [entry.lemma] * bool(start) + entry.stand_ins:
            own, its = endings(entry.lemma), endings(lemma)
            others = (end for end in entry.endings if end != entry.ending)
            yield {its[entry.ending]: phrase} | {
                its[end]: start + space + own[end] for end in others
            }
    elif not is_english(last):
        yield from ({thing: phrase, f"{thing}s": endings(phrase)["s"]} for thing in THINGS)


def _replaced(text: str, replacements: dict[str, str]) -> str:
    """Whole words, all at once. A capital stays, and "a" or "an" suits the new word."""
    if not replacements:
        return text
    capitalised = {_capital(old): _capital(new) for old, new in replacements.items()}
    replacements = capitalised | replacements
    words = "|".join(map(re.escape, sorted(replacements, key=len, reverse=True)))

    def swap(match: re.Match[str]) -> str:
        new = replacements[match["word"]]
        article = match["article"] and f"{match['article']}{'n' * bool(TAKES_AN.match(new))} "
        return f"{article or ''}{new}"

    return re.sub(rf"(?<!\w)(?:(?P<article>[Aa])n? )?(?P<word>{words})(?!\w)", swap, text)


def _capital(word: str) -> str:
    return word[0].upper() + word[1:]
