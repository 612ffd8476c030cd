"""Tables that other libraries write are read back exactly, or refused by name."""

import csv

import pandas as pd
import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st
from openpyxl import Workbook

from atom_hf import AtomError
from atom_hf.data.columns import instruction_schema
from atom_hf.data.rows import Report
from atom_hf.data.sources import Source

NAMES = ["prompt", "completion", "story", "words", "text", "id", "note"]
PIECES = st.sampled_from([*NAMES, ",", ";", "\t", "|", '"', "\n", " ", "a", "é", "7", "NA"])
CELLS = st.lists(PIECES, max_size=4).map("".join)
HEADERS = st.sampled_from([["story"], ["words", "story"], ["id", "prompt", "completion", "note"]])
TABLES = HEADERS.flatmap(st.permutations).flatmap(
    lambda header: st.tuples(
        st.just(header), st.lists(st.tuples(*[CELLS] * len(header)), min_size=1, max_size=6)
    )
)


def by_csv(path, header, rows, delimiter, quoting=csv.QUOTE_MINIMAL):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([header, *rows])


def by_openpyxl(path, header, rows, delimiter=None):
    book = Workbook()
    for row in (header, *rows):
        book.active.append(row)
    book.save(path)


WRITERS = {
    "csv.csv": by_csv,
    "quoted.csv": lambda *table: by_csv(*table, csv.QUOTE_ALL),
    "pandas.csv": lambda path, header, rows, delimiter: pd.DataFrame(rows, columns=header).to_csv(
        path, sep=delimiter, index=False
    ),
    "indexed.csv": lambda path, header, rows, delimiter: pd.DataFrame(rows, columns=header).to_csv(
        path, sep=delimiter
    ),
    "pandas.xlsx": lambda path, header, rows, _: pd.DataFrame(rows, columns=header).to_excel(path),
    "openpyxl.xlsx": by_openpyxl,
}


def read(path):
    source = Source.parse(path).locate()
    rows = source.rows(instruction_schema(source), Report())
    return [{name: cell for name, cell in row.fields.items() if name} for row in rows]


def filled(rows):
    return [row for row in rows if "".join(row.values()).strip()]


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=150)
@given(table=TABLES, delimiter=st.sampled_from(",;\t|"))
def test_a_table_is_read_back_exactly_or_refused_by_name(tmp_path, name, table, delimiter):
    header, rows = table
    WRITERS[name](tmp_path / name, header, rows, delimiter)
    try:
        found = read(tmp_path / name)
    except AtomError as error:
        event("refused")
        assert name in str(error)
        # Only a cell that spells a column's name, or a single column, can leave any doubt.
        assert len(header) == 1 or any(
            word in cell for row in rows for cell in row for word in NAMES
        )
    else:
        assert filled(found) == filled(dict(zip(header, row, strict=True)) for row in rows)


def test_a_row_that_looks_like_a_header_is_data(tmp_path):
    rows = [["tale", "story"], ["story", "text"], ["poem", "Up we go."]]
    WRITERS["indexed.csv"](tmp_path / "a.csv", ["kind", "text"], rows, ",")
    assert read(tmp_path / "a.csv") == [{"kind": kind, "text": text} for kind, text in rows]


def test_commas_in_cells_do_not_outvote_the_delimiter(tmp_path):
    rows = [["owl,story,night", "An owl, a night."], ["ant,hill,top", "An ant, a hill."]]
    by_csv(tmp_path / "a.csv", ["words", "story"], rows, ";")
    assert [row["story"] for row in read(tmp_path / "a.csv")] == [row[1] for row in rows]


def test_two_possible_readings_stop_the_run(tmp_path):
    (tmp_path / "a.csv").write_text("story;note,text\nOne;two,three\n")
    with pytest.raises(AtomError, match="can be read in two ways"):
        read(tmp_path / "a.csv")


def test_a_workbook_with_a_title_and_a_sheet_of_notes(tmp_path):
    book = Workbook()
    book.active.append(["Remember the milk"])
    sheet = book.create_sheet("Sums")
    for row in (["Homework"], [], ["Prompt", "Completion"], ["2+2=", 4], [], ["Half?", 0.5]):
        sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    expected = [{"prompt": "2+2=", "completion": "4"}, {"prompt": "Half?", "completion": "0.5"}]
    assert read(tmp_path / "a.xlsx") == expected
    sheet.append(["3+3=", "=3+3"])
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(AtomError, match="cell B7 is a formula with no stored result"):
        read(tmp_path / "a.xlsx")
