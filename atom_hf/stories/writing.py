"""`write_story`: as little help as it takes for a story to hold what was asked."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerFast

from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.generation import end_tokens, generate_text
from atom_hf.modeling.prompts import leading_ids
from atom_hf.stories.guide import Guide, Spellings
from atom_hf.stories.request import TRAILER, Request
from atom_hf.stories.text import ends_cleanly, whole_sentences

CANDIDATES = 8  # sampled in one batch
GUIDED_ROUNDS = 4
LONGEST_STORY = 1024  # tokens, unless more are asked for


@dataclass(frozen=True)
class Story:
    text: str
    seed: int
    help: str  # "none", "resampled" (an unaided candidate other than the first) or "guided"
    candidates: int  # how many were looked at
    placed: tuple[str, ...] = ()  # the phrases that the guide wrote

    def __str__(self) -> str:
        return self.text


def write_story(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerFast,
    words: str | Sequence[str] | None = None,
    features: str | Sequence[str] | None = None,
    summary: str | None = None,
    sentence: str | None = None,
    seed: int | None = None,
    **settings: Any,
) -> Story:
    """A story that holds every word and the sentence, and ends where a sentence ends.

    The model must know the Atom template. Other settings are those of `generate_text`.
    """
    request = Request.parse(words, features, summary, sentence)
    seed = random.SystemRandom().randrange(10**6) if seed is None else seed
    seed = int(seed) if isinstance(seed, Integral) else seed
    spellings = Spellings(request, tokenizer, end_tokens(model, tokenizer))
    settings = story_settings(model, tokenizer, request, settings)
    room, needed = settings["max_new_tokens"], spellings.tokens_needed(spellings.ids)
    if room < needed:
        raise AtomError(
            f"This story needs at least {needed} tokens, but max_new_tokens and the model's "
            f"context of {model.config.max_position_embeddings} leave it {room}. Ask for less."
        )
    prompts = [request.prompt] * CANDIDATES

    def passes(text: str) -> bool:
        return bool(text) and not request.missing(text)

    for index, text in enumerate(generate_text(model, tokenizer, prompts, seed=seed, **settings)):
        if ends_cleanly(text) and passes(text):
            return Story(text.strip(), seed, "resampled" if index else "none", index + 1)
    rng = random.Random(seed)
    for attempt in range(GUIDED_ROUNDS):
        guides = [Guide(spellings, room, random.Random(rng.random())) for _ in prompts]
        texts = generate_text(
            model,
            tokenizer,
            prompts,
            seed=rng.getrandbits(62),
            steer=lambda index, window, logits: guides[index](window, logits),  # noqa: B023
            **settings,
        )
        ranked = sorted(zip(guides, texts, strict=True), key=lambda pair: pair[0].surprise)
        for guide, text in ranked:
            if passes(text := whole_sentences(text)):
                return Story(text, seed, "guided", CANDIDATES * (attempt + 2), tuple(guide.placed))
    raise AtomError(
        "The model wrote no whole story for this request. Use one that was trained on the Atom "
        "template, or a lower temperature."
    )


def story_settings(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerFast,
    request: Request,
    given: dict[str, Any],
) -> dict[str, Any]:
    """Settings under which a story stays within the context and has no summary after it."""
    given = {name: value for name, value in given.items() if value is not None}
    if fixed := given.keys() & {"stop", "steer", "return_full_text"}:
        raise AtomError(f"A story sets {fixed.pop()} itself.")
    prompt = tokenizer.encode(request.prompt, add_special_tokens=False, verbose=False)
    room = model.config.max_position_embeddings - len(leading_ids(tokenizer)) - len(prompt)
    asked = given.get("max_new_tokens", LONGEST_STORY)
    if not isinstance(asked, int):
        raise AtomError(f"max_new_tokens must be a whole number, not {asked!r}.")
    fallback = {} if model.generation_config.do_sample else {"temperature": 0.7, "top_k": 50}
    own = {"max_new_tokens": max(0, min(room, asked)), "stop": TRAILER, "return_full_text": False}
    return fallback | given | own
