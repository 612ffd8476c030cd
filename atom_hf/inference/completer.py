"""The text layer with what only the installed package has: the engine, and grammars."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from atom_hf.constraints.grammar import Grammar, compile_grammar
from atom_hf.inference.decoders import SharedDecoder, choose_decoder
from atom_hf.modeling import completer
from atom_hf.modeling.completion import Completion
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.interfaces import Steer
from atom_hf.modeling.prompts import needs_token_healing


class Completer(completer.Completer):
    decoder: SharedDecoder

    def _open_decoder(self, quantize: str | None) -> SharedDecoder:
        return choose_decoder(self.model, quantize)

    def in_background(self) -> AbstractContextManager[None]:
        """Inside this, a thread runs whatever is started, though nobody waits for it."""
        return self.decoder.in_background()

    def complete(
        self,
        prompt: str | Sequence[int],
        *,
        grammar: Grammar | None = None,
        choices: Iterable[str] | None = None,
        json_schema: Mapping[str, object] | None = None,
        **options: Any,
    ) -> Completion:
        """Also takes a constraint, under which `answer` is the checked text."""
        if not grammar and (choices is not None or json_schema is not None):
            spaced = isinstance(prompt, str) and (
                bool(prompt[-1:].strip()) or needs_token_healing(prompt, self.tokenizer)
            )
            grammar = compile_grammar(self.tokenizer, self.end_ids, choices, json_schema, spaced)
        if not grammar:
            return super().complete(prompt, **options)
        # These, and the checkpoint's own rules, could each rule out all that the grammar allows.
        if clashes := [name for name in ("stop", "min_new_tokens", "force") if options.get(name)]:
            raise AtomError(f"{clashes[0]} cannot be combined with choices or json_schema.")
        unruled = copy.copy(self)
        unruled._stored = {}
        hooks = _GrammarHooks(grammar, self.end_ids[0], options.get("steer"))
        own: dict[str, Any] = {"min_new_tokens": 0, "steer": hooks.steer, "force": hooks.force}
        completion = unruled.complete(prompt, **options | own)
        completion.validate = hooks.answer
        return completion


class _GrammarHooks:
    def __init__(self, grammar: Grammar, end_id: int, steer: Steer | None) -> None:
        self._constraint, self._end_id, self._steer = grammar.start(), end_id, steer
        self._has_begun = False

    def steer(self, window: list[int], logits: np.ndarray) -> None:
        if self._steer:
            self._steer(window, logits)
        self._constraint.mask(logits)

    def force(self, window: list[int]) -> list[int]:
        constraint = self._constraint
        if self._has_begun:
            constraint.advance(window[-1])
        self._has_begun = True
        forced = [] if constraint.is_finished else constraint.forced()
        return [*forced, self._end_id] if constraint.is_finished else forced

    def answer(self, tokens: list[int]) -> str:
        constraint = self._constraint
        if tokens[: len(constraint.tokens)] != constraint.tokens:  # the limit cut forced tokens
            constraint = constraint.grammar.start()
        for token in tokens[len(constraint.tokens) :]:
            if not constraint.is_finished:
                constraint.advance(token)
        return constraint.answer()
