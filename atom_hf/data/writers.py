"""Rows to a spreadsheet, in which no cell can become a formula."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path

from atom_hf.data.documents import clean
from atom_hf.json_text import write_json
from atom_hf.modeling.errors import AtomError

SHEETS = (".csv", ".tsv", ".xlsx")
FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")  # how one starts, for a program that opens a CSV file
NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?")
NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
LONGEST_CELL, MOST_ROWS = 32_767, 2**20  # of a workbook
EXACT = 10**15  # a workbook rounds larger whole numbers, such as ids


def write_sheet(
    path: Path, names: Sequence[str], rows: Iterable[Mapping[str, object]], marked: bool = False
) -> None:
    """`marked` starts a text file with the byte-order mark by which Excel knows UTF-8."""
    lines = chain([names], ([row.get(name) for name in names] for row in rows))
    if (suffix := path.suffix.lower()) == ".xlsx":
        return _write_workbook(path, lines)
    with path.open("w", encoding="utf-8-sig" if marked else "utf-8", newline="") as file:
        writer = csv.writer(file, delimiter="\t" if suffix == ".tsv" else ",")
        writer.writerows([_inert(_text(value)) for value in line] for line in lines)


def _text(value: object) -> str:
    text = value if isinstance(value, str) else "" if value is None else write_json(value)
    return text if text.isascii() else clean(text)


def _inert(text: str) -> str:
    return f"'{text}" if FORMULA.match(text) and not NUMBER.fullmatch(text) else text


def _write_workbook(path: Path, lines: Iterable[Sequence[object]]) -> None:
    from openpyxl import Workbook  # slow to import
    from openpyxl.cell import WriteOnlyCell

    book = Workbook(write_only=True)
    sheet = book.create_sheet()

    def cell(value: object, number: int) -> object:
        if value is None or (isinstance(value, int | float) and abs(value) < EXACT):
            return value
        text = NOT_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", _text(value))
        if len(text) > LONGEST_CELL or number > MOST_ROWS:
            raise AtomError(
                f"Row {number:,} does not fit a workbook, which holds {MOST_ROWS:,} rows and "
                f"{LONGEST_CELL:,} characters a cell. Write .csv or .jsonl."
            )
        typed = WriteOnlyCell(sheet, text)
        typed.data_type = "s"  # or openpyxl takes "=1+1" for a formula
        return typed

    try:
        for number, line in enumerate(lines, 1):
            sheet.append([cell(value, number) for value in line])
    finally:
        book.save(path)  # which also removes its scratch file
