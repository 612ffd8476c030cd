"""Rows to instruction examples: conversations, and which of their replies carry loss."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from atom_hf.data import columns
from atom_hf.data.columns import FLAGS, Kind, Layout
from atom_hf.data.instruct import InstructParser
from atom_hf.data.messages import (
    Message,
    as_text,
    from_cell,
    is_conversation,
    is_marked_wrong,
    read_messages,
)
from atom_hf.data.rows import LINE, Report, Row, Schema
from atom_hf.data.sources import Source
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.prompts import story_prompt

TRAILING_SUMMARY = re.compile(r"\n[ \t]*Summary:(?=\s*[^\n]*\Z)")
# Columns that belong in a prompt, and the kinds of row that have no place for them.
UNPLACED = {
    "completion": {*columns.SYSTEM, "history", "tools", "instruction", "input", "context"},
    "story": {*columns.SYSTEM, "instruction", "input", "context", "prompt"},
}


class Example(NamedTuple):
    kind: Kind  # a story's or a completion's first message is its whole prompt, with no template
    messages: list[Message]  # up to the last trained reply
    trained: tuple[int, ...] = (1,)  # indices of messages
    tools: list[dict[str, Any]] | None = None
    words: tuple[str, ...] = ()  # that a story was asked to use
    where: str = ""

    @property
    def texts(self) -> list[str]:
        return [message["content"] for message in self.messages]

    @property
    def subject(self) -> str:
        """What must not lie on both sides of a split: a story, or any other example's prompt."""
        return self.texts[1] if self.kind == "story" else "\n".join(self.texts[: self.trained[0]])


def read_examples(source: Source, report: Report) -> Iterator[Example]:
    """Rows that lack a prompt or a response are counted as broken."""
    for example in _examples(source, report):
        if source.exclude and any(map(source.excludes, example.texts)):
            report.counts["excluded"] += 1
        else:
            yield example


def holds_examples(source: Source) -> bool:
    """For a job that takes either: whether the source has prompts and responses, or documents."""
    if source.prompt_column or source.response_column or source.text_column or source.sample_by:
        return bool(source.prompt_column or source.response_column)
    wanted = columns.instruction_schema(source)
    either = Schema(
        "text column or instruction columns",
        lambda names: wanted.accepts(names) or "content" in names,
        f"Name them with --text_column, or with {FLAGS}.",
    )
    raw = InstructParser(Report())
    for where, fields, _ in islice(source.rows(either, Report()), 200):
        if LINE in fields or fields.keys() == {"text"}:
            text = fields.get(LINE) or f"{fields.get('text') or ''}\n"
            if any(len(record) > 1 for record in raw.add(text)):
                return True
        elif any(fields.values()):
            if not either.accepts(fields):
                raise either.refuse(where, fields)
            found = columns.layouts(fields, source)
            is_plain = not found or "text" in fields or found[0] == Layout("story", "story")
            return not is_plain
    return False


def _examples(source: Source, report: Report) -> Iterator[Example]:
    schema, raw = columns.instruction_schema(source), InstructParser(report)
    report.column_flag = FLAGS
    known: dict[tuple[str, ...], list[Layout]] = {}
    for row in source.rows(schema, report):
        fields = row.fields
        if LINE in fields:
            report.read_as("TinyStoriesInstruct text")
            yield from map(_story, raw.add(fields[LINE]) if fields[LINE] else raw.close())
            continue
        if (names := tuple(fields)) not in known:
            known[names] = columns.layouts(names, source)
            report.saw(names)
        present = {name for name, value in fields.items() if value not in (None, "")}
        layout = next((item for item in known[names] if _is_filled(item, present)), None)
        if not present:
            if names == ("text",):  # a blank line of the raw form
                yield from map(_story, raw.add("\n"))
        elif not layout:
            if not known[names] and not _is_incomplete(names):
                raise schema.refuse(row.where, names)
            report.broke(row.where)
        elif layout.kind == "raw":
            # The hub's copy has a line per row; other copies have a record per row.
            report.saw(["text"], ["text"])
            text = as_text(fields["text"])
            yield from map(_story, raw.add(f"{text}\n"))
            if "\n" in text.strip():
                yield from map(_story, raw.close())
        else:
            # In a sheet whose columns were named, a weight or a label may be of anything.
            others = set() if layout.kind == "mapped" else present - set(layout.columns)
            verdicts = [name for name in others if is_marked_wrong({name: fields[name]})]
            report.saw(names, layout.columns + verdicts)
            if verdicts:
                report.counts["marked wrong"] += 1
            elif example := _example(layout, row, report):
                yield example
    yield from map(_story, raw.close())


