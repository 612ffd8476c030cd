"""What the text layer asks of a model, a tokenizer and a decoder. None of it needs torch."""

import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from tokenizers import Tokenizer

from .sampling import Sampling

# Both take the live list of the tokens that the model sees, which they must not change.
Steer = Callable[[list[int], np.ndarray], None]  # changes the logits in place, before each choice
Force = Callable[[list[int]], Sequence[int]]  # the tokens that must come next, fed in one pass


class LanguageModel(Protocol):
    """A transformers model, or a checkpoint that was opened without torch."""

    config: Any
    generation_config: Any
    name_or_path: str


class TextTokenizer(Protocol):
    """The part of a transformers tokenizer that generating uses."""

    backend_tokenizer: Tokenizer
    init_kwargs: dict[str, Any]
    chat_template: str | None
    eos_token: str
    eos_token_id: int

    def __len__(self) -> int: ...
    def get_vocab(self) -> dict[str, int]: ...
    def get_chat_template(self) -> str: ...
    def convert_ids_to_tokens(self, ids: list[int]) -> list[str]: ...
    def encode(
        self, text: str, *, add_special_tokens: bool = True, verbose: bool = True
    ) -> list[int]: ...
    def apply_chat_template(
        self,
        conversation: Sequence[Mapping[str, object]],
        *,
        tokenize: bool,
        add_generation_prompt: bool = False,
        chat_template: str | None = None,
    ) -> str: ...


@dataclass(frozen=True)
class Request:
    """Token ids to continue, for at most as long as the context lasts."""

    prompt: Sequence[int]
    sampling: Sampling
    rng: random.Random | None = None  # new token n takes its n-th number, on any decoder
    end_ids: Collection[int] = ()
    vocab_size: int | None = None  # an embedding may have spare rows, which are never chosen
    steer: Steer | None = None
    force: Force | None = None  # called at the start, and after each chosen token
    notify: "Callable[[Generation], None] | None" = None  # after new tokens, and at the end
    logprobs_from: int | None = None  # an index into the prompt and the new tokens, from 1
    top_logprobs: int = 0


class Generation(Protocol):
    """A request's progress. Iterating over it, or `result`, runs the decoder's steps."""

    @property
    def tokens(self) -> list[int]: ...
    @property
    def finish_reason(self) -> str | None: ...  # end, length, context, cancelled or error
    @property
    def error(self) -> BaseException | None: ...
    @property
    def cached_tokens(self) -> int: ...
    @property
    def logprobs(self) -> Sequence[float] | np.ndarray: ...
    @property
    def top_ids(self) -> Sequence[np.ndarray] | np.ndarray: ...
    @property
    def top_logprobs(self) -> Sequence[np.ndarray] | np.ndarray: ...
    def __iter__(self) -> Iterator[int]: ...
    def result(self) -> object: ...
    def cancel(self) -> None: ...


class Decoder(Protocol):
    """Token ids in, token ids out."""

    def submit(self, request: Request) -> Generation: ...
