"""Turns a plain story into an instruction example, by rule."""

import random
from itertools import pairwise
from typing import Any

from atom_hf.stories.text import SENTENCE_END, WORD, features_of

SENTENCE_SHARE = 0.25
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


def annotate(story: str, rng: random.Random, words: int = 3) -> dict[str, Any] | None:
    """A row for `sft`, with its words drawn evenly. None if the story has too few."""
    candidates = content_words(story)
    if len(candidates) < words:
        return None
    row: dict[str, Any] = {"words": rng.sample(candidates, words), "features": features_of(story)}
    ends = [match.end() for match in SENTENCE_END.finditer(story)]
    sentences = [story[start:end].strip() for start, end in pairwise(ends)]
    usable = [text for text in sentences if 3 < len(text.split()) < 25 and text.count('"') % 2 == 0]
    wanted = usable and rng.random() < SENTENCE_SHARE
    return row | {"sentence": rng.choice(usable) if wanted else None, "story": story}
