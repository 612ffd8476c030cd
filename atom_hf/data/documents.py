"""Rows to documents, for pre-training and for training a tokenizer."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from atom_hf.data.rows import LINE, Report, Schema, column_name
from atom_hf.data.sources import Source
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.prompts import SURROGATE

SEPARATOR = "<|endoftext|>"
TEXT_COLUMNS = ("text", "story", "content")
PASSAGE = 2**15  # characters; a longer document is tokenised in passages, which bounds memory
TEXT_FORMS = {
    "file": f"text, a document to each file or {SEPARATOR} (see --sample_by line or paragraph)",
    "paragraph": "text, a document to each paragraph",
    "line": "text, a document to each line",
}
# Tokenizers split before a lone space or line break, so text cut there keeps its ids.
LAST_GAPS = [re.compile(rf".*\S(?={gap}\S)", re.DOTALL) for gap in " \n"]


class Passage(NamedTuple):
    """A document, or a stretch of a long one."""

    text: str
    opens: bool = True
    closes: bool = True


def clean(text: str) -> str:
    """The same text however it was saved. JSON can hold half a character, which UTF-8 cannot."""
    text = text.replace("\r\n", "\n")
    return text if text.isascii() else SURROGATE.sub("\ufffd", text)


def read_passages(source: Source, report: Report) -> Iterator[Passage]:
    for passage in _passages(source, report):
        if source.exclude and source.excludes(passage.text):
            report.counts["excluded"] += 1
            if passage.opens != passage.closes:  # the rest of a long document still needs its edge
                yield passage._replace(text="")
        else:
            yield passage


def cut_into_parts(passage: Passage, longest: int | None) -> Iterable[Passage]:
    """A passage of over `longest` characters, in parts of up to half that."""
    text, opens, closes = passage
    if not longest or len(text) <= longest:
        return (passage,)
    parts: list[Passage] = []
    while len(text) > longest // 2:
        start, text = _cut(text, longest // 2)
        parts.append(Passage(start, opens and not parts, closes=False))
    return [*parts, Passage(text, False, closes)]


def _cut(text: str, limit: int) -> tuple[str, str]:
    gaps = (match.end() for gap in LAST_GAPS if (match := gap.match(text, 0, limit)))
    end = next(gaps, limit)
    return text[:end], text[end:]


def _passages(source: Source, report: Report) -> Iterator[Passage]:
    columns = [column_name(source.text_column)] if source.text_column else TEXT_COLUMNS
    schema = Schema(
        f"{columns[0]} column",
        lambda names: any(name in names for name in columns),
        "Name it with --text_column.",
    )
    report.column_flag = "--text_column"
    document, sample_by, shapes = _Document(), source.sample_by or "file", set()
    for where, fields, _ in source.rows(schema, report):
        if LINE in fields:
            report.read_as(TEXT_FORMS[sample_by])
            yield from document.add(line := fields[LINE])
            if not line or (line.endswith("\n") and _ends_document(line, sample_by)):
                yield from document.close()
            continue
        column = next((name for name in columns if fields.get(name) not in (None, "")), None)
        if not column and any(fields.values()) and not schema.accepts(fields):
            raise schema.refuse(where, fields)
        if column and (shape := (column, *fields)) not in shapes:
            shapes.add(shape)
            report.saw(fields, [column])
        text = fields[column] if column else ""
        if not isinstance(text, str):
            raise AtomError(f"{where} holds a {type(text).__name__} where its text should be.")
        if not (text := clean(text).strip()):
            report.counts["empty"] += 1
        elif len(text) <= PASSAGE and SEPARATOR not in text:
            yield Passage(text)
        else:
            yield from document.add(text)
            yield from document.close()


def _ends_document(line: str, sample_by: str) -> bool:
    return sample_by == "line" or (sample_by == "paragraph" and line.isspace())


class _Document:
    """Gathers text until a separator or `close`, giving up the start of it when it grows long."""

    def __init__(self) -> None:
        self.text, self.opens = "", True

    def add(self, text: str) -> Iterator[Passage]:
        for offset in range(0, len(text), PASSAGE):
            # A separator may straddle two reads.
            searched = max(0, len(self.text) - len(SEPARATOR))
            self.text += text[offset : offset + PASSAGE]
            if self.text.find(SEPARATOR, searched) >= 0:
                *ended, rest = self.text.split(SEPARATOR)
                for document in ended:
                    self.text = document
                    yield from self.close()
                self.text = rest
            while len(self.text) > 2 * PASSAGE:
                start, self.text = _cut(self.text, PASSAGE)
                yield Passage(start.lstrip() if self.opens else start, self.opens, closes=False)
                self.opens = False

    def close(self) -> Iterator[Passage]:
        text = self.text.strip() if self.opens else self.text.rstrip()
        if text or not self.opens:
            yield Passage(text, self.opens)
        self.text, self.opens = "", True
