"""Messages to prompt ids, in the format that a model was trained on."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from atom_hf import prompt_formats
from atom_hf.constraints.grammar import Grammar, compile_grammar
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.prompts import LONGEST_TOKEN, SURROGATE
from atom_hf.task_record import recorded_labels, recorded_schema
from atom_hf.text_encoding import TextEncoder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

Message = Mapping[str, Any]  # a role, a content that is text, and whatever else a template reads
ROLES = ("system", "user", "assistant", "tool")


class TooLong(AtomError):
    """A prompt leaves no room for a reply in the model's context."""


class Prompter:
    def __init__(
        self, tokenizer: "PreTrainedTokenizerFast", end_ids: Sequence[int], context: int
    ) -> None:
        self.tokenizer, self.end_ids, self.context = tokenizer, list(end_ids), context
        self.encoder = TextEncoder(tokenizer.backend_tokenizer, end_ids)
        self.format = prompt_formats.prompt_format(tokenizer)
        self.template = prompt_formats.chat_template_of(tokenizer)
        self.labels, self.schema = recorded_labels(tokenizer), recorded_schema(tokenizer)
        self.is_single_turn = self.format in ("prompt", "story") or bool(self.labels or self.schema)
        # With no frame, a prompt runs straight into its reply, which may open with a space.
        self.is_frameless = self.template == prompt_formats.bare_template(tokenizer)
        separated = prompt_formats.bare_template(tokenizer, prompt_formats.SEPARATOR)
        self.strips = self.template == separated  # as a sheet's cells were stripped in training

    def ids(self, messages: Sequence[Message], room: int = 0, trusted: bool = False) -> list[int]:
        """Drops the oldest turns, whole, until `room` new tokens fit or only the last is left.

        A special token's spelling stays text. Only in a `trusted` prompt that has no frame does it
        mean the token, as it does in training, since such a prompt may bring a frame of its own.
        """
        system, turns = split_turns(messages)
        if self.is_single_turn:
            if turns[-1][-1]["role"] != "user":
                raise AtomError("This model answers one request, so end with the user's message.")
            turns = [turns[-1][-1:]]
        escapes = not (trusted and self.is_frameless)
        while True:
            ids = self._encode(system + [message for turn in turns for message in turn], escapes)
            if not room or len(ids) + room <= self.context or len(turns) == 1:
                return ids
            turns = turns[1:]

    def grammar(
        self, choices: Iterable[str] | None = None, json_schema: Mapping[str, object] | None = None
    ) -> Grammar | None:
        """For these or, given neither, for the answers that the model was tuned on."""
        if choices is None and json_schema is None:
            choices, json_schema = self.labels, self.schema
        return compile_grammar(
            self.tokenizer, self.end_ids, choices, json_schema, leading_space=self.is_frameless
        )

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
        (encoded,) = self.encoder.encode([(text[: 2 * self.context * LONGEST_TOKEN], True)])
        return encoded.ids or self.end_ids[:1]


def split_turns(messages: Sequence[Message]) -> tuple[list[Message], list[list[Message]]]:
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