def _is_filled(layout: Layout, present: set[str]) -> bool:
    return layout.response in present and (not layout.prompt or bool(present & set(layout.prompt)))


def _is_incomplete(names: tuple[str, ...]) -> bool:
    """Whether this is a row of a known kind that has lost its prompt or its response."""
    return set(names) <= {*columns.REQUESTS, *columns.RESPONSES, *columns.STORY_FIELDS}


def _example(layout: Layout, row: Row, report: Report) -> Example | None:
    where, fields, _ = row
    if layout.rivals:
        raise AtomError(
            f"{where} has both {layout.response} and {layout.rivals[0]}. Name the one to train "
            "on with --response_column."
        )
    kind = layout.kind
    if kind == "completion" and is_conversation(fields["prompt"]):
        kind = "chat"
    if unplaced := sorted(name for name in UNPLACED.get(kind, ()) if fields.get(name)):
        raise AtomError(
            f"{where} has {unplaced[0]} beside {kind}, so it would be ignored. Remove that "
            f"column, or name the columns to use with {FLAGS}."
        )
    if kind == "story":
        example = _story(fields)
    elif kind == "completion":
        example = Example(kind, _exchange(as_text(fields["prompt"]), as_text(fields["completion"])))
    else:
        example = read_conversation(kind, layout, row)
    if not example.trained and any(map(is_marked_wrong, example.messages)):
        report.counts["marked wrong"] += 1
        return None
    if not _is_whole(example):
        report.broke(where)
        return None
    return example._replace(messages=example.messages[: example.trained[-1] + 1], where=where)


def _is_whole(example: Example) -> bool:
    needed = [example.messages[index] for index in example.trained]
    if example.kind != "completion":
        needed += [message for message in example.messages if message["role"] == "user"]
    filled = (message["content"].strip() or "tool_calls" in message for message in needed)
    return bool(example.trained) and all(filled)


def _exchange(prompt: str, response: str) -> list[Message]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]


def read_conversation(kind: Kind, layout: Layout, row: Row) -> Example:
    where, fields, _ = row
    extras = {name: fields[name] for name in layout.optional if fields[name]}
    prompts, response = [fields[name] for name in layout.prompt], fields[layout.response]
    messages = read_messages(extras.get("history", []), where, "history")
    if prompts and is_conversation(prompts[0]):
        messages += read_messages(prompts[0], where, layout.prompt[0])
        first_trained = len(messages)  # replies within the prompt are only context
    else:
        first_trained = 0  # Alpaca's earlier replies are trained too, as LLaMA-Factory has it
        if prompts:
            parts = (as_text(part).strip() for part in prompts)
            messages.append({"role": "user", "content": "\n\n".join(filter(None, parts))})
    if not prompts or is_conversation(response):
        turns = read_messages(response, where, layout.response)
        repeats_prompt = turns[0]["role"] != "assistant" if turns else False
        messages = turns if repeats_prompt else messages + turns
    else:
        messages.append({"role": "assistant", "content": as_text(response)})
    system = next((as_text(extras[name]).strip() for name in columns.SYSTEM if name in extras), "")
    if system and not any(message["role"] == "system" for message in messages):
        messages.insert(0, {"role": "system", "content": system})
        first_trained += 1
    trained = [
        index
        for index, message in enumerate(messages)
        if index >= max(first_trained, 1) and message["role"] == "assistant"
        if not is_marked_wrong(message)
    ]
    return Example(kind, messages, tuple(trained), from_cell(extras.get("tools"), where, "tools"))


def _story(record: dict[str, Any]) -> Example:
    given = {
        field: next((record[name] for name in aliases if record.get(name)), "")
        for field, aliases in columns.STORY_FIELDS.items()
    }
    story, *trailing = TRAILING_SUMMARY.split(as_text(record["story"]).strip(), maxsplit=1)
    words = _items(given["words"])
    summary = as_text(given["summary"]).strip() or "".join(trailing)
    prompt = story_prompt(words, _items(given["features"]), summary, as_text(given["sentence"]))
    return Example("story", _exchange(prompt, story.strip()), words=tuple(words))


def _items(value: object) -> list[str]:
    """A list, from however a table cell spells one: `a, b`, `a;b` or `['a', 'b']`."""
    text = as_text(", ".join(map(str, value)) if isinstance(value, list) else value).strip()
    if text.startswith("[") and (quoted := re.findall(r"""(['"])(.*?)\1""", text)):
        return [item for _, item in quoted]
    return [item for part in re.split("[,;]", text.strip("[]")) if (item := part.strip())]
