"""Text in, text out: tokenising, stop strings, streaming and the sliding window."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import overload

import numpy as np
import torch
from tokenizers.decoders import DecodeStream
from transformers import PreTrainedModel, PreTrainedTokenizerFast
from typing_extensions import Unpack

from .decoding import Row, choose_decoder, warp
from .errors import AtomError
from .logits_processors import (
    Processor,
    build_criterion,
    build_processors,
    build_warpers,
    fields_in_force,
)
from .prompts import (
    LONGEST_TOKEN,
    SURROGATE,
    check_vocabulary,
    leading_ids,
    needs_token_healing,
    open_sequence,
)
from .sampling import Sampling, SamplingOptions, listed

MAX_BATCH_SIZE = 64  # longer lists run in turns, which bounds the KV cache
SPACES = (" ", "\u0120", "\u2581")  # as plain, byte-level and SentencePiece vocabularies write one
Steer = Callable[[int, list[int], np.ndarray], None]  # prompt index, window, logits


class Options(SamplingOptions, total=False):
    seed: int | None
    stop: str | list[str] | tuple[str, ...] | None
    quantize: str | None
    steer: Steer | None


@overload
def generate_text(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerFast,
    prompt: str = "",
    *,
    return_full_text: bool = True,
    **settings: Unpack[Options],
) -> str: ...
@overload
def generate_text(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerFast,
    prompt: list[str],
    *,
    return_full_text: bool = True,
    **settings: Unpack[Options],
) -> list[str]: ...
def generate_text(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerFast,
    prompt: str | list[str] = "",
    *,
    return_full_text: bool = True,
    **settings: Unpack[Options],
) -> str | list[str]:
    """Returns the prompt and its continuation, or a list of them for a list of prompts.

    Settings: max_new_tokens, min_new_tokens, temperature (0 is greedy), top_k, top_p,
    repetition_penalty, seed and stop. Those left out come from the model's generation config.
    `quantize="int8"` lets the CPU engine round the weights. `steer(index, window, logits)` is
    called before each token of the prompt at that index, and may change the logits in place.
    """
    prompts = list(prompt) if isinstance(prompt, list | tuple) else [prompt]
    pieces = _generate(model, tokenizer, prompts, **settings)
    texts = [[text] if return_full_text else [] for text in prompts]
    for index, piece in pieces:
        texts[index].append(piece)
    results = ["".join(parts) for parts in texts]
    return results[0] if isinstance(prompt, str) else results


def stream_text(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerFast,
    prompt: str = "",
    **settings: Unpack[Options],
) -> Iterator[str]:
    """Yields the continuation of one prompt in pieces. Takes the settings of `generate_text`."""
    return (piece for _, piece in _generate(model, tokenizer, [prompt], **settings) if piece)


def end_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast) -> list[int]:
    ids = listed(tokenizer.eos_token_id) + listed(model.generation_config.eos_token_id)
    if not ids:
        raise AtomError("Neither the tokenizer nor the model names an end token (eos_token).")
    return list(dict.fromkeys(ids))


class _Detokenizer:
    """Incremental detokenisation, holding back partial UTF-8 and what may become a stop string."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerFast, anchor: list[int], stops: list[str], skip: str
    ) -> None:
        self.backend, self.stops = tokenizer.backend_tokenizer, stops
        self.stream = DecodeStream(anchor, skip_special_tokens=True)
        self.skip = skip  # the start of the first token, which the prompt already holds
        self.held = ""
        self.stopped = False

    def add(self, token: int) -> str:
        if piece := self.stream.step(self.backend, token) or "":
            piece, self.skip = piece.removeprefix(self.skip), ""
        text = self.held + piece
        if not self.stops:
            return text
        if found := [text.index(stop) for stop in self.stops if stop in text]:
            self.stopped, self.held = True, ""
            return text[: min(found)]
        prefixes = (n for stop in self.stops for n in range(len(stop)) if text.endswith(stop[:n]))
        safe = len(text) - max(prefixes, default=0)
        self.held = text[safe:]
        return text[:safe]


@dataclass
class _Sequence:
    row: Row
    ids: list[int]  # the prompt's and all that follow, of which the row's window is the end
    max_new_tokens: int
    text: _Detokenizer
    processors: list[Processor]
    first_token_bias: np.ndarray | None
    is_done: Callable[[list[int]], bool] | None


