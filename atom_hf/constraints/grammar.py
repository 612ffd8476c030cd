"""A grammar for the answers that are allowed, and its state as one sequence is decoded."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np

from atom_hf.modeling.errors import AtomError
from atom_hf.task_record import FastTokenizer, recorded_schema

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class Unfinished(AtomError):
    """The token limit came before the end of a constrained answer."""


class InvalidAnswer(AtomError):
    """An answer breaks a rule that no grammar can hold, such as which years have 29 February."""


@dataclass(frozen=True)
class Grammar:
    vocabulary: LLTokenizer
    initial: LLMatcher  # never advanced
    leading_space: bool
    choices: tuple[str, ...] = ()  # empty for JSON
    find_fault: Callable[[str], str | None] | None = None

    def start(self) -> Constraint:
        return Constraint(self)


class Constraint:
    """Of one sequence. llguidance raises nothing when it fails, so each step is checked here."""

    def __init__(self, grammar: Grammar) -> None:
        self.grammar, self.matcher = grammar, grammar.initial.deep_copy()
        self.tokens: list[int] = []

    @property
    def is_finished(self) -> bool:
        """Whether only an end token can follow."""
        return self.matcher.is_stopped()

    def mask(self, logits: np.ndarray) -> None:
        """Rules out, in place, the tokens that cannot come next."""
        bits = np.frombuffer(self.matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
        np.putmask(logits, ~allowed, -np.inf)

    def advance(self, token: int) -> None:
        self.matcher.consume_token(token)
        self._check()
        self.tokens.append(token)

    def forced(self) -> list[int]:
        """Advances over the tokens that must come next, and returns them."""
        tokens = self.matcher.compute_ff_tokens()
        self._check()
        for token in tokens:
            self.advance(token)
        return tokens

    def answer(self) -> str:
        """The whole text, checked. To be called however the sequence ended."""
        grammar, ends = self.grammar, self.grammar.vocabulary.eos_tokens
        # "12" is a whole number and "card" a whole label, but either could have gone on.
        if not (self.is_finished and self.matcher.is_accepting()):
            raise Unfinished(
                f"The token limit came before the answer's end, after {len(self.tokens)} tokens. "
                "Raise max_new_tokens, or bound the schema's strings and arrays."
            )
        text = grammar.vocabulary.decode_str([token for token in self.tokens if token not in ends])
        if grammar.leading_space and text not in grammar.choices:
            text = text.removeprefix(" ")
        if grammar.find_fault and (fault := grammar.find_fault(text)):
            raise InvalidAnswer(f"The model's answer does not fit json_schema: {fault}.")
        return text

    def _check(self) -> None:
        if self.matcher.is_error():
            raise AtomError(f"The answer's grammar failed: {_reason(self.matcher)}")


def compile_grammar(
    tokenizer: FastTokenizer,
    end_ids: Sequence[int],
    choices: Iterable[str] | None = None,
    json_schema: Mapping[str, object] | None = None,
    leading_space: bool = False,
) -> Grammar | None:
    """None if neither is given. With `leading_space`, one space may come before the answer."""
    if choices is None and json_schema is None:
        return None
    if choices is not None and json_schema is not None:
        raise AtomError("Give choices or json_schema, not both.")
    from atom_hf.constraints.vocabulary import vocabulary_of  # slow, and most requests need none

    vocabulary = vocabulary_of(tokenizer, list(end_ids))
    if choices is not None:
        return _choice_grammar(vocabulary, checked_choices(choices), leading_space)
    try:
        text = json.dumps(json_schema)
    except (TypeError, ValueError, RecursionError) as error:
        raise AtomError(f"json_schema must be a JSON Schema, as a dict: {error}.") from error
    # A tuned model has learnt its data's order of keys, which need not be the schema's.
    is_tuned = recorded_schema(tokenizer) or tokenizer.init_kwargs.get("prompt_format") == "prompt"
    return _json_grammar(vocabulary, text, leading_space, any_order=bool(is_tuned))


def checked_choices(choices: Iterable[str]) -> tuple[str, ...]:
    """Without repeats."""
    listed = [] if isinstance(choices, str) or not isinstance(choices, Iterable) else list(choices)
    if not listed:
        raise AtomError(f"choices must be a list of one or more strings, not {choices!r}.")
    for choice in listed:
        if not (choice and isinstance(choice, str)):
            raise AtomError(f"Each of the choices must be a non-empty string, not {choice!r}.")
        if choice.encode(errors="ignore").decode() != choice:
            raise AtomError(f"The choice {choice!r} holds half a character.")
    return tuple(dict.fromkeys(map(str, listed)))


@lru_cache(32)
def _choice_grammar(
    vocabulary: LLTokenizer, choices: tuple[str, ...], leading_space: bool
) -> Grammar:
    from atom_hf.constraints import lark

    matcher = _matcher(vocabulary, lark.one_of(choices), leading_space)
    if matcher.is_error():
        raise AtomError(f"These choices cannot be enforced: {_reason(matcher)}")
    return Grammar(vocabulary, matcher, leading_space, choices)


@lru_cache(32)
def _json_grammar(
    vocabulary: LLTokenizer, text: str, leading_space: bool, any_order: bool
) -> Grammar:
    from atom_hf.constraints import lark, schemas

    schema = schemas.checked_schema(text)
    matcher = _matcher(vocabulary, lark.json_in_schema_order(schema), leading_space)
    if matcher.is_error():
        raise AtomError(f"json_schema cannot be enforced: {_reason(matcher)}")
    if any_order:
        unordered = _matcher(vocabulary, lark.json_in_any_order(schema), leading_space)
        # That fails if a part, such as an optional property, allows no value at all.
        matcher = matcher if unordered.is_error() else unordered
    find_fault = partial(schemas.fault_in, validator=schemas.make_validator(schema))
    return Grammar(vocabulary, matcher, leading_space, find_fault=find_fault)


def _matcher(vocabulary: LLTokenizer, rules: str, leading_space: bool) -> LLMatcher:
    from llguidance import LLMatcher, LLParserLimits

    start = 'start: " "? answer' if leading_space else "start: answer"
    limits = LLParserLimits(verbose_errors=False)
    return LLMatcher(vocabulary, f"{start}\n{rules}\n", log_level=0, limits=limits)


def _reason(matcher: LLMatcher) -> str:
    return matcher.get_error().partition("\n")[0].rpartition("compile JSON schema: ")[2][:300]
