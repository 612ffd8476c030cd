"""Turns a plain story into an instruction example, by rule."""

import random
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from atom_hf.stories.text import SENTENCE_END, WORD, ends_cleanly, features_of, hero_of

THE_END = re.compile(r"""(?:[.!?"\u201d] |\n)the end\Z""", re.IGNORECASE)  # with no full stop
SENTENCE_SHARE = 0.25
HERO_SHARE = 0.5  # of the requests, whose first word is the hero's name
FUNCTION_WORDS = frozenset(
    """a am an as at be by do go he i if in is it me my no of on or so to up us we
    about above across after again against all almost along already also although always among
    and another any anymore anyone anything are around away back because been before behind being
    below beside between both but can cannot could day did does doing done down during each either
    else end enough even ever every everyone everything few for from get gets got had has have
    having her here hers herself him himself his how however inside instead into its itself just
    let lot lots many may maybe might mine more most much must myself named near neither never next
    nor not nothing now off once one only onto other others our out outside over own quite really
    said same say says shall she should since some someone something sometimes soon still such
    than that the their them themselves then there these they this those though through time
    together too toward towards under until upon very was went were what whatever when whenever
    where which while who whom whose why will with within without would yes yet you your
    yourself""".split()  # noqa: SIM905
)


class Annotated(NamedTuple):
    """A row for `sft`."""

    words: list[str]
    features: list[str]
    sentence: str | None
    story: str


def content_words(story: str) -> list[str]:
    """Each once, in order. A capitalised word counts only in mid-sentence, as a name."""
    found: dict[str, str] = {}
    for match in WORD.finditer(story):
        word = match[0]
        if len(word) > 2 and word.isalpha() and word.lower() not in FUNCTION_WORDS:
            before = story[max(0, match.start() - 2) : match.start()]
            if word.islower():
                found[word] = word
            elif before[:1].isalpha() and before.endswith(" "):
                found.setdefault(word.lower(), word)
    return list(found.values())


def tidied(story: str) -> str | None:
    """With no space at a line's end. None if it stops in mid-sentence."""
    story = "\n".join(map(str.rstrip, story.strip().split("\n")))
    story += "." * bool(THE_END.search(story))
    return story if ends_cleanly(story) else None


def annotate(story: str, rng: random.Random, counts: Sequence[int] = (3,)) -> list[Annotated]:
    """An example for each count of words, which are drawn evenly, if the story has that many."""
    candidates, hero, features = content_words(story), hero_of(story), features_of(story)
    ends = [match.end() for match in SENTENCE_END.finditer(story)]
    sentences = [story[start:end].strip() for start, end in pairwise(ends)]
    usable = [text for text in sentences if 3 < len(text.split()) < 25 and text.count('"') % 2 == 0]
    examples = []
    for count in (count for count in counts if count <= len(candidates)):
        words = rng.sample(candidates, count)
        if hero and rng.random() < HERO_SHARE:
            words = [hero, *(word for word in words if word != hero)][:count]
        sentence = rng.choice(usable) if usable and rng.random() < SENTENCE_SHARE else None
        examples.append(Annotated(words, features, sentence, story))
    return examples
