"""Finds an English word in a text, with any regular ending."""

import re
from functools import lru_cache


def endings(word: str) -> dict[str, str]:
    """A word in lower case with each regular ending: "", "s", "ed" and "ing"."""
    if re.search("[^aeiou]y$", word):
        return {"": word, "s": f"{word[:-1]}ies", "ed": f"{word[:-1]}ied", "ing": f"{word}ing"}
    # One syllable that ends in a vowel and a consonant doubles it.
    is_doubled = re.fullmatch("[^aeiou]*[aeiou][^aeiouwxy]", word)
    stem = word + word[-1] if is_doubled else word.removesuffix("e")
    plural = word + ("es" if re.search("([sxz]|[cs]h)$", word) else "s")
    continuous = (word if re.search("[eo]e$", word) else stem) + "ing"
    return {"": word, "s": plural, "ed": f"{stem}ed", "ing": continuous}


def inflections(word: str) -> set[str]:
    """The word with its regular endings. "Hat" gives no "hated", and "see" no "seed"."""
    word = word.lower()
    if len(word) < 3:
        return {word}
    forms = endings(word)
    if re.search("[eo]e$", word):
        del forms["ed"]
    may_double = re.search("[^aeiou][aeiou][^aeiouwxy]$", word)  # by its stress, as "admit" does
    doubled = {word + word[-1] + ending for ending in ("ed", "ing") if may_double}
    return {*forms.values(), *doubled}


@lru_cache(2**14)
def word_pattern(word: str) -> re.Pattern[str]:
    forms = "|".join(map(re.escape, sorted(inflections(word) | {word})))
    return re.compile(rf"(?<!\w)(?:{forms})(?!\w|['\u2019]t\b)", re.IGNORECASE)
