"""Rows to instruction examples: text whose trained parts are known before it is tokenised."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from jinja2 import TemplateError

from atom_hf.data.documents import clean
from atom_hf.data.instruct import InstructParser
from atom_hf.data.readers import LINE, Row, Schema, column_name
from atom_hf.data.sources import Source
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.prompts import RESPONSE, STORY, chat_template, story_prompt
from atom_hf.stories.text import word_pattern

# Tried in this order.
KINDS = {
    "messages": {"messages"},
    "completion": {"prompt", "completion"},
    "alpaca": {"instruction", "output"},
    "story": {"story"},
    "raw": {"text"},
}
SCHEMA = Schema(
    "instruction columns",
    list(KINDS.values()),
    "Name them prompt and completion; instruction, input and output; messages; or words, "
    "features, summary and story.",
)
ROLES = ("system", "user", "assistant")
TRAILING_SUMMARY = re.compile(r"\n[ \t]*Summary:(?=\s*[^\n]*\Z)")
# Columns that belong in a prompt, and the kinds of row that have no place for them.
UNPLACED = {
    "completion": {"system", "instruction", "input", "context"},
    "story": {"system", "instruction", "input", "context", "prompt"},
}


class Segment(NamedTuple):
    text: str
    trained: bool = False  # if so, the end token follows it and both carry loss
    markup: bool = False  # whether a special token's spelling here means that token
    stressed: tuple[tuple[int, int], ...] = ()  # where each requested word first appears


class Example(NamedTuple):
    kind: str
    segments: list[Segment]


def conversation_template(tokenizer: Any) -> str:
    """The model's own chat template, unless it has none or has only the story template."""
    if tokenizer.chat_template and tokenizer.get_chat_template() != chat_template(STORY):
        return str(tokenizer.get_chat_template())
    return chat_template(RESPONSE)


def read_examples(source: Source, tokenizer: Any, counts: Counter[str]) -> Iterator[Example]:
    """Rows that lack a prompt or a response are counted as broken."""
    for example in _examples(source, tokenizer, counts):
        if source.exclude and any(source.exclude in part.text for part in example.segments):
            counts["excluded"] += 1
        else:
            if example.segments[-1].text.rstrip().endswith(tokenizer.eos_token):
                counts["spelled end token"] += 1
            yield example


def _examples(source: Source, tokenizer: Any, counts: Counter[str]) -> Iterator[Example]:
    raw, chat = InstructParser(counts), _Chat(tokenizer)
    for row in source.rows(SCHEMA):
        if LINE in row.fields:
            yield from map(_story, raw.add(row.fields[LINE]) if row.fields[LINE] else raw.close())
            continue
        present = {name for name, value in row.fields.items() if value not in (None, "")}
        kinds = [kind for kind, needed in KINDS.items() if needed <= present]
        if not present:
            if row.fields.keys() == {"text"}:  # a blank line of the raw form
                yield from map(_story, raw.add("\n"))
        elif not kinds:
            if not any(needed & row.fields.keys() for needed in KINDS.values()):
                raise SCHEMA.refuse(row.where, row.fields)
            counts["broken"] += 1
        elif kinds[0] == "raw":
            # The hub's copy has a line per row; other copies have a record per row.
            text = _text(row, "text")
            yield from map(_story, raw.add(f"{text}\n"))
            if "\n" in text.strip():
                yield from map(_story, raw.close())
        elif (example := _example(kinds[0], row, chat)) and _is_whole(example):
            yield example
        else:
            counts["broken"] += 1
    yield from map(_story, raw.close())


def _is_whole(example: Example) -> bool:
    responses = [segment.text.strip() for segment in example.segments if segment.trained]
    return bool(responses) and all(responses)


def _example(kind: str, row: Row, chat: "_Chat") -> Example | None:
    if unplaced := sorted(name for name in UNPLACED.get(kind, ()) if row.fields.get(name)):
        raise AtomError(
            f"{row.where} has {unplaced[0]} beside {kind}, so it would be ignored. Remove that "
            f"column, or rename the columns. {SCHEMA.mend}"
        )
    if kind == "story":
        names = ("story", "words", "features", "summary", "sentence", "random_sentence")
        return _story({name: _text(row, name).strip() for name in names})
    if kind == "completion" and not isinstance(row.fields["prompt"], list):
        # No template: the prompt is encoded just as `generate_text` will encode it.
        prompt = Segment(_text(row, "prompt"), markup=True)
        return Example(kind, [prompt, Segment(_text(row, "completion"), trained=True)])
    if kind == "alpaca":
        parts = (_text(row, name).strip() for name in ("instruction", "input", "context"))
        request = "\n\n".join(filter(None, parts))
        turns, first = [("user", request), ("assistant", _text(row, "output"))], 0
    elif kind == "completion":
        first = len(turns := _turns(row, "prompt"))
        turns += _turns(row, "completion")
    else:
        turns, first = _turns(row, "messages"), 0
    if any(role == "user" and not content.strip() for role, content in turns):
        return None
    if (system := _text(row, "system").strip()) and "system" not in dict(turns):
        turns, first = [("system", system), *turns], first + 1
    return Example("chat", chat.segments(row.where, turns, first))


