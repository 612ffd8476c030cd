"""Rows that have a prompt and await a response. They are read by the rules of training."""

from collections.abc import Collection, Iterator
from itertools import groupby
from typing import Any, NamedTuple

from atom_hf.data import columns
from atom_hf.data.columns import Layout
from atom_hf.data.examples import read_conversation
from atom_hf.data.messages import Message, as_text
from atom_hf.data.rows import LINE, Report, Row, Schema, column_name
from atom_hf.data.sources import Source

AWAITED = "\t"  # stands for the missing response's column, which no header can spell


class Request(NamedTuple):
    where: str
    cells: dict[str, Any]  # the whole row, under its own column names
    messages: list[Message]  # empty if the row has no prompt


def read_requests(source: Source, report: Report) -> Iterator[Request]:
    """Of a text file, each line that is not blank."""
    named = [column_name(name) for name in source.prompt_column or ()]
    schema = Schema(
        f"column {' and '.join(named)}" if named else "prompt column",
        lambda names: bool(_prompt_columns(names, named)),
        "Name it with --prompt_column.",
    )
    report.column_flag, any_prompt, first = "--prompt_column", False, None
    for row in _whole_lines(source.rows(schema, report)):
        first = first or row
        prompt = _prompt_columns(row.fields, named)
        any_prompt |= bool(prompt)
        yield Request(row.where, row.original or {}, _messages(row, prompt, bool(named), report))
    if first and not any_prompt:
        raise schema.refuse(first.where, first.fields)


def _prompt_columns(names: Collection[str], named: list[str]) -> list[str]:
    if named:
        return named if set(named) <= set(names) else []
    groups = (*zip(columns.CONVERSATIONS), columns.REQUESTS, ["text"])
    return next(filter(None, ([name for name in group if name in names] for group in groups)), [])


def _messages(row: Row, prompt: list[str], is_named: bool, report: Report) -> list[Message]:
    fields = row.fields
    extras = [name for name in (*columns.SYSTEM, "history") if name in fields.keys() - prompt]
    report.saw(fields, prompt + extras)
    if all(fields[name] is None or not str(fields[name]).strip() for name in prompt):
        return []
    if prompt[0] in columns.CONVERSATIONS and not is_named:
        messages = read_conversation("chat", Layout("chat", prompt[0], [], extras), row).messages
        return messages[:-1] if messages and messages[-1]["role"] == "assistant" else messages
    awaiting = row._replace(fields=fields | {AWAITED: ""})
    *messages, _ = read_conversation(
        "chat", Layout("chat", AWAITED, prompt, extras), awaiting
    ).messages
    if prompt == ["prompt"] and isinstance(fields["prompt"], str):  # whose spaces matter
        messages[-1]["content"] = as_text(fields["prompt"])
    return messages


def _whole_lines(rows: Iterator[Row]) -> Iterator[Row]:
    for (where, is_line), group in groupby(rows, lambda row: (row.where, LINE in row.fields)):
        if not is_line:
            yield from group
        elif (text := "".join(row.fields[LINE] for row in group).rstrip("\n")).strip():
            yield Row(where, {"text": text}, {"text": text})
