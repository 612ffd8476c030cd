"""What is known of words and names that a story model has never seen."""

import unicodedata
from collections import Counter
from functools import cache
from pathlib import Path
from typing import NamedTuple

from atom_hf.words import endings

STAND_INS, NAMES, SPELLINGS = (
    Path(__file__).with_name(f"{name}.tsv") for name in ("stand_ins", "names", "spellings")
)
ENDINGS = {"n": ("", "s"), "v": ("", "s", "ed", "ing"), "-": ("",)}  # that each class takes
SUFFIXES = ("s", "es", "ies", "d", "ed", "ied", "ing")


class Entry(NamedTuple):
    lemma: str
    ending: str  # that makes the word from its lemma
    endings: tuple[str, ...]  # that the lemma takes by the regular rules
    stand_ins: list[str]  # familiar words of the same kind, nearest first


@cache
def _table(file: Path) -> dict[str, str]:
    lines = file.read_text("utf-8").splitlines()
    return dict(line.partition("\t")[::2] for line in lines if not line.startswith("#"))


def look_up(word: str) -> Entry | None:
    """The entry for a word in lower case, which may have a regular ending."""
    stems = [word.removesuffix(suffix) for suffix in SUFFIXES if word.endswith(suffix)]
    for lemma in (
        word,
        *(form for stem in stems for form in (stem, f"{stem}e", f"{stem}y", stem[:-1])),
    ):
        if row := _table(STAND_INS).get(lemma):
            word_class, *stand_ins = row.split("\t")
            for ending in ENDINGS[word_class]:
                if endings(lemma)[ending] == word:
                    return Entry(lemma, ending, ENDINGS[word_class], stand_ins)
    return None


def is_english(word: str) -> bool:
    """Whether Debian's `wamerican` has it, in any letter case."""
    word = word.lower().replace("\u2019", "'").removesuffix("'s")
    return word in _table(SPELLINGS) or look_up(word) is not None


def plain_letters(name: str) -> str:
    """In lower case, without accents."""
    letters = unicodedata.normalize("NFKD", name.lower())
    return "".join(letter for letter in letters if not unicodedata.combining(letter))


def is_first_name(word: str) -> bool:
    return plain_letters(word) in _table(NAMES)


def gender_of(name: str) -> str:
    """Girl or boy: as most who bear it are or, if it is unknown, most names that end like it."""
    first, names = plain_letters(name).replace("-", " ").split()[0], _table(NAMES)
    if first in names:
        return names[first]
    for length in (3, 2, 1):
        if votes := Counter(
            kind for other, kind in names.items() if other.endswith(first[-length:])
        ):
            return votes.most_common(1)[0][0]
    return "girl"
