"""Delimited text and spreadsheets to rows: one delimiter and one header hold for a whole table."""

import csv
import datetime
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from zipfile import BadZipFile

from atom_hf.data.rows import Report, Row, Schema, column_name
from atom_hf.modeling.errors import AtomError

if TYPE_CHECKING:
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

HEADER_SEARCH = 20  # rows in which the header may lie
SAMPLE_LINES = 500  # on which the delimiters are tried
ONE_COLUMN = "\0"  # a delimiter that no text holds
DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", ONE_COLUMN: "one column"}
PROSE = 40  # characters: a column that holds this much in a row will not hold only its own name


class Cells(NamedTuple):
    number: int  # of its first line
    values: list[str]

    @property
    def names(self) -> list[str]:
        return [column_name(value) for value in self.values]

    @property
    def filled(self) -> int:
        return sum(bool(value.strip()) for value in self.values)


def read_delimited(
    path: Path, lines: Iterator[str], schema: Schema, report: Report
) -> Iterator[Row]:
    csv.field_size_limit(2**30)
    sample = list(islice(lines, SAMPLE_LINES))
    if not any(line.strip() for line in sample):
        return
    delimiter, header = _detect_dialect(path, sample, schema)
    report.read_as(f"a table ({DELIMITERS[delimiter]}, header on line {header.number})")
    body = chain(sample[header.number - 1 :], lines)
    is_spaced = header.filled > 1 and all(value.startswith(" ") for value in header.values[1:])
    rows = islice(_parse(path, body, delimiter, header.number, is_spaced), 1, None)
    yield from _named_rows(f"{path}, line", header, rows, delimiter)


def _parse(
    path: Path, lines: Iterable[str], delimiter: str, first: int, is_spaced: bool
) -> Iterator[Cells]:
    """`first` is the first line's number. `is_spaced` says that a space follows each delimiter."""
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    number = first
    try:
        for values in reader:
            yield Cells(number, values)
            number = first + reader.line_num
    except csv.Error as error:
        raise AtomError(
            f"{path}, line {number} has a stray or unclosed quote ({error}). Put the whole "
            'cell in "quotes", and double each quote inside it.'
        ) from error


def _detect_dialect(path: Path, sample: list[str], schema: Schema) -> tuple[str, Cells]:
    """The one delimiter under which a usable header stands above rows of its own width."""
    tables = {mark: list(_parse_leniently(sample, mark)) for mark in DELIMITERS}
    headers = {mark: _find_header(rows, schema) for mark, rows in tables.items()}
    usable = {
        mark: header
        for mark, header in headers.items()
        if header and (len(header.values) == 1) == (mark == ONE_COLUMN)
    }
    if alone := usable.get(ONE_COLUMN):  # a title such as "Story", with a table under it
        wide = [header for header in usable.values() if header.number > alone.number]
        if any(not sample[header.number - 2].strip() for header in wide):
            del usable[ONE_COLUMN]
    if not usable:
        raise _no_header(path, max(tables.values(), key=_regularity), schema)
    if len(usable) > 1:
        # The sample may end within its last row.
        whole = slice(None, -1 if len(sample) == SAMPLE_LINES else None)
        even = {m: row for m, row in usable.items() if _is_rectangular(row, tables[m][whole])}
        # Under a header of several columns that fits every row, what looks like another is data.
        top = min((row.number for mark, row in even.items() if mark != ONE_COLUMN), default=inf)
        even = {mark: header for mark, header in even.items() if header.number <= top}
        if len(even) > 1:
            ways = (f"{DELIMITERS[mark]} under line {row.number}" for mark, row in even.items())
            raise AtomError(
                f"{path} can be read in two ways: as {' or as '.join(ways)}. Remove any title "
                "above the header, or save it as .xlsx or .jsonl."
            )
        usable = even or usable
    return min(usable.items(), key=lambda choice: choice[1].number)


def _parse_leniently(lines: list[str], delimiter: str) -> Iterator[Cells]:
    reader, number = csv.reader(lines, delimiter=delimiter), 1
    for values in reader:
        yield Cells(number, values)
        number = reader.line_num + 1


def _is_rectangular(header: Cells, rows: list[Cells]) -> bool:
    return all(_fits(header, row) for row in rows if row.number > header.number and row.filled)


def _fits(header: Cells, row: Cells) -> bool:
    width = len(header.values)
    return len(row.values) >= width and not "".join(row.values[width:]).strip()


def _regularity(rows: list[Cells]) -> tuple[bool, int]:
    """Ranks the readings of a table that cannot be used, to name its columns."""
    widths = [len(row.values) for row in rows[:HEADER_SEARCH] if row.filled] or [0]
    return len(set(widths)) == 1 and widths[0] > 1, min(widths[-2:])


def _find_header(rows: list[Cells], schema: Schema) -> Cells | None:
    """The last usable row that has only titles above it. A row of data is never a header."""
    found = None
    for index, row in enumerate(rows[:HEADER_SEARCH]):
        if schema.accepts(row.names) and _are_titles(rows[:index], row, schema):
            found = row
        elif found and row.filled:
            break
    return found


