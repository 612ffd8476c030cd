"""Parses the raw text of TinyStoriesInstruct, a line at a time."""

import re
from collections.abc import Iterator

from atom_hf.data.documents import SEPARATOR
from atom_hf.data.rows import Report

FIELD = re.compile(r"\s*(words|features|summary|random sentence|story)\s*:(.*)", re.I | re.DOTALL)
LONGEST_RECORD = 2**20  # characters; past it, this is no record and is not kept in memory


class InstructParser:
    """Turns lines into dictionaries of words, features, summary, random_sentence and story."""

    def __init__(self, report: Report) -> None:
        self.counts = report.counts
        self.lines: list[str] = []
        self.size = 0

    def add(self, text: str) -> Iterator[dict[str, str]]:
        first, *others = text.split(SEPARATOR)
        self._keep(first)
        for part in others:
            yield from self._finish()
            self._keep(part)

    def close(self) -> Iterator[dict[str, str]]:
        """Ends a file. A last record with no separator counts only if its last sentence ends."""
        text = "".join(self.lines).rstrip()
        yield from self._finish(cut=bool(text) and text[-1] not in ".!?\"'\u201d\u2019")

    def _keep(self, text: str) -> None:
        self.size += len(text)
        if self.size <= LONGEST_RECORD:
            self.lines.append(text)

    def _finish(self, cut: bool = False) -> Iterator[dict[str, str]]:
        text, cut = "".join(self.lines), cut or self.size > LONGEST_RECORD
        self.lines, self.size = [], 0
        if not text.strip():
            return
        if not cut and (record := _parse(text)):
            yield record
        else:
            self.counts["broken"] += 1


def _parse(text: str) -> dict[str, str] | None:
    fields: dict[str, list[str]] = {}
    current = None
    for line in text.strip().split("\n"):
        if match := FIELD.match(line):
            name, line = match[1].lower().replace(" ", "_"), match[2]
            if name in fields:  # two records that lost their separator
                return None
            current = fields[name] = []
        if current is None:  # it starts in the middle of something
            return None
        after_story = current is not fields.get("story", current)
        if after_story and line.strip() and "".join(current).strip():
            return None  # it could be more of the story or more of this field
        current.append(line.rstrip())
    record = {name: "\n".join(lines).strip() for name, lines in fields.items()}
    return record if record.get("story") else None
