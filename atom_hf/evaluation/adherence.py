"""How well a model's stories keep to their requests, unaided and guided."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
from tqdm import tqdm

from atom_hf.data.documents import read_passages
from atom_hf.data.sources import Source
from atom_hf.evaluation.intervals import ratio_interval, share_interval
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.generation import generate_text
from atom_hf.stories.annotation import annotate
from atom_hf.stories.request import Request
from atom_hf.stories.text import WORD, ends_cleanly, features_of
from atom_hf.stories.writing import Story, story_settings, write_story

PHRASE = 4  # words


def requests_from(source: Source, seed: int) -> Iterator[Request]:
    draws = random.Random(seed)
    for passage in read_passages(source, Counter()):
        if row := annotate(passage.text, draws):
            with suppress(AtomError):  # a sentence with a control character, say
                yield Request.parse(row["words"], row["features"], None, row["sentence"])


def measure_stories(
    model: Any, tokenizer: Any, source: Source, count: int, seed: int, **settings: Any
) -> dict[str, Any]:
    requests = list(islice(requests_from(source, seed), count))
    if not requests:
        raise AtomError(f"{source.path} has no story with three content words.")
    unaided, guided = [], []
    for index, request in enumerate(tqdm(requests, unit=" stories", leave=False, disable=None)):
        own = story_settings(model, tokenizer, request, settings)
        unaided.append(generate_text(model, tokenizer, request.prompt, seed=seed + index, **own))
        try:
            story = write_story(model, tokenizer, **vars(request), seed=seed + index, **settings)
        except AtomError:
            story = Story("", seed + index, "failed", 0)
        guided.append(story)
    return {
        "stories": len(requests),
        "unaided": score_stories(requests, unaided),
        "guided": score_stories(requests, [story.text for story in guided]),
        "help": Counter(story.help for story in guided),
    }


def score_stories(requests: list[Request], texts: list[str]) -> dict[str, dict[str, Any]]:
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
        words = WORD.findall(text.lower())
        phrases = [tuple(words[at : at + PHRASE]) for at in range(len(words) - PHRASE + 1)]
        parts["repeated phrases"].append((len(phrases) - len(set(phrases)), len(phrases)))
    results = {
        name: (float(np.mean(hits)), share_interval(sum(hits), len(hits)), len(hits))
        for name, hits in outcomes.items()
    }
    for name, pairs in parts.items():
        some, out_of = np.transpose(pairs)
        share = float(some.sum() / max(1, out_of.sum()))
        results[name] = share, ratio_interval(some, out_of), len(pairs)  # type: ignore[assignment]
    keys = ("share", "interval", "stories")
    return {name: dict(zip(keys, values, strict=True)) for name, values in results.items()}