def _are_titles(above: list[Cells], header: Cells, schema: Schema) -> bool:
    """Whether the rows above a header could be a title and notes, and not a table's own rows."""
    if above and not above[-1].values:  # an empty line, which no table holds among its rows
        return sum(row.filled > 1 for row in above) <= 1 and not any(
            row.filled > 1 and schema.accepts(row.names) for row in above
        )
    titles = [row for row in above if row.filled]
    if len(header.values) == 1:  # where a single word could as well be the column's name
        return all("_" in row.names[0] and not schema.accepts(row.names) for row in titles)
    return all(
        (row.filled == 1 < header.filled and row.values[0].strip())  # "Our FAQ,,"
        or (len(row.values) < len(header.values) and not schema.accepts(row.names))  # narrower
        or (row.filled < header.filled and not above[-1].filled)  # set apart by ",,"
        for row in titles
    )


def _no_header(place: object, rows: list[Cells], schema: Schema) -> AtomError:
    filled = [row for row in rows[:HEADER_SEARCH] if row.filled]
    first = next((row for row in filled if row.filled > 1 or len(row.values) > 1), None)
    if first and first.filled == 1 and first.values[0].strip():  # a title
        first = next((row for row in filled if row.filled > 1), first)
    error = schema.refuse(place, (first or filled[0]).names if filled else ())
    if lower := next((row for row in filled if schema.accepts(row.names)), None):
        return AtomError(f"{error} If the header is line {lower.number}, remove what is above it.")
    return error


def _named_rows(
    place: str, header: Cells, rows: Iterable[Cells], delimiter: str = ","
) -> Iterator[Row]:
    names, previous = header.names, header
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise AtomError(f"{place} {header.number} names the column {twice[0]} twice. Rename one.")
    titles = [  # each its own, though several columns may have none
        title if name or names.index(name) == index else f"Unnamed: {index}"
        for index, (name, title) in enumerate(zip(names, header.values, strict=True))
    ]
    for row in rows:
        if not "".join(row.values).strip():
            continue
        where = f"{place} {row.number}"
        if not _fits(header, row):
            raise AtomError(
                f"{where} has {len(row.values)} cells, but the header has {len(names)}. Put "
                f'"quotes" around cells that hold {delimiter!r} or a line break.'
            )
        if row.values != header.values:
            fields, original = (
                dict(zip(keys, row.values, strict=False)) for keys in (names, titles)
            )
            yield Row(where, fields, original)
            previous = row
        elif not any(value.isdigit() or len(value) > PROSE for value in previous.values):
            raise AtomError(
                f"{where} repeats the header, so it could be data or the start of another table. "
                "Remove it or, if it is data, change the letter case of the header."
            )


def read_workbook(path: Path, schema: Schema, report: Report) -> Iterator[Row]:
    """Every visible sheet that has usable columns."""
    from openpyxl import load_workbook  # slow to import

    try:
        results, formulas = (load_workbook(path, True, data_only=only) for only in (True, False))
    except (BadZipFile, KeyError) as error:
        raise AtomError(f"{path} is not a whole .xlsx workbook: {error}.") from error
    with closing(results), closing(formulas):
        refusals, any_read = [], False
        for sheet in results.worksheets:
            place = f"{path}, sheet {sheet.title}"
            rows = _sheet_cells(place, sheet, formulas[sheet.title])
            head = list(islice(rows, HEADER_SEARCH)) if sheet.sheet_state == "visible" else []
            width = max((len(row.values) for row in head), default=0)
            head = [_padded(row, width) for row in head]
            if header := _find_header(head, schema):
                report.read_as(f"sheet {sheet.title} (header in row {header.number})")
                body = chain(head[header.number :], (_padded(row, width) for row in rows))
                yield from _named_rows(f"{place}, row", header, body)
                any_read = True
            elif any(row.filled for row in head):
                report.read_as(f"skipping sheet {sheet.title}")
                refusals.append(_no_header(place, head, schema))
        if refusals and not any_read:
            raise refusals[0]


def _sheet_cells(
    place: str, results: ReadOnlyWorksheet, formulas: ReadOnlyWorksheet
) -> Iterator[Cells]:
    for sheet in (results, formulas):
        sheet.reset_dimensions()  # which some programs write wrongly
    for number, (cells, sources) in enumerate(zip(results, formulas, strict=True), 1):
        for cell, source in zip(cells, sources, strict=True):
            if source.data_type == "f" and cell.value is None and cell.data_type != "str":
                raise AtomError(
                    f"{place}, cell {source.coordinate} is a formula with no stored result. Open "
                    "and save the workbook in a spreadsheet program, or store the cell as text."
                )
        yield Cells(number, [_cell_text(cell.value) for cell in cells])


def _cell_text(value: object) -> str:
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return "" if value is None else str(value).replace("_x000D_", "")  # Excel's carriage return


def _padded(row: Cells, width: int) -> Cells:
    return Cells(row.number, row.values + [""] * (width - len(row.values)))
