"""A model's replies, prompted as it was trained and kept to the answers that are allowed."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import tee
from numbers import Real
from typing import Unpack

from atom_hf.constraints.grammar import InvalidAnswer, Unfinished, checked_choices
from atom_hf.inference.completer import Completer
from atom_hf.modeling.completion import Completion, in_order
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.interfaces import LanguageModel, TextTokenizer
from atom_hf.modeling.sampling import Sampling, SamplingOptions
from atom_hf.tasks.label_search import LabelSearch
from atom_hf.tasks.prompting import Message, Prompter, TooLong

Prompt = list[int] | AtomError  # ids, or why a row has none
SAMPLING = ("temperature", "top_k", "top_p")


class ReplyOptions(SamplingOptions, total=False):
    choices: Iterable[str] | None
    json_schema: Mapping[str, object] | None
    seed: int | None
    stop: str | list[str] | tuple[str, ...] | None
    quantize: str | None


@dataclass(frozen=True)
class Reply:
    text: str | None  # None if there is an error, or the label is under the threshold
    error: AtomError | None = None  # that concerns this prompt alone
    probabilities: dict[str, float] | None = None


class Responder:
    """With choices it gives the likeliest one, unless the caller asks for sampling."""

    def __init__(
        self,
        model: LanguageModel,
        tokenizer: TextTokenizer,
        *,
        choices: Iterable[str] | None = None,
        json_schema: Mapping[str, object] | None = None,
        threshold: float | None = None,
        raw: bool = False,
        seed: int | None = None,
        stop: str | list[str] | tuple[str, ...] | None = None,
        quantize: str | None = None,
        **settings: Unpack[SamplingOptions],
    ) -> None:
        """Replies have probabilities if there is a `threshold`, which may be 0."""
        sampling = Sampling.resolve(model.generation_config, settings)
        self.completer = completer = Completer(model, tokenizer, quantize)
        self.prompter = prompter = Prompter(tokenizer, completer.end_ids, completer.context, raw)
        if choices is None and json_schema is None:
            choices, json_schema = prompter.labels, prompter.schema
        self.choices = None if choices is None else checked_choices(choices)
        self.json_schema, self.threshold = json_schema, threshold
        self.seed, self.stop, self.settings = seed, stop, settings
        self.room = max(1, min(sampling.max_new_tokens, completer.context // 2))

        asks_to_sample = sampling.temperature and any(map(settings.get, SAMPLING))
        # These are left to the grammar, which follows or refuses them.
        is_stepwise = asks_to_sample or stop or sampling.min_new_tokens or json_schema is not None
        self.search = self._search(self.choices) if self.choices and not is_stepwise else None
        if self.search and threshold is None and self.search.depth > sampling.max_new_tokens:
            self.search = None
        self.grammar = None if self.search else prompter.grammar(self.choices, json_schema)
        if threshold is not None and not (isinstance(threshold, Real) and 0 <= threshold <= 1):
            raise AtomError(f"threshold must be a probability, from 0 to 1, not {threshold!r}.")
        if threshold is not None and not self.search:
            raise AtomError(
                "Probabilities need choices, or a model that was tuned on labels, and no sampling."
            )

    def prompt(self, messages: Sequence[Message], trusted: bool = False) -> Prompt:
        try:
            ids = self.prompter.ids(messages, self.room, trusted)
        except AtomError as error:
            return error
        context = self.completer.context
        if len(ids) + (self.search.depth - 1 if self.search else 0) > context:
            return TooLong(
                f"The prompt has {len(ids):,} tokens, which leaves no room for a reply in the "
                f"model's context of {context:,}. Shorten it."
            )
        return ids

    def stream(self, prompt: Prompt) -> Iterator[str]:
        """A constrained answer comes in one piece, once it is known to be whole."""
        if isinstance(prompt, AtomError):
            raise prompt
        if not (self.search or self.grammar):
            return iter(self._complete(prompt, 0))
        (reply,) = self.replies([prompt])
        if reply.error:
            raise reply.error
        return iter([reply.text or ""])

    def replies(self, prompts: Iterable[Prompt], first: int = 0) -> Iterator[Reply]:
        """In order, and in bounded memory. Rows are numbered from `first`, for the seed."""
        prompts, ahead = tee(prompts)
        runnable = (None if isinstance(prompt, AtomError) else prompt for prompt in ahead)
        if self.search:
            results = map(self._label, self.search.run(runnable))
        else:
            completions = (self._complete(ids, index) for index, ids in enumerate(runnable, first))
            results = map(self._reply, in_order(completions))
        for prompt, reply in zip(prompts, results, strict=True):
            yield Reply(None, prompt) if isinstance(prompt, AtomError) else reply

    def _search(self, choices: Sequence[str]) -> LabelSearch:
        return LabelSearch(self.completer, self.prompter.spellings(choices), self.threshold is None)

    def _label(self, probabilities: dict[str, float]) -> Reply:
        best = max(probabilities, key=probabilities.__getitem__, default=None)
        if best is None or self.threshold is None:
            return Reply(best)
        return Reply(best if probabilities[best] >= self.threshold else None, None, probabilities)

    def _complete(self, ids: list[int] | None, index: int) -> Completion:
        """With no ids, one that is done at once, and keeps the row's place in the order."""
        if ids is None:
            return self.completer.complete(
                self.completer.end_ids[:1], max_new_tokens=0, min_new_tokens=0
            )
        return self.completer.complete(
            ids, seed=self.seed, index=index, stop=self.stop, grammar=self.grammar, **self.settings
        )

    def _reply(self, completion: Completion) -> Reply:
        if isinstance(completion.error, Unfinished | InvalidAnswer):
            return Reply(None, completion.error)
        completion.result()
        return Reply(completion.text if completion.answer is None else completion.answer)
