"""Which of several stories reads best: a fluent one, that does not repeat itself."""

import re
from collections.abc import Sequence

from atom_hf.stories.annotation import FUNCTION_WORDS
from atom_hf.stories.lexicon import is_english
from atom_hf.stories.text import SENTENCE_END, WORD, hero_of, repeated_share

# Each cost is in nats a token, like the surprisal that it is added to.
REPETITION = 3.0  # for a story made wholly of repeats
ECHO = 0.1  # for each content word that a sentence uses again, as in "the cat saw the cat"
SHORTNESS = 1.0  # for a story of no words, falling to nothing at FULL_LENGTH
NOT_THE_HERO, NOT_A_CHILD = 1.0, 0.3
MISSPELLING = 0.3  # for each word in lower case that no dictionary has
FULL_LENGTH = 130  # words
WORST_TOKENS, WORST_WEIGHT = 3, 0.03  # one stumble spoils a story, but hardly moves its mean


def cost(text: str, logprobs: Sequence[float], hero: str | None, is_child: bool = False) -> float:
    """Lower is better. `logprobs` are the model's own, for the story's tokens.

    The hero's name should come first and, if it `is_child`'s, go to no animal or thing.
    """
    words = WORD.findall(text)
    surprisals = sorted((-value for value in logprobs), reverse=True)
    return (
        sum(surprisals) / len(surprisals)
        + WORST_WEIGHT * sum(surprisals[:WORST_TOKENS]) / WORST_TOKENS
        + REPETITION * repeated_share(text, 3)
        + ECHO * sum(map(_echoes, SENTENCE_END.split(text)))
        + MISSPELLING
        * sum(word.isalpha() and word.islower() and not is_english(word) for word in words)
        + SHORTNESS * max(0, 1 - len(words) / FULL_LENGTH)
        + NOT_THE_HERO * bool(hero and hero_of(text) != hero)
        + NOT_A_CHILD
        * bool(is_child and re.search(rf"(?<!girl)(?<!boy) named {re.escape(hero or '')}\b", text))
    )


def _echoes(sentence: str) -> int:
    words = [word for word in WORD.findall(sentence.lower()) if word not in FUNCTION_WORDS]
    return len(words) - len(set(words))
