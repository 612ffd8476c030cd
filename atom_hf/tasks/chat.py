"""`atom_hf.chat` and `atom_hf.stream_chat`."""

from collections.abc import Iterator, Sequence
from typing import Unpack

from atom_hf.modeling.interfaces import LanguageModel, TextTokenizer
from atom_hf.tasks.prompting import Message, as_messages
from atom_hf.tasks.responder import ReplyOptions, Responder


def chat(
    model: LanguageModel,
    tokenizer: TextTokenizer,
    messages: str | Sequence[Message],
    *,
    system: str | None = None,
    **settings: Unpack[ReplyOptions],
) -> str:
    """Returns the reply to a message, or to a list of {"role": ..., "content": ...}.

    Takes the settings of `generate_text`, with `choices` and `json_schema`. The oldest turns are
    left out when the context is full. On a CPU, earlier turns come from the prefix cache.
    """
    return "".join(stream_chat(model, tokenizer, messages, system=system, **settings))


def stream_chat(
    model: LanguageModel,
    tokenizer: TextTokenizer,
    messages: str | Sequence[Message],
    *,
    system: str | None = None,
    **settings: Unpack[ReplyOptions],
) -> Iterator[str]:
    """Yields the reply of `chat` in pieces."""
    responder = Responder(model, tokenizer, **settings)
    return responder.stream(responder.prompt(as_messages(messages, system)))
