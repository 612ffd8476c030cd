"""What a story's text shows: its words, sentences and features."""

import re
from functools import lru_cache

FEATURES = ("BadEnding", "Conflict", "Dialogue", "Foreshadowing", "MoralValue", "Twist")
# The features that a rule can see. A moral counts only where the story spells it out.
DETECTORS = {
    "Dialogue": re.compile(r'["\u201c][^"\u201c\u201d\n]{1,500}[,.!?]["\u201d]'),
    "MoralValue": re.compile(
        r"\bmoral of (the|this) story|"
        r"\blearn(ed|t) (that|an? (\w+ )?lesson|(his|her|their) lesson)",
        re.IGNORECASE,
    ),
}
SENTENCE_END = re.compile(r"""(?<!\bMr)(?<!\bMrs)(?<!\bDr)[.!?]["'\u201d\u2019]?(?=\s|\Z)""")
WORD = re.compile(r"[^\W\d_]+(?:['\u2019-][^\W\d_]+)*")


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


def sentence_pattern(sentence: str) -> re.Pattern[str]:
    words = r"\s+".join(map(re.escape, sentence.split()))
    return re.compile(rf"(?!\B\w){words}(?<!\w(?=\w))")  # neither end lies inside a word


def whole_sentences(text: str) -> str:
    """The text up to the end of its last sentence that leaves no quotation open."""
    for end in reversed([match.end() for match in SENTENCE_END.finditer(text)]):
        if not _is_quoting(text[:end]):
            return text[:end].strip()
    return ""


def ends_cleanly(text: str) -> bool:
    return bool(text.strip()) and whole_sentences(text) == text.strip()


def _is_quoting(text: str) -> bool:
    return len(re.findall('["\u201c\u201d]', text.rpartition("\n")[2])) % 2 == 1


def features_of(text: str) -> list[str]:
    return [name for name, detector in DETECTORS.items() if detector.search(text)]
