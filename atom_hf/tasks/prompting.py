"""Messages to prompt ids, in the format that a model was trained on."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from jinja2 import TemplateError

from atom_hf import prompt_formats
from atom_hf.constraints.grammar import Grammar, compile_grammar
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.interfaces import TextTokenizer
from atom_hf.modeling.prompts import INSTRUCTION, LONGEST_TOKEN, SURROGATE, story_prompt
from atom_hf.task_record import recorded_labels, recorded_schema
from atom_hf.text_encoding import ESCAPE, TextEncoder

Message = Mapping[str, Any]  # a role, a content that is text, and whatever else a template reads
ROLES = ("system", "user", "assistant", "tool")


class TooLong(AtomError):
    """A prompt leaves no room for a reply in the model's context."""


class Prompter:
    def __init__(
        self, tokenizer: TextTokenizer, end_ids: Sequence[int], context: int, raw: bool = False
    ) -> None:
        """`raw` treats any model as a base model."""
        self.tokenizer, self.end_ids, self.context = tokenizer, list(end_ids), context
        self.encoder = TextEncoder(tokenizer.backend_tokenizer, end_ids)
        bare = prompt_formats.bare_template(tokenizer)
        self.format = "raw" if raw else prompt_formats.prompt_format(tokenizer)
        self.template = bare if raw else prompt_formats.chat_template_of(tokenizer)
        self.labels = None if raw else recorded_labels(tokenizer)
        self.schema = None if raw else recorded_schema(tokenizer)
        self.is_single_turn = self.format in ("prompt", "story") or bool(self.labels or self.schema)
        # With no frame, a prompt runs straight into its reply, which may open with a space.
        self.is_frameless = self.template == bare
        separated = prompt_formats.bare_template(tokenizer, prompt_formats.SEPARATOR)
        self.strips = self.template == separated  # as a sheet's cells were stripped in training

    def ids(self, messages: Sequence[Message], room: int = 0, trusted: bool = False) -> list[int]:
        """Drops the oldest turns, whole, until `room` new tokens fit or only the last is left.

        A special token's spelling stays text. Only in a `trusted` prompt that has no frame does it
        mean the token, as it does in training, since such a prompt may bring a frame of its own.
        """
        system, turns = _split_turns(messages)
        if self.is_single_turn:
            if turns[-1][-1]["role"] != "user":
                raise AtomError("This model answers one request, so end with the user's message.")
            turns = [turns[-1][-1:]]
        escapes = not (trusted and self.is_frameless)

        def encode(first: int) -> list[int]:
            return self._encode([*system, *chain(*turns[first:])], escapes)

        def fits(ids: list[int]) -> bool:
            return len(ids) + room <= self.context

        if fits(whole := encode(0)) or not room:
            return whole
        return encode(bisect_left(range(len(turns) - 1), True, key=lambda n: fits(encode(n))))

    def grammar(
        self, choices: Iterable[str] | None = None, json_schema: Mapping[str, object] | None = None
    ) -> Grammar | None:
        """For these or, given neither, for the answers that the model was tuned on."""
        if choices is None and json_schema is None:
            choices, json_schema = self.labels, self.schema
        return compile_grammar(
            self.tokenizer, self.end_ids, choices, json_schema, leading_space=self.is_frameless
        )

    def spellings(self, replies: Sequence[str]) -> dict[str, list[list[int]]]:
        """Each reply's ids after a prompt: with and without a space, where that may come first."""
        starts = ["", " "] if self.is_frameless else [""]
        texts = {
            reply: [start + reply for start in starts if not start or start + reply not in replies]
            for reply in replies
        }
        return {
            reply: [
                part.ids
                for part in self.encoder.encode(
                    [(self.encoder.escape(text), False) for text in variants]
                )
            ]
            for reply, variants in texts.items()
        }

    def _encode(self, messages: list[Message], escapes: bool) -> list[int]:
        if self.strips:
            messages = [{**item, "content": item["content"].strip()} for item in messages]
        try:
            text = self.tokenizer.apply_chat_template(
                self.encoder.escape(messages) if escapes else messages,
                chat_template=self.template,
                add_generation_prompt=True,
                tokenize=False,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise AtomError(f"The messages do not fit the chat template: {error}") from error
        # Text past this length is sure not to fit, so it is not worth tokenising.
        text = text[: 2 * self.context * LONGEST_TOKEN]
        if ESCAPE in text:  # which needs a copy of the tokenizer, and that is slow to make
            return self.encoder.encode([(text, True)])[0].ids
        ids = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return ids or self.end_ids[:1]


def continuation_lead(tokenizer: TextTokenizer, text: str) -> str | None:
    """What goes before a text for the model to continue it. None if the model replies instead."""
    trained = prompt_formats.prompt_format(tokenizer)
    if trained == "story":
        return "" if text.startswith(INSTRUCTION) else story_prompt()
    return "" if trained == "raw" else None


def as_messages(request: str | Sequence[Message], system: str | None = None) -> Sequence[Message]:
    """A text is the user's message. `system` goes first, unless there is a system prompt."""
    messages = (
        request if isinstance(request, list | tuple) else [{"role": "user", "content": request}]
    )
    has_own = any(isinstance(item, Mapping) and item.get("role") == "system" for item in messages)
    return (
        [{"role": "system", "content": system}, *messages] if system and not has_own else messages
    )


def _split_turns(messages: Sequence[Message]) -> tuple[list[Message], list[list[Message]]]:
    """The system messages at the start, and the turns. Each user's message opens one."""
    system: list[Message] = []
    turns: list[list[Message]] = []
    for message in _checked(messages):
        if message["role"] == "system" and not turns:
            system.append(message)
        elif message["role"] == "user" or not turns:
            turns.append([message])
        else:
            turns[-1].append(message)
    if not turns:
        raise AtomError("There is no message to reply to.")
    return system, turns


def _checked(messages: Sequence[Message]) -> list[Message]:
    shape = 'a list of {"role": ..., "content": "..."}'
    if not isinstance(messages, list | tuple):
        raise AtomError(f"messages must be a string or {shape}, not {type(messages).__name__}.")
    for number, message in enumerate(messages, 1):
        if not (isinstance(message, Mapping) and isinstance(message.get("content"), str)):
            raise AtomError(f"Message {number} has no text as its content. Give {shape}.")
        if (role := message.get("role")) not in ROLES:
            raise AtomError(f"Message {number} has the role {role!r}. Use {', '.join(ROLES)}.")
        if SURROGATE.search(message["content"]):
            raise AtomError(f"Message {number} holds half a character, or is not UTF-8.")
    return [dict(message) for message in messages]
