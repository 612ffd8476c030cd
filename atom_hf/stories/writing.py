"""`write_story`: the best of many candidates that hold what was asked (best-of-n sampling)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral
from operator import itemgetter
from random import Random, SystemRandom
from typing import Any

from atom_hf.inference.completer import Completer
from atom_hf.modeling.completion import Completion, in_order
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.interfaces import LanguageModel, TextTokenizer
from atom_hf.prompt_formats import prompt_format
from atom_hf.stories import ranking
from atom_hf.stories.guide import Guide, Spellings
from atom_hf.stories.lexicon import is_first_name
from atom_hf.stories.request import FIELDS, TRAILER, Request
from atom_hf.stories.stand_ins import StandIns
from atom_hf.stories.text import ends_cleanly, whole_sentences
from atom_hf.tasks.prompting import Prompter

CANDIDATES, CHAT_CANDIDATES = 16, 4  # in a round. Chat models are ten times the size.
GUIDED_ROUNDS = 4
LONGEST_STORY = 384  # tokens, unless more are asked for
MOST_STORIES = 100
Words = str | Sequence[str] | None


@dataclass(frozen=True)
class Story:
    text: str
    seed: int
    help: str  # "none", "resampled" (an unaided candidate other than the first) or "guided"
    candidates: int  # how many were looked at
    placed: tuple[str, ...] = ()  # the phrases that the guide wrote
    stand_ins: dict[str, str] = field(default_factory=dict)  # what the model wrote in their place

    def __str__(self) -> str:
        return self.text


def write_story(
    model: LanguageModel,
    tokenizer: TextTokenizer,
    words: Words = None,
    features: Words = None,
    summary: str | None = None,
    sentence: str | None = None,
    seed: int | None = None,
    names: Words = None,
    **settings: Any,
) -> Story:
    """A story that holds every word, name and the sentence, and ends where a sentence ends.

    The model must know the Atom template, or be a chat model. Without `names`, capitalised words
    are taken for names. Other settings are those of `generate_text`.
    """
    request = Request.parse(words, features, summary, sentence, names)
    return Writer(model, tokenizer, request, settings).stories(1, seed)[0]


def write_stories(
    model: LanguageModel,
    tokenizer: TextTokenizer,
    count: int,
    *,
    seed: int | None = None,
    **settings: Any,
) -> list[Story]:
    """That many different stories. It takes the keywords of `write_story`."""
    request = Request.parse(**{name: settings.pop(name, None) for name in FIELDS})
    return Writer(model, tokenizer, request, settings).stories(count, seed)


class Writer:
    """Answers one request, as often as asked."""

    def __init__(
        self,
        model: LanguageModel,
        tokenizer: TextTokenizer,
        request: Request,
        settings: dict[str, Any],
    ) -> None:
        settings = {name: value for name, value in settings.items() if value is not None}
        if fixed := settings.keys() & {
            "stop",
            "steer",
            "return_full_text",
            "choices",
            "json_schema",
        }:
            raise AtomError(f"A story sets {fixed.pop()} itself.")
        self.completer = completer = Completer(model, tokenizer, settings.pop("quantize", None))
        self.request, is_chat = request, prompt_format(tokenizer) == "chat"

        def is_one_token(word: str) -> bool:
            return len(tokenizer.encode(f"a {word}", add_special_tokens=False)) == 2

        self.stand_ins = StandIns() if is_chat else StandIns.choose(request, is_one_token)
        self.given = self.stand_ins.applied_to(request)
        self.spellings = Spellings(self.given, tokenizer, completer.end_ids)
        if is_chat:
            prompter = Prompter(tokenizer, completer.end_ids, completer.context)
            self.prompt = prompter.ids([{"role": "user", "content": request.in_plain_words}])
        else:
            empty = completer.complete(self.given.prompt, max_new_tokens=0, min_new_tokens=0)
            self.prompt = empty.prompt_ids
        self.batch_size = CHAT_CANDIDATES if is_chat else CANDIDATES
        fallback = {} if model.generation_config.do_sample else {"temperature": 0.7, "top_k": 50}
        self.settings: dict[str, Any] = (
            fallback | settings | {"max_new_tokens": self._room(settings)}
        )

    def _room(self, settings: dict[str, Any]) -> int:
        needed, context = self.spellings.tokens_needed(self.spellings.ids), self.completer.context
        asked = settings.get("max_new_tokens", max(LONGEST_STORY, 2 * needed))
        if not isinstance(asked, int):
            raise AtomError(f"max_new_tokens must be a whole number, not {asked!r}.")
        if (room := max(0, min(asked, context - len(self.prompt)))) < needed:
            raise AtomError(
                f"This story needs at least {needed} tokens, but max_new_tokens and the model's "
                f"context of {context} leave it {room}. Ask for less."
            )
        return room

    def stories(self, count: int, seed: int | None) -> list[Story]:
        """Story n has the seed `seed + n`, with which it can be written alone."""
        if not (isinstance(count, Integral) and 1 <= count <= MOST_STORIES):
            raise AtomError(f"count must be from 1 to {MOST_STORIES}, not {count!r}.")
        seed = SystemRandom().randrange(10**6) if seed is None else seed
        if not isinstance(seed, Integral):
            raise AtomError(f"seed must be a whole number, not {seed!r}.")
        stories: list[Story] = []
        for own_seed in range(int(seed), int(seed) + count):
            stories.append(self._story(own_seed, {story.text for story in stories}))
        return stories

    def unaided(self, seed: int) -> str:
        """The first candidate, whatever it holds."""
        return self.stand_ins.restore(self._candidate(seed, 0).result().text)

    def _story(self, seed: int, written: set[str]) -> Story:
        """A round with no guide. Where that leaves little to choose from, guided ones follow."""
        passed: list[tuple[float, Story]] = []
        for attempt in range(1 + GUIDED_ROUNDS):
            passed += (item for item in self._round(seed, attempt) if item[1].text not in written)
            if passed and (attempt or len(passed) >= self.batch_size // 4):
                best = min(passed, key=itemgetter(0))[1]
                return replace(best, candidates=(attempt + 1) * self.batch_size)
        raise AtomError(
            "The model wrote no whole story for this request, or no new one. Use one that was "
            "trained for stories or for chat, and a temperature from 0.3 to 1."
        )

    def _round(self, seed: int, attempt: int) -> Iterator[tuple[float, Story]]:
        """The candidates that hold everything, each with its cost."""
        restore, hero = self.stand_ins.restore, next(iter(self.given.names), None)
        is_child = any(map(is_first_name, self.request.names[:1]))
        indices = range(attempt * self.batch_size, (attempt + 1) * self.batch_size)
        room, rngs = self.settings["max_new_tokens"], (Random(f"{seed}/{n}") for n in indices)
        guides = [Guide(self.spellings, room, rng) if attempt else None for rng in rngs]
        candidates = in_order(map(partial(self._candidate, seed), indices, guides, strict=True))
        for index, guide, candidate in zip(indices, guides, candidates, strict=True):
            text = candidate.result().text
            text = whole_sentences(text) if guide else text.strip()
            if ends_cleanly(shown := restore(text)) and not self.request.missing(shown):
                logprobs = [item.logprob for item in candidate.logprobs]
                aid = "guided" if guide else "resampled" if index else "none"
                placed = tuple(map(restore, guide.placed if guide else ()))
                story = Story(shown, seed, aid, indices.stop, placed, self.stand_ins.chosen)
                yield ranking.cost(text, logprobs, hero, is_child), story

    def _candidate(self, seed: int, index: int, guide: Guide | None = None) -> Completion:
        return self.completer.complete(
            self.prompt,
            seed=seed,
            index=index,
            stop=TRAILER,
            steer=guide,
            logprobs=0,
            **self.settings,
        )
