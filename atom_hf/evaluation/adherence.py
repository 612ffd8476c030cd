"""How well a model's stories keep to their requests, unaided and guided."""

import logging
import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from tqdm.auto import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from atom_hf.data.config import ReadingConfig
from atom_hf.data.documents import read_passages
from atom_hf.data.examples import holds_examples, read_examples
from atom_hf.data.in_memory import Data
from atom_hf.data.rows import Report
from atom_hf.data.sources import EXAMPLES, Source
from atom_hf.evaluation.inputs import evaluating, one_source
from atom_hf.evaluation.intervals import Interval, ratio_interval, share_interval
from atom_hf.modeling.errors import AtomError
from atom_hf.stories.annotation import annotate
from atom_hf.stories.lexicon import is_english
from atom_hf.stories.request import Request
from atom_hf.stories.text import WORD, ends_cleanly, features_of, repeats
from atom_hf.stories.writing import Story, Writer

logger = logging.getLogger(__name__)

PHRASE = 4  # words
KNOWN_FROM = 3  # uses in the real stories, which make a word of one that no dictionary has
DOUBLED = re.compile(r"\b(\w+) and \1\b", re.IGNORECASE)


@dataclass(frozen=True)
class Share:
    share: float
    interval: Interval | None
    stories: int


@dataclass(frozen=True)
class Adherence:
    stories: int
    unaided: dict[str, Share]  # by measure, such as "all words"
    guided: dict[str, Share]
    real: dict[str, Share]  # of the stories that the requests were made from
    help: dict[str, int]  # how many stories needed each kind


def evaluate_stories(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerFast,
    data: Data = EXAMPLES,
    *,
    stories: int = 200,
    seed: int = 0,
    **settings: Any,
) -> Adherence:
    """Makes a request of each story in the data, and answers it unaided and with `write_story`.

    `settings` takes the sampling settings, and the flags that say how to read the data.
    """
    reading = {name: settings.pop(name) for name in ReadingConfig.model_fields if name in settings}
    source = one_source(data, reading)
    made = list(islice(requests_from(source, seed), max(0, stories)))
    if not made:
        raise AtomError(f"{source.path} has no story with three content words.")
    requests, real = zip(*made, strict=True)
    unaided, guided = [], []
    with evaluating(model) as llama:
        bar = tqdm(requests, unit=" stories", leave=False, disable=None)
        for own_seed, request in enumerate(bar, seed):
            writer = Writer(llama, tokenizer, request, settings)
            unaided.append(writer.unaided(own_seed))
            try:
                guided += writer.stories(1, own_seed)
            except AtomError:
                guided.append(Story("", own_seed, "failed", 0))
    known = Counter(word for text in real for word in WORD.findall(text.lower()))
    return Adherence(
        stories=len(requests),
        unaided=score_stories(requests, unaided, known),
        guided=score_stories(requests, [story.text for story in guided], known),
        real=score_stories(requests, real, known),
        help=dict(Counter(story.help for story in guided)),
    )


def requests_from(source: Source, seed: int) -> Iterator[tuple[Request, str]]:
    """Each with the story that it was made from."""
    rng, report = random.Random(seed), Report()
    texts = (passage.text for passage in read_passages(source, report))
    if holds_examples(source):
        texts = (example.texts[-1] for example in read_examples(source, report))
    for index, text in enumerate(texts):
        if not index:
            logger.info(f"{source.path}: {report}")
        for row in annotate(text, rng):
            with suppress(AtomError):  # a sentence with a control character, say
                yield Request.parse(row.words, row.features, None, row.sentence), text


def invented_words(text: str, request: Request, known: Counter[str]) -> list[str]:
    """Those that were not requested, are not English, and are not `known` from real stories."""
    for pattern in request.patterns.values():
        text = pattern.sub("", text)
    words = re.findall(r"[^\W\d_]+(?:['\u2019][a-z]+)?", text.lower())
    return [word for word in words if known[word] < KNOWN_FROM and not is_english(word)]


def score_stories(
    requests: Sequence[Request], texts: Sequence[str], known: Counter[str]
) -> dict[str, Share]:
    outcomes = defaultdict(list)
    parts = defaultdict(list)  # (hits, out of) per story, since a story's words go together
    for request, text in zip(requests, texts, strict=True):
        missing = request.missing(text)
        used = sum(word not in missing for word in request.words)
        outcomes["all words"].append(used == len(request.words))
        parts["each word"].append((used, len(request.words)))
        if request.sentence:
            outcomes["sentence"].append(request.sentence not in missing)
        for feature in request.features:
            outcomes[feature].append(feature in features_of(text))
        outcomes["clean ending"].append(ends_cleanly(text))
        outcomes["invented words"].append(bool(invented_words(text, request, known)))
        outcomes['"X and X"'].append(bool(DOUBLED.search(text)))
        parts["repeated phrases"].append(repeats(text, PHRASE))
    results = {
        name: Share(float(np.mean(hits)), share_interval(sum(hits), len(hits)), len(hits))
        for name, hits in outcomes.items()
    }
    for name, pairs in parts.items():
        some, out_of = np.transpose(pairs)
        share = float(some.sum() / max(1, out_of.sum()))
        results[name] = Share(share, ratio_interval(some, out_of), len(pairs))
    return results
