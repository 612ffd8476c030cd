"""Turns a prompt and its settings into a `Completion`, as the checkpoint's config would have it."""

import random
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from numbers import Integral

import numpy as np
from typing_extensions import Unpack

from .completion import Completion, Detokenizer
from .errors import AtomError
from .interfaces import Decoder, Force, LanguageModel, Request, Steer, TextTokenizer
from .logits_processors import (
    apply_processors,
    build_criterion,
    build_processors,
    build_warpers,
    fields_in_force,
)
from .prompts import (
    LONGEST_TOKEN,
    SURROGATE,
    check_vocabulary,
    end_tokens,
    leading_ids,
    needs_token_healing,
    open_sequence,
)
from .sampling import Sampling, SamplingOptions, listed

SPACES = (" ", "\u0120", "\u2581")  # as plain, byte-level and SentencePiece vocabularies write one


class CompletionOptions(SamplingOptions, total=False):
    seed: int | None
    stop: str | list[str] | tuple[str, ...] | None


class Completer:
    """A model and its tokenizer, as they are now, ready for prompts from any thread."""

    def __init__(
        self, model: LanguageModel, tokenizer: TextTokenizer, quantize: str | None = None
    ) -> None:
        if quantize not in (None, "int8"):
            raise AtomError(f'quantize must be "int8" or None, not {quantize!r}.')
        check_vocabulary(model.config, tokenizer)
        self.model, self.tokenizer, self.vocab_size = model, tokenizer, len(tokenizer)
        self.context: int = model.config.max_position_embeddings
        self.end_ids = end_tokens(model, tokenizer)
        self._stored = fields_in_force(model.generation_config)
        self._leading = leading_ids(tokenizer)
        # Some decoders drop the space before the first token that they see, so they see this first.
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        self.decoder = self._open_decoder(quantize)

    def _open_decoder(self, quantize: str | None) -> Decoder:
        from .decoding import TorchDecoder

        return TorchDecoder(self.model)

    def complete(
        self,
        prompt: str | Sequence[int],
        *,
        seed: int | None = None,
        index: int = 0,
        stop: str | list[str] | tuple[str, ...] | None = None,
        steer: Steer | None = None,
        force: Force | None = None,
        logprobs: int | None = None,
        logprobs_from: int | None = None,
        notify: Callable[[Completion], None] | None = None,
        **settings: Unpack[SamplingOptions],
    ) -> Completion:
        """Checks the request, and runs nothing yet. A prompt is raw text, or token ids.

        `seed` and `index` name its random stream. `logprobs` is how many alternatives to give with
        each log-probability: those of the new tokens, and of the prompt from `logprobs_from` on.
        """
        sampling, stops = Sampling.resolve(self.model.generation_config, settings), listed(stop)
        if wrong := [text for text in stops if not (isinstance(text, str) and text)]:
            raise AtomError(f"stop must be a non-empty string or a list of them, not {wrong[0]!r}.")
        ids, healed = self._encode(prompt) if isinstance(prompt, str) else (self._ids(prompt), "")
        end, stored = len(ids) + sampling.max_new_tokens, dict(self._stored)
        for bound in ("min", "max"):  # as in `generate`, a count of new tokens outranks a length
            if settings.get(f"{bound}_new_tokens") is not None or f"{bound}_new_tokens" in stored:
                stored.pop(f"{bound}_length", None)
        if "max_length" in stored and (end := stored["max_length"]) <= len(ids):
            raise AtomError(
                f"The prompt fills the model's max_length of {end}. Pass max_new_tokens."
            )
        processors = build_processors(stored, len(ids), end, self.end_ids)
        warpers = build_warpers(stored, sampling)
        bias, end_ids = self._space_bias if healed else None, self.end_ids

        def process(dropped: list[int], window: list[int], logits: np.ndarray) -> None:
            written = len(dropped) + len(window) - len(ids)
            if bias is not None and not written:
                logits += bias[: len(logits)]
            if written < sampling.min_new_tokens:
                for token in end_ids:
                    logits[token : token + 1] = -np.inf
            if processors:
                apply_processors(processors, dropped + window, logits)
            if steer:
                steer(window, logits)
            if warpers:
                apply_processors(warpers, window, logits)

        has_hook, most = bool(steer or healed or processors or warpers), end - len(ids)
        # The decoder does only what `process` has not: after the warpers, it has only to draw.
        least = 0 if has_hook else min(sampling.min_new_tokens, most)
        rest = replace(
            Sampling() if warpers else sampling, max_new_tokens=most, min_new_tokens=least
        )
        request = Request(ids, rest, _rng(seed, index, sampling), end_ids, self.vocab_size)
        request = replace(self._scored(request, logprobs, logprobs_from), force=force)
        anchor = self._anchor if len(prompt) else []
        text = Detokenizer(self.tokenizer.backend_tokenizer, anchor, stops, healed)
        is_done = build_criterion(stored, self.tokenizer) if stop is None else None
        hook = process if has_hook else None
        return Completion(self.decoder, self.context, request, text, hook, is_done, notify)

    def _encode(self, prompt: str) -> tuple[list[int], str]:
        """The ids, and the end of the text that was left for the first new token to write."""
        if SURROGATE.search(prompt):
            raise AtomError("prompt holds half a character, or bytes that are not UTF-8.")
        # Token healing: in training a space belongs to the word after it, so the model has hardly
        # seen one alone. It is taken off the prompt, and the first new token has to start with it.
        heals = needs_token_healing(prompt, self.tokenizer) and self._space_bias is not None
        healed = " " if heals else ""
        tail = prompt[-self.context * LONGEST_TOKEN :].removesuffix(healed)
        ids = self.tokenizer.encode(tail, add_special_tokens=False, verbose=False)
        return open_sequence(ids, self._leading, self.end_ids[0]), healed

    def _ids(self, prompt: Sequence[int]) -> list[int]:
        ids = list(prompt) if isinstance(prompt, Sequence) else []
        if not (ids and all(type(token) is int and 0 <= token < self.vocab_size for token in ids)):
            raise AtomError(f"prompt must be text, or token ids from 0 to {self.vocab_size - 1}.")
        return ids

    def _scored(self, request: Request, top: int | None, start: int | None) -> Request:
        if top is None and start is None:
            return request
        length, top = len(request.prompt), top or 0
        if not (isinstance(top, int) and 0 <= top <= self.vocab_size):
            raise AtomError(f"logprobs must be from 0 to {self.vocab_size}, not {top!r}.")
        start, first = length if start is None else start, max(0, length - self.context) + 1
        if not (isinstance(start, int) and first <= start <= length):
            raise AtomError(f"logprobs_from must be from {first} to {length}, not {start!r}.")
        return replace(request, logprobs_from=start, top_logprobs=top)

    @cached_property
    def _space_bias(self) -> np.ndarray | None:
        """Rules out the tokens that start with no space. Finite, so that a hook can overrule it."""
        vocabulary = self.tokenizer.get_vocab()
        spaced = [index for token, index in vocabulary.items() if token.startswith(SPACES)]
        return np.where(np.isin(np.arange(self.vocab_size), spaced), 0, -1e3) if spaced else None


def _rng(seed: int | None, index: int, sampling: Sampling) -> random.Random:
    if seed is not None and not isinstance(seed, Integral):
        raise AtomError(f"seed must be a whole number, not {seed!r}.")
    if seed is None and sampling.temperature and (torch := sys.modules.get("torch")):
        seed = int(torch.randint(2**62, ()))  # so that `torch.manual_seed` repeats a result
    return random.Random(None if seed is None else f"{seed}/{index}")
