import bz2
import csv
import gzip
import io
import json
import lzma
from collections import Counter

import pyarrow as pa
import pytest
from pyarrow import parquet

from atom_hf import AtomError
from atom_hf.data.documents import read_passages
from atom_hf.data.examples import read_examples
from atom_hf.data.sources import Source

TEXTS = ['Zoë said, "Hi; bye."\n\nShe left, smiling.', "NA", '"Look," said Tom.\tHe ran.']
ROWS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]


def table(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


CELLS = [["id", "text"], *enumerate(TEXTS)]
CLEAN = {
    "txt": "\n<|endoftext|>\n".join(TEXTS),
    "jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS),
    "json": json.dumps(ROWS, indent=1, ensure_ascii=False),
    "csv": table(CELLS),
    "tsv": table(CELLS, "\t"),
}
SAVED_AS = {
    "plain": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines around": lambda text: f"\n\n{text}\n\n".encode(),
    "header case": lambda text: (
        text.replace('"text"', '"Text"').replace("text\n", " TEXT\n").encode()
    ),
}


def documents(path, **options):
    return [passage.text for passage in read_passages(Source(str(path), **options), Counter())]


def written(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize("saving", SAVED_AS)
@pytest.mark.parametrize("suffix", CLEAN)
def test_every_format_gives_the_same_documents_however_it_was_saved(tmp_path, suffix, saving):
    assert documents(written(tmp_path, f"a.{suffix}", SAVED_AS[saving](CLEAN[suffix]))) == TEXTS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("semicolons.csv", table(CELLS, ";")),
        ("excel.csv", "sep=;\n" + table(CELLS, ";")),
        ("title.csv", "My stories, 2024\n\n" + table(CELLS)),
        ("title-like-a-header.csv", "Story,\n" + table(CELLS)),
        ("empty-rows.csv", table([CELLS[0], ["", ""], *CELLS[1:], [], [9, ""]])),
        ("one-column.csv", table([["text"], *([text] for text in TEXTS)])),
        ("header-again.csv", table([*CELLS[:2], CELLS[0], *CELLS[2:]])),
        ("UPPER.CSV", table(CELLS)),
        ("nulls.jsonl", '{"text": null}\nnull\n{}\n' + CLEAN["jsonl"]),
        ("lines.json", CLEAN["jsonl"]),
        ("wrapped.json", json.dumps({"version": 1, "data": ROWS})),
        ("strings.json", json.dumps(TEXTS)),
        ("inline.txt", "<|endoftext|>".join(["", *TEXTS, ""])),
        ("a.jsonl.gz", gzip.compress(CLEAN["jsonl"].encode())),
        ("a.csv.bz2", bz2.compress(CLEAN["csv"].encode())),
        ("a.txt.xz", lzma.compress(CLEAN["txt"].encode())),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value[:40] else "",
)
def test_untidy_and_compressed_files_give_the_same_documents(tmp_path, name, content):
    assert documents(written(tmp_path, name, content)) == TEXTS


def test_parquet(tmp_path):
    parquet.write_table(pa.table({"Text": [None, *TEXTS]}), tmp_path / "a.parquet")
    assert documents(tmp_path / "a.parquet") == TEXTS


def test_folders_and_globs_hold_a_document_per_plain_file(tmp_path):
    (tmp_path / "more").mkdir()
    for name, text in zip(("a.txt", "b.txt", "more/c.md"), TEXTS, strict=True):
        written(tmp_path, name, text)
    written(tmp_path, ".hidden.txt", "no")
    written(tmp_path, "cover.png", "no")
    assert documents(tmp_path) == TEXTS
    assert documents(tmp_path / "*.txt") == TEXTS[:2]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("suffix", CLEAN)
def test_another_encoding_is_refused_until_it_is_named(tmp_path, suffix, encoding):
    path = written(tmp_path, f"a.{suffix}", CLEAN[suffix].encode(encoding))
    with pytest.raises(AtomError, match=rf"a\.{suffix}, line \d.*--encoding"):
        documents(path)
    assert documents(path, encoding=encoding) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,body\n1,x\n", r"no text column \(found: id, body\).*--text_column"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}\n', r"line 2 has no text column"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b\n', r"line 2 is not JSON"),
        ("a.jsonl", '{"text": ["a"]}\n', r"line 1 holds a list"),
        ("a.json", '[\n{"text": "a"},\n]', r"line [23] is not JSON"),
        ("a.csv", "id,text\n1,fine\n2,one, two\n", r"line 3 has 3 cells"),
        ("a.csv", 'id,text\n1,"never closed\n2,x\n', r"line 2 has a stray or unclosed quote"),
        ("a.csv", "text,Text\na,b\n", r"names the column text twice"),
        ("a.jsonl.gz", gzip.compress(CLEAN["jsonl"].encode())[:-9], r"cut short"),
        ("a.parquet", b"PAR1", r"not a whole Parquet"),
        ("a.xlsx", b"PK", r"not a known kind of file"),
    ],
)
def test_a_fault_is_named_with_its_file_and_place(tmp_path, name, content, message):
    with pytest.raises(AtomError, match=message) as raised:
        documents(written(tmp_path, name, content))
    assert name in str(raised.value)


