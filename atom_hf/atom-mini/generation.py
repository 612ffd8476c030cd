"""Text in, text out, for one prompt or many."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import Any, overload

import numpy as np
from typing_extensions import Unpack

from .completer import Completer, CompletionOptions
from .completion import Completion, in_order
from .errors import AtomError
from .interfaces import LanguageModel, TextTokenizer
from .prompts import end_tokens

__all__ = ["Options", "end_tokens", "generate_text", "plugin", "stream_text"]


class Options(CompletionOptions, total=False):
    quantize: str | None
    steer: Callable[[int, list[int], np.ndarray], None] | None  # prompt index, window, logits
    choices: Sequence[str] | None
    json_schema: Mapping[str, Any] | None


@overload
def generate_text(
    model: LanguageModel,
    tokenizer: TextTokenizer,
    prompt: str = "",
    *,
    return_full_text: bool = True,
    **settings: Unpack[Options],
) -> str: ...
@overload
def generate_text(
    model: LanguageModel,
    tokenizer: TextTokenizer,
    prompt: list[str] | tuple[str, ...],
    *,
    return_full_text: bool = True,
    **settings: Unpack[Options],
) -> list[str]: ...
@overload
def generate_text(
    model: LanguageModel,
    tokenizer: TextTokenizer,
    prompt: Iterator[str],
    *,
    return_full_text: bool = True,
    **settings: Unpack[Options],
) -> Iterator[str]: ...
def generate_text(
    model: LanguageModel,
    tokenizer: TextTokenizer,
    prompt: str | Iterable[str] = "",
    *,
    return_full_text: bool = True,
    **settings: Unpack[Options],
) -> str | Iterable[str]:
    """Returns the prompt and its continuation. A list gives a list, and an iterator an iterator.

    Settings: max_new_tokens, min_new_tokens, temperature (0 is greedy), top_k, top_p,
    repetition_penalty, seed and stop. Those left out come from the model's generation config.
    `choices` or `json_schema` constrains the continuation. `quantize="int8"` lets the CPU engine
    round the weights. `steer(index, window, logits)` is called before each token of the prompt at
    that index, and may change the logits in place.
    """
    complete = _prepare(model, tokenizer, **settings)
    if isinstance(prompt, str | bytes) or not isinstance(prompt, Iterable):
        return next(_texts(complete, [prompt], return_full_text))
    texts = _texts(complete, prompt, return_full_text)
    return texts if isinstance(prompt, Iterator) else list(texts)


def stream_text(
    model: LanguageModel, tokenizer: TextTokenizer, prompt: str = "", **settings: Unpack[Options]
) -> Iterator[str]:
    """Yields the continuation of one prompt in pieces. Takes the settings of `generate_text`."""
    return iter(_prepare(model, tokenizer, **settings)(0, prompt))


@cache
def plugin() -> ModuleType | None:
    """What the atom-hf package adds, if it is installed: the CPU engine, and constraints."""
    try:
        return import_module("atom_hf.plugin_v2")
    except ModuleNotFoundError:
        return None


def _prepare(
    model: LanguageModel,
    tokenizer: TextTokenizer,
    quantize: str | None = None,
    steer: Callable[..., None] | None = None,
    **settings: Any,
) -> Callable[[int, str], Completion]:
    installed = plugin()
    for name in ("choices", "json_schema"):
        if not installed and settings.pop(name, None) is not None:
            raise AtomError(f"{name} needs the atom-hf package: pip install atom-hf")
    completer = (installed.Completer if installed else Completer)(model, tokenizer, quantize)

    def complete(index: int, prompt: str) -> Completion:
        if not isinstance(prompt, str):
            raise AtomError(f"prompt must be a string, not {type(prompt).__name__}.")
        hook = steer and partial(steer, index)
        return completer.complete(prompt, index=index, steer=hook, **settings)

    return complete


def _texts(
    complete: Callable[[int, str], Completion], prompts: Iterable[str], with_prompt: bool
) -> Iterator[str]:
    waiting: deque[str] = deque()

    def completions() -> Iterator[Completion]:
        for index, prompt in enumerate(prompts):
            waiting.append(prompt)
            yield complete(index, prompt)

    with closing(in_order(completions())) as finished:
        for completion in finished:
            prompt, text = waiting.popleft(), completion.result().text
            if with_prompt:
                yield prompt + text
            else:
                yield text if completion.answer is None else completion.answer