def _generate(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerFast,
    prompts: list[str],
    seed: int | None = None,
    stop: str | list[str] | tuple[str, ...] | None = None,
    quantize: str | None = None,
    steer: Steer | None = None,
    **settings: Unpack[SamplingOptions],
) -> Iterator[tuple[int, str]]:
    """Checks a request at once, and returns its (prompt index, piece) pairs lazily."""
    sampling = Sampling.resolve(model.generation_config, settings)
    stored = fields_in_force(model.generation_config)
    stops = listed(stop)
    _check_request(prompts, stops, seed, quantize)
    check_vocabulary(model.config, tokenizer)
    if seed is None:
        seed = int(torch.randint(2**62, ())) if sampling.temperature else 0
    for bound in ("min", "max"):  # as in `generate`, a count of new tokens outranks a total length
        if settings.get(f"{bound}_new_tokens") is not None or f"{bound}_new_tokens" in stored:
            stored.pop(f"{bound}_length", None)
    end_ids = end_tokens(model, tokenizer)
    warpers = build_warpers(stored) if sampling.temperature else []
    is_done = build_criterion(stored, tokenizer) if stop is None else None

    sequences: list[_Sequence] = []

    def process(index: int, logits: np.ndarray) -> None:
        sequence, row = sequences[index], sequences[index].row
        if sequence.first_token_bias is not None and not row.written:
            logits += sequence.first_token_bias[: len(logits)]
        if row.written < sampling.min_new_tokens:
            for end in end_ids:
                logits[end : end + 1] = -np.inf
        _apply(sequence.processors, sequence.ids, logits)
        if steer:
            steer(index, row.window, logits)
        if warpers:
            _apply([partial(warp, sampling=sampling), *warpers], row.window, logits)

    # Token healing: in training a space belongs to the word after it, so the model has hardly seen
    # one alone. It is taken off the prompt, and the first new token has to start with it.
    heals = [needs_token_healing(prompt, tokenizer) for prompt in prompts]
    space_bias = _space_bias(tokenizer) if any(heals) else None
    leading, context = leading_ids(tokenizer), model.config.max_position_embeddings
    # Some decoders drop the space before the first token that they see, so they see this first.
    anchor = tokenizer.encode("a", add_special_tokens=False)
    for index, prompt in enumerate(prompts):
        bias = space_bias if heals[index] else None
        healed = "" if bias is None else " "
        tail = prompt[-context * LONGEST_TOKEN :].removesuffix(healed)
        ids = tokenizer.encode(tail, add_special_tokens=False, verbose=False)
        ids = open_sequence(ids, leading, end_ids[0])
        end = stored.get("max_length", len(ids) + sampling.max_new_tokens)
        if end <= len(ids) and "max_length" in stored:
            raise AtomError(
                f"The prompt fills the model's max_length of {end}. Pass max_new_tokens."
            )
        processors = build_processors(stored, len(ids), end, end_ids)
        row = Row(ids[-context:], random.Random(f"{seed}/{index}"))
        if steer or sampling.min_new_tokens or healed or processors or warpers:
            row.steer = partial(process, index)
        text = _Detokenizer(tokenizer, anchor if prompt else [], stops, healed)
        sequences.append(_Sequence(row, ids, end - len(ids), text, processors, bias, is_done))
    longest = max((sequence.max_new_tokens for sequence in sequences), default=0)
    # Where `process` has warped the logits, the decoder has only to draw from them.
    rest = replace(Sampling() if warpers else sampling, max_new_tokens=longest, min_new_tokens=0)
    return _decode(model, sequences, rest, end_ids, len(tokenizer), quantize)


def _check_request(prompts: list[str], stops: list[str], seed: object, quantize: object) -> None:
    if wrong := [text for text in stops if not (isinstance(text, str) and text)]:
        raise AtomError(f"stop must be a non-empty string or a list of them, not {wrong[0]!r}.")
    if quantize not in (None, "int8"):
        raise AtomError(f'quantize must be "int8" or None, not {quantize!r}.')
    if kinds := [type(text).__name__ for text in prompts if not isinstance(text, str)]:
        raise AtomError(f"prompt must be a string, not {kinds[0]}.")
    if any(SURROGATE.search(text) for text in prompts):
        raise AtomError("prompt holds half a character, or bytes that are not UTF-8.")
    if seed is not None and not isinstance(seed, Integral):
        raise AtomError(f"seed must be a whole number, not {seed!r}.")


def _space_bias(tokenizer: PreTrainedTokenizerFast) -> np.ndarray | None:
    """Rules out the tokens that start with no space. Finite, so that `steer` can overrule it."""
    spaced = [index for token, index in tokenizer.get_vocab().items() if token.startswith(SPACES)]
    return np.where(np.isin(np.arange(len(tokenizer)), spaced), 0, -1e3) if spaced else None


def _apply(processors: list[Processor], ids: list[int], logits: np.ndarray) -> None:
    if processors:
        context, scores = torch.tensor([ids]), torch.from_numpy(logits)[None]
        for processor in processors:
            scores = processor(context, scores)
        logits[:] = scores[0].numpy()


def _decode(
    model: PreTrainedModel,
    sequences: list[_Sequence],
    sampling: Sampling,
    end_ids: list[int],
    vocabulary: int,
    quantize: str | None,
) -> Iterator[tuple[int, str]]:
    context, decode = model.config.max_position_embeddings, choose_decoder(model, quantize)
    waiting = list(range(len(sequences))) if sampling.max_new_tokens else []
    while waiting:
        batch, waiting = waiting[:MAX_BATCH_SIZE], waiting[MAX_BATCH_SIZE:]
        for index in batch:
            sequences[index].row.active = True
        for tokens in decode([sequences[index].row for index in batch], sampling, vocabulary):
            for index, token in zip(batch, tokens, strict=True):
                if token < 0:
                    raise AtomError("The model's logits are not finite: its weights are damaged.")
                sequence, ended = sequences[index], token in end_ids
                row, text = sequence.row, sequence.text
                sequence.ids.append(token)
                row.window.append(token)
                row.written += 1
                if not ended:
                    yield index, text.add(token)
                stopped = text.stopped or (sequence.is_done and sequence.is_done(sequence.ids))
                if ended or stopped or row.written == sequence.max_new_tokens:
                    row.active = False
                    yield index, text.held
                elif len(row.window) > context:
                    # Sliding window: keeping the newer half costs one prefill per half context.
                    row.active, row.window = False, row.window[-((context + 1) // 2) :]
                    waiting.append(index)
            batch = [index for index in batch if sequences[index].row.active]