def test_a_spreadsheet_of_stories_gives_the_examples_of_clean_jsonl(tmp_path, tiny):
    row = {"words": ["cat", "hat"], "features": None, "summary": "A cat.", "story": TEXTS[0]}
    cells = [["Words", "Features", "Summary", "Story"], ["['cat', 'hat']", "", "A cat. ", TEXTS[0]]]
    sheet = ("Stories;;;\n" + table([*cells, [""] * 4], ";")).replace("\n", "\r\n")
    clean, untidy = (
        list(read_examples(Source(str(written(tmp_path, *file))), tiny[1], Counter()))
        for file in (("a.jsonl", json.dumps(row)), ("a.csv", sheet.encode("utf-8-sig")))
    )
    assert clean == untidy != []


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("titled.csv", "Story\n\n" + table([["text"], *([text] for text in TEXTS)])),
        ("pandas.jsonl", '{"text": NaN}\n' + CLEAN["jsonl"]),
        ("second-column.json", json.dumps([{"text": None, "story": text} for text in TEXTS])),
        ("joined.txt", "<|endoftext|>\n".join(f"\ufeff{text}" for text in TEXTS)),
    ],
    ids=["title", "NaN", "null beside text", "byte-order marks"],
)
def test_leftovers_of_other_programs_change_nothing(tmp_path, name, content):
    assert documents(written(tmp_path, name, content)) == TEXTS


@pytest.mark.parametrize("pack", [gzip.compress, bytes])
def test_parquet_named_gz_may_be_compressed_outside_or_inside(tmp_path, pack):
    parquet.write_table(pa.table({"text": TEXTS}), tmp_path / "a", compression="gzip")
    assert (
        documents(written(tmp_path, "a.parquet.gz", pack((tmp_path / "a").read_bytes()))) == TEXTS
    )


def test_a_list_of_tags_is_not_taken_for_the_rows(tmp_path):
    with pytest.raises(AtomError, match="no text column"):
        documents(written(tmp_path, "a.json", '{"body": "A story.", "tags": ["cat", "dog"]}'))


@pytest.mark.parametrize("pattern", ["", "*"])
def test_notices_and_unknown_files_are_skipped_aloud(tmp_path, capsys, pattern):
    for name in ("a.txt", "README.md", "LICENSE.txt", "b.docx"):
        written(tmp_path, name, name)
    Source(str(tmp_path / pattern)).pinned()
    assert "skipped 3 file(s)" in capsys.readouterr().err
    assert documents(tmp_path / pattern) == ["a.txt"]


def test_documents_that_hold_the_excluded_text_are_left_out(tmp_path):
    assert documents(written(tmp_path, "a.jsonl", CLEAN["jsonl"]), exclude="said") == ["NA"]