def _story(record: dict[str, str]) -> Example:
    story, *trailing = TRAILING_SUMMARY.split(record["story"], maxsplit=1)
    story, words = story.strip(), _items(record.get("words", ""))
    prompt = story_prompt(
        words,
        _items(record.get("features", "")),
        record.get("summary") or "".join(trailing),
        record.get("random_sentence") or record.get("sentence"),
    )
    uses = tuple(use.span() for word in words if (use := word_pattern(word).search(story)))
    return Example("story", [Segment(prompt), Segment(story, trained=True, stressed=uses)])


def _items(text: str) -> list[str]:
    """A list, from however a table cell spells one: `a, b`, `a;b` or `['a', 'b']`."""
    if text.startswith("[") and (quoted := re.findall(r"""(['"])(.*?)\1""", text)):
        return [item for _, item in quoted]
    return [item for part in re.split("[,;]", text.strip("[]")) if (item := part.strip())]


def _text(row: Row, name: str, value: Any = None) -> str:
    value = row.fields.get(name) if value is None else value
    if isinstance(value, list) and name in ("words", "features"):
        value = ", ".join(map(str, value))
    if isinstance(value, list | dict):
        raise AtomError(f"{row.where}: {name} must be text, not a {type(value).__name__}.")
    # Spaces at either end are kept: in a prompt or a completion they matter.
    return "" if value is None else clean(f".{value}.")[1:-1]


def _turns(row: Row, name: str) -> list[tuple[str, str]]:
    messages = row.fields[name]
    try:
        if isinstance(messages, str):  # a table cell holds them as JSON
            messages = json.loads(messages)
        messages = [{column_name(key): item for key, item in turn.items()} for turn in messages]
        turns = [(column_name(turn["role"]), turn["content"] or "") for turn in messages]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        shape = 'a list of {"role": ..., "content": ...} objects'
        raise AtomError(f"{row.where}: {name} must be {shape}.") from error
    if unknown := [role for role, _ in turns if role not in ROLES]:
        raise AtomError(f"{row.where} has the role {unknown[0]}. Use {', '.join(ROLES)}.")
    return [(role, _text(row, "content", content)) for role, content in turns]


class _Chat:
    """Lays conversations out by the chat template, without ever searching their text."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.template = tokenizer, conversation_template(tokenizer)
        special = [token for token in tokenizer.added_tokens_decoder.values() if token.special]
        self.special = re.compile("|".join(re.escape(token.content) for token in special))
        self.frames: dict[tuple[str, ...], list[str]] = {}

    def segments(self, where: str, turns: list[tuple[str, str]], first: int) -> list[Segment]:
        """Loss falls on the assistant's turns from `first` on."""
        trained = [
            n for n, (role, _) in enumerate(turns) if role == "assistant" and n >= max(first, 1)
        ]
        if not trained:
            return []
        turns = turns[: trained[-1] + 1]
        frame = self._frame(where, tuple(role for role, _ in turns))
        segments, pending = [], frame[0]
        for index, (_, content) in enumerate(turns):
            after = frame[index + 1]
            if index in trained:
                if not after.lstrip(" ").startswith(end := self.tokenizer.eos_token):
                    raise AtomError(
                        f"The model's chat template does not close a reply with its end token "
                        f"({end}), so it would not learn to stop. Use prompt/completion columns."
                    )
                segments += [Segment(pending, markup=True), Segment(content, trained=True)]
                pending = after.partition(end)[2]
            elif self.special.search(content):
                segments += [Segment(pending, markup=True), Segment(content)]
                pending = after
            else:
                pending += content + after
        return segments

    def _frame(self, where: str, roles: tuple[str, ...]) -> list[str]:
        """What the template writes before, between and after turns with these roles."""
        if roles not in self.frames:
            blanks = [{"role": role, "content": "\ue000"} for role in roles]
            try:
                text = self.tokenizer.apply_chat_template(
                    blanks, chat_template=self.template, tokenize=False
                )
            except TemplateError as error:
                raise AtomError(f"{where} does not fit the chat template: {error}") from error
            if text.count("\ue000") != len(roles):
                raise AtomError(f"{where}: the model's chat template drops or repeats a turn.")
            self.frames[roles] = text.split("\ue000")
        return self.frames[roles]
