"""Text in, text out: tokenising, stop strings, streaming and the sliding window."""

import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import torch
from tokenizers.decoders import DecodeStream

from .decoding import Row, choose_decoder
from .errors import AtomError
from .prompts import HALF_CHARACTER, check_vocabulary, leading_ids, open_sequence
from .sampling import Sampling

BATCH_ROWS = 64  # longer lists run in turns, which bounds the KV cache
LONGEST_TOKEN = 128  # characters; so a huge prompt is not tokenised only to be cut


def generate_text(
    model: Any,
    tokenizer: Any,
    prompt: str | Sequence[str] = "",
    *,
    return_full_text: bool = True,
    **settings: Any,
) -> Any:
    """Returns the prompt and its continuation, or a list of them for a list of prompts.

    Settings: max_new_tokens, min_new_tokens, temperature (0 is greedy), top_k, top_p,
    repetition_penalty, seed and stop. Those left out come from the model's generation config.
    `quantize="int8"` lets the CPU engine round the weights. `steer(index, window, logits)` is
    called before each token of the prompt at that index, and may change the logits in place.
    """
    prompts: list[Any] = list(prompt) if isinstance(prompt, list | tuple) else [prompt]
    pieces = _start(model, tokenizer, prompts, **settings)
    texts = [[text] if return_full_text else [] for text in prompts]
    for index, piece in pieces:
        texts[index].append(piece)
    results = ["".join(parts) for parts in texts]
    return results[0] if isinstance(prompt, str) else results


def stream_text(model: Any, tokenizer: Any, prompt: str = "", **settings: Any) -> Iterator[str]:
    """Yields the continuation of one prompt in pieces. Takes the settings of `generate_text`."""
    return (piece for _, piece in _start(model, tokenizer, [prompt], **settings) if piece)


def end_tokens(model: Any, tokenizer: Any) -> list[int]:
    ids = _listed(tokenizer.eos_token_id) + _listed(model.generation_config.eos_token_id)
    if not ids:
        raise AtomError("Neither the tokenizer nor the model names an end token (eos_token).")
    return list(dict.fromkeys(ids))


class _Text:
    """One row's tokens as text, holding back half a character or what may become a stop string."""

    def __init__(self, tokenizer: Any, anchor: list[int], stops: Sequence[str]) -> None:
        self.backend, self.stops = tokenizer.backend_tokenizer, stops
        self.stream = DecodeStream(anchor, skip_special_tokens=True)
        self.held = ""
        self.stopped = False

    def add(self, token: int) -> str:
        text = self.held + (self.stream.step(self.backend, token) or "")
        if not self.stops:
            return text
        if found := [text.index(stop) for stop in self.stops if stop in text]:
            self.stopped, self.held = True, ""
            return text[: min(found)]
        begun = (n for stop in self.stops for n in range(len(stop)) if text.endswith(stop[:n]))
        safe = len(text) - max(begun, default=0)
        self.held = text[safe:]
        return text[:safe]


def _start(
    model: Any,
    tokenizer: Any,
    prompts: list[Any],
    seed: int | None = None,
    stop: str | Sequence[str] | None = None,
    quantize: str | None = None,
    steer: Callable[[int, list[int], np.ndarray], None] | None = None,
    **settings: Any,
) -> Iterator[tuple[int, str]]:
    """Checks a request at once, and returns its (prompt index, piece) pairs lazily."""
    stored = model.generation_config
    sampling = Sampling.resolve(stored, settings)
    stops = _listed(stored.stop_strings if stop is None else stop)
    if not all(isinstance(text, str) and text for text in stops):
        raise AtomError(f"stop must be a non-empty string or a list of them, not {stop!r}.")
    if quantize not in (None, "int8"):
        raise AtomError(f'quantize must be "int8" or None, not {quantize!r}.')
    if wrong := [type(text).__name__ for text in prompts if not isinstance(text, str)]:
        raise AtomError(f"prompt must be a string, not {wrong[0]}.")
    if any(HALF_CHARACTER.search(text) for text in prompts):
        raise AtomError("prompt holds half a character, or bytes that are not UTF-8.")
    if seed is None:
        seed = int(torch.randint(2**62, ())) if sampling.temperature else 0
    elif not isinstance(seed, Integral):
        raise AtomError(f"seed must be a whole number, not {seed!r}.")
    check_vocabulary(model.config, tokenizer)
    end_ids = end_tokens(model, tokenizer)

    def adjust(index: int, logits: np.ndarray) -> None:
        if rows[index].written < sampling.min_new_tokens:
            for end in end_ids:
                logits[end : end + 1] = -np.inf
        if steer:
            steer(index, rows[index].window, logits)

    leading, context = leading_ids(tokenizer), model.config.max_position_embeddings
    # Some decoders drop the space before the first token that they see, so they see this first.
    anchor = tokenizer.encode("a", add_special_tokens=False)
    rows: list[Row] = []
    texts = []
    for index, prompt in enumerate(prompts):
        tail = prompt[-context * LONGEST_TOKEN :]
        ids = tokenizer.encode(tail, add_special_tokens=False, verbose=False)
        window = open_sequence(ids, leading, end_ids[0])[-context:]
        steering = partial(adjust, index) if steer or sampling.min_new_tokens else None
        rows.append(Row(window, random.Random(f"{seed}/{index}"), steering))
        texts.append(_Text(tokenizer, anchor if prompt else [], stops))
    return _write(model, rows, texts, sampling, end_ids, len(tokenizer), quantize)


def _write(
    model: Any,
    rows: list[Row],
    texts: list[_Text],
    sampling: Sampling,
    end_ids: list[int],
    vocabulary: int,
    quantize: str | None,
) -> Iterator[tuple[int, str]]:
    context, decode = model.config.max_position_embeddings, choose_decoder(model, quantize)
    waiting = list(range(len(rows))) if sampling.max_new_tokens else []
    while waiting:
        batch, waiting = waiting[:BATCH_ROWS], waiting[BATCH_ROWS:]
        for index in batch:
            rows[index].active = True
        for tokens in decode([rows[index] for index in batch], sampling, vocabulary):
            for index, token in zip(batch, tokens, strict=True):
                if token < 0:
                    raise AtomError("The model's logits are not finite: its weights are damaged.")
                row, text, ended = rows[index], texts[index], token in end_ids
                row.window.append(token)
                row.written += 1
                if not ended:
                    yield index, text.add(token)
                if ended or text.stopped or row.written == sampling.max_new_tokens:
                    row.active = False
                    yield index, text.held
                elif len(row.window) > context:
                    # Starting again from the newer half costs one prefill per half context.
                    row.active, row.window = False, row.window[-((context + 1) // 2) :]
                    waiting.append(index)
            batch = [index for index in batch if rows[index].active]


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
