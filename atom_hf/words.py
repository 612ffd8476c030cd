"""Finds an English word in a text, with any regular ending."""

import re
from functools import lru_cache


def inflections(word: str) -> set[str]:
    """The word with its regular endings: -s, -ed and -ing. "Hat" gives no "hated"."""
    word = word.lower()
    if len(word) < 3:
        return {word}
    if re.search("[^aeiou]y$", word):
        return {word, f"{word[:-1]}ies", f"{word[:-1]}ied", f"{word}ing"}
    forms = {word, word + ("es" if re.search("([sxz]|[cs]h)$", word) else "s")}
    if re.search("[eo]e$", word):
        return forms | {f"{word}ing"}
    stems = [word.removesuffix("e")]
    if re.search("(^|[^aeiou])[aeiou][^aeiouwxy]$", word):
        stems = [word + word[-1]] + stems * (len(re.findall("[aeiouy]+", word)) > 1)
    return forms | {stem + ending for stem in stems for ending in ("ed", "ing")}


@lru_cache(2**14)
def word_pattern(word: str) -> re.Pattern[str]:
    forms = "|".join(map(re.escape, sorted(inflections(word) | {word})))
    return re.compile(rf"(?<!\w)(?:{forms})(?!\w|['\u2019]t\b)", re.IGNORECASE)
