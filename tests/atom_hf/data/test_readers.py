import bz2
import csv
import gzip
import io
import json
import lzma
from compression import zstd

import datasets
import pyarrow as pa
import pytest
from pyarrow import parquet

from atom_hf import AtomError
from atom_hf.data.documents import read_passages
from atom_hf.data.examples import read_examples
from atom_hf.data.rows import Report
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
    source = Source.parse(path, **options).locate()
    return [passage.text for passage in read_passages(source, Report())]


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
        ("a.jsonl.zst", zstd.compress(CLEAN["jsonl"].encode())),
        ("diary", CLEAN["txt"]),
        ("described.json", json.dumps({"text": "My tales.", "tales": ROWS})),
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
        ("a.jsonl.zst", zstd.compress(CLEAN["jsonl"].encode())[:4] + bytes(99), r"cut short"),
        ("a.parquet", b"PAR1", r"not a whole Parquet"),
        ("a.xlsx", b"PK", r"not a whole .xlsx"),
        ("a.docx", b"PK\x03\x04\x14\x00", r"If it is no text file"),
        ("a.json", json.dumps({"old": ROWS, "new": ROWS}), r"under both 'old' and 'new'"),
    ],
)
def test_a_fault_is_named_with_its_file_and_place(tmp_path, name, content, message):
    with pytest.raises(AtomError, match=message) as raised:
        documents(written(tmp_path, name, content))
    assert name in str(raised.value)


def test_a_spreadsheet_of_stories_gives_the_examples_of_clean_jsonl(tmp_path):
    row = {"words": ["cat", "hat"], "features": None, "summary": "A cat.", "story": TEXTS[0]}
    cells = [["Words", "Features", "Summary", "Story"], ["['cat', 'hat']", "", "A cat. ", TEXTS[0]]]
    sheet = ("Stories;;;\n" + table([*cells, [""] * 4], ";")).replace("\n", "\r\n")
    clean, untidy = (
        [
            item.messages
            for item in read_examples(Source.parse(written(tmp_path, *file)).locate(), Report())
        ]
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
    Source(str(tmp_path / pattern)).locate()
    assert "skipped 3 file(s)" in capsys.readouterr().err
    assert documents(tmp_path / pattern) == ["a.txt"]


def test_documents_that_hold_the_excluded_text_are_left_out(tmp_path):
    assert documents(written(tmp_path, "a.jsonl", CLEAN["jsonl"]), exclude="said") == ["NA"]


def test_a_saved_data_set_is_read_with_its_splits(tmp_path):
    splits = {"train": TEXTS, "test": ["Unseen."]}
    saved = {name: datasets.Dataset.from_dict({"text": texts}) for name, texts in splits.items()}
    datasets.DatasetDict(saved).save_to_disk(tmp_path / "both")
    assert documents(tmp_path / "both") == documents(tmp_path / "both" / "train") == TEXTS
    assert documents(tmp_path / "both", split="test") == ["Unseen."]


def test_a_folder_of_code_is_read_without_its_settings_and_programs(tmp_path):
    code = ["int main() {\n    return 0;\n}", "def f():\n    return 1"]
    for name, content in zip(("a.c", "b.py"), code, strict=True):
        written(tmp_path, name, content)
    written(tmp_path, "package.json", "{}")
    written(tmp_path, "program", b"\x7fELF\0\0")
    assert documents(tmp_path) == code


def test_a_script_beside_the_data_is_not_data(tmp_path):
    written(tmp_path, "a.jsonl", CLEAN["jsonl"])
    written(tmp_path, "fetch.py", "print(1)")
    assert documents(tmp_path) == TEXTS


@pytest.mark.parametrize(
    ("sample_by", "expected"),
    [
        (None, ["One.\nTwo.\n \nThree."]),
        ("paragraph", ["One.\nTwo.", "Three."]),
        ("line", ["One.", "Two.", "Three."]),
    ],
)
def test_a_document_may_be_a_line_or_a_paragraph(tmp_path, sample_by, expected):
    path = written(tmp_path, "a.txt", "One.\r\nTwo.\r\n \r\nThree.\r\n")
    assert documents(path, sample_by=sample_by) == expected


@pytest.mark.parametrize("saved_as", ["utf-8", "utf-8-sig"])
def test_a_named_encoding_garbles_no_utf8_file(tmp_path, saved_as):
    written(tmp_path, "old.txt", "déjà vu".encode("cp1252"))
    written(tmp_path, "plain.txt", "Only ASCII.")
    assert documents(tmp_path, encoding="cp1252") == ["déjà vu", "Only ASCII."]
    written(tmp_path, "new.txt", "crème".encode(saved_as))
    with pytest.raises(AtomError, match=r"new\.txt is UTF-8"):
        documents(tmp_path, encoding="cp1252")


@pytest.mark.parametrize(
    "names",
    [
        ("train.txt", "validation.txt", "test.txt"),
        ("tales-train.txt", "tales-valid.txt", "tales-test.txt"),
        ("train/a.txt", "dev/a.txt", "test/b.txt"),
        ("train-00000-of-00002.txt", "val-00000-of-00001.txt", "test-00000-of-00001.txt"),
    ],
)
def test_a_folder_of_splits_trains_on_one_and_validates_on_another(tmp_path, capsys, names):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        written(tmp_path, name, name)
    source = Source.parse(tmp_path).locate()
    assert (source.files, source.validation().files) == (
        (tmp_path / names[0],),
        (tmp_path / names[1],),
    )
    assert "test is left out" in capsys.readouterr().err


def test_a_story_about_a_test_is_no_split(tmp_path):
    for name in ("the-big-test.txt", "train-ride.txt"):
        written(tmp_path, name, name)
    assert len(documents(tmp_path)) == 2
