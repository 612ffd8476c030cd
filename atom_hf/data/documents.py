"""Rows to documents, for pre-training and for training a tokenizer."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from atom_hf.data.readers import LINE, Schema, column_name
from atom_hf.data.sources import Source
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.prompts import HALF_CHARACTER

SEPARATOR = "<|endoftext|>"
TEXT_COLUMNS = ("text", "story", "content")
PASSAGE = 2**15  # characters; a longer document is tokenised in parts, which bounds memory

# Tokenizers split before a lone space, so parts cut there get the ids that the whole would.
LAST_WORD_GAP = re.compile(r".*\S(?= \S)", re.DOTALL)


class Passage(NamedTuple):
    """A document, or a part of a long one."""

    text: str
    opens: bool = True
    closes: bool = True


def clean(text: str) -> str:
    """The same text however it was saved. JSON can hold half a character, which UTF-8 cannot."""
    text = text.replace("\r\n", "\n").strip()
    return text if text.isascii() else HALF_CHARACTER.sub("\ufffd", text)


def read_passages(source: Source, counts: Counter[str]) -> Iterator[Passage]:
    for passage in _passages(source, counts):
        if source.exclude and source.exclude in passage.text:
            counts["excluded"] += 1
            if passage.opens != passage.closes:  # the rest of a long document still needs its edge
                yield passage._replace(text="")
        else:
            yield passage


def _passages(source: Source, counts: Counter[str]) -> Iterator[Passage]:
    columns = [column_name(source.text_column)] if source.text_column else TEXT_COLUMNS
    schema = Schema(
        f"{columns[0]} column", [{name} for name in columns], "Name it with --text_column."
    )
    document = _Document()
    for where, fields in source.rows(schema):
        if LINE in fields:
            yield from document.add(fields[LINE]) if fields[LINE] else document.close()
            continue
        if any(fields.values()) and not schema.accepts(fields):
            raise schema.refuse(where, fields)
        text = next((fields[name] for name in columns if fields.get(name) not in (None, "")), None)
        if not isinstance(text, str | None):
            raise AtomError(f"{where} holds a {type(text).__name__} where its text should be.")
        if text := clean(text or ""):
            yield from document.add(text)
            yield from document.close()
        else:
            counts["empty"] += 1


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
                for self.text in ended:
                    yield from self.close()
                self.text = rest
            while len(self.text) > 2 * PASSAGE:
                gap = LAST_WORD_GAP.match(self.text, 0, PASSAGE)
                cut = gap.end() if gap else PASSAGE
                start, self.text = self.text[:cut], self.text[cut:]
                yield Passage(start.lstrip() if self.opens else start, self.opens, closes=False)
                self.opens = False

    def close(self) -> Iterator[Passage]:
        text = self.text.strip() if self.opens else self.text.rstrip()
        if text or not self.opens:
            yield Passage(text, self.opens)
        self.text, self.opens = "", True
