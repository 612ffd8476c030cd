"""What a story's text shows: its words, sentences and features."""

import re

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
# A capitalised word in mid-sentence, or one that opens a story as its subject.
NAME = re.compile(r"(?:(?<=[a-z,] )|\A(?=\w+ (?:and|was|is|had|loved?s?|liked?s?)\b))[A-Z][a-z]+")
NO_NAMES = frozenset(
    """Mom Mommy Mum Mummy Mama Dad Daddy Papa Grandma Grandpa Mr Mrs Miss Dr Little There It He She
    They Today Christmas The End""".split()  # noqa: SIM905
)


def hero_of(story: str) -> str | None:
    """The name that comes first."""
    names = set(NAME.findall(story)) - NO_NAMES
    return next((word for word in re.findall(r"\w+", story) if word in names), None)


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


def repeats(text: str, length: int) -> tuple[int, int]:
    """How many runs of that many words have occurred before in the text, and out of how many."""
    words = WORD.findall(text.lower())
    runs = [tuple(words[at : at + length]) for at in range(len(words) - length + 1)]
    return len(runs) - len(set(runs)), len(runs)


def repeated_share(text: str, length: int) -> float:
    repeated, runs = repeats(text, length)
    return repeated / max(1, runs)


def features_of(text: str) -> list[str]:
    return [name for name, detector in DETECTORS.items() if detector.search(text)]
