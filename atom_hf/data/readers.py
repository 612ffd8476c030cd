"""Files to rows, in bounded memory. Every row knows its place, for messages."""

import codecs
import csv
import json
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import fsspec

from atom_hf.modeling.errors import AtomError

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz"}
LINE_PIECE = 2**16  # characters of one line that are read at a time
JSON_LIMIT = 2**28  # characters of a .json file, which has to be parsed whole
HEADER_SEARCH = 20  # lines in which a table's header may lie


class Row(NamedTuple):
    """Named fields, or one line of a text file under the name LINE ("" at the file's end)."""

    where: str
    fields: dict[str, Any]


LINE = "\n"


@dataclass(frozen=True)
class Schema:
    """The columns that a task can use: any one of the sets."""

    wanted: str
    column_sets: list[set[str]] = field(hash=False)
    mend: str

    def accepts(self, columns: Iterable[str]) -> bool:
        names = set(columns)
        return any(needed <= names for needed in self.column_sets)

    def refuse(self, where: object, columns: Iterable[str]) -> AtomError:
        found = ", ".join(name[:30] for name in columns) or "none"
        return AtomError(f"{where} has no {self.wanted} (found: {found}). {self.mend}")


def column_name(name: object) -> str:
    return "_".join(str(name).lower().split())


def format_of(path: Path) -> str | None:
    name = Path(path.name.lower())
    suffix = (name.with_suffix("") if name.suffix in COMPRESSIONS else name).suffix
    return suffix if suffix in READERS else None


def read_file(path: Path, schema: Schema, encoding: str) -> Iterator[Row]:
    if not (suffix := format_of(path)):
        raise AtomError(f"{path} is not a known kind of file. Use {', '.join(READERS)}.")
    try:
        "a".encode(encoding)  # refuses codecs that are not for text, too
        encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    except LookupError:
        raise AtomError(f"--encoding {encoding} is unknown. Try cp1252 or utf-16.") from None
    try:
        yield from READERS[suffix](path, schema, encoding)
    except UnicodeError as error:
        line, name = _undecodable_line(path, encoding), encoding.removesuffix("-sig")
        raise AtomError(
            f"{path}, line {line} is not {name} text. Pass --encoding, such as --encoding cp1252 "
            "or --encoding utf-16."
        ) from error
    except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
        raise AtomError(f"{path} cannot be read, or is cut short: {error}.") from error


def _open(path: Path, encoding: str, errors: str = "strict") -> Any:
    compression = COMPRESSIONS.get(path.suffix.lower())
    files = fsspec.filesystem("file")
    return files.open(str(path), "rt", compression=compression, encoding=encoding, errors=errors)


def _undecodable_line(path: Path, encoding: str) -> int:
    if encoding.lower().startswith(("utf-16", "utf16")):
        return 1
    with _open(path, encoding, errors="replace") as file:
        return next((number for number, line in enumerate(file, 1) if "\ufffd" in line), 1)


def _lines(file: TextIO, limit: int = -1) -> Iterator[str]:
    while line := file.readline(limit):
        if "\0" in line:  # valid UTF-8, but no text has it: this is UTF-16 or binary
            raise UnicodeError
        yield line.lstrip("\ufeff") or "\n"  # joined files keep their byte-order marks


def _text(path: Path, schema: Schema, encoding: str) -> Iterator[Row]:
    number, name = 1, str(path)
    with _open(path, encoding) as file:
        for line in _lines(file, LINE_PIECE):
            yield Row(f"{name}, line {number}", {LINE: line})
            number += line.endswith("\n")
    yield Row(name, {LINE: ""})


def _json_lines(path: Path, schema: Schema, encoding: str) -> Iterator[Row]:
    with _open(path, encoding) as file:
        for number, line in enumerate(_lines(file), 1):
            if line := line.strip():
                where = f"{path}, line {number}"
                try:
                    yield _row(where, json.loads(line))
                except json.JSONDecodeError as error:
                    raise AtomError(
                        f"{where} is not JSON ({error.msg}, column {error.colno}). Each line must "
                        "hold one whole object: mend or remove this one."
                    ) from error


def _json(path: Path, schema: Schema, encoding: str) -> Iterator[Row]:
    with _open(path, encoding) as file:
        text = file.read(JSON_LIMIT + 1)
    if len(text) > JSON_LIMIT:
        raise AtomError(f"{path} is over {JSON_LIMIT >> 20} MB. Save it as .jsonl, a row a line.")
    try:
        value = json.loads(text if text.strip() else "[]")
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise AtomError(f"{path}, line {error.lineno} is not JSON: {error.msg}.") from error
        yield from _json_lines(path, schema, encoding)  # as `datasets` saves under this suffix
        return
    if isinstance(value, dict):
        lists = [item for item in value.values() if isinstance(item, list)]
        # Beside other fields, a list of strings is more likely tags than rows.
        rows = [found for found in lists if len(value) == 1 or dict in map(type, found)]
        wraps_rows = len(rows) == 1 and not schema.accepts(map(column_name, value))
        value = rows[0] if wraps_rows else [value]
    for number, item in enumerate(value if isinstance(value, list) else [value], 1):
        yield _row(f"{path}, item {number}", item)


def _row(where: str, value: Any) -> Row:
    if isinstance(value, str):
        value = {"text": value}
    if not isinstance(value, dict | None):
        raise AtomError(f"{where} is a {type(value).__name__}, not an object with named fields.")
    fields = (value or {}).items()  # NaN is how pandas spells a missing value
    return Row(where, {column_name(name): item if item == item else None for name, item in fields})


def _table(path: Path, schema: Schema, encoding: str) -> Iterator[Row]:
    csv.field_size_limit(2**30)
    with _open(path, encoding) as file:
        lines = _lines(file)
        head = list(islice(lines, HEADER_SEARCH))
        if not any(line.strip() for line in head):
            return
        skipped, delimiter, header = _find_header(path, head, schema)
        reader = csv.reader(chain(head[skipped:], lines), delimiter=delimiter, strict=True)
        number = skipped + 1
        try:
            for cells in reader:
                where, number = f"{path}, line {number}", skipped + reader.line_num + 1
                if not "".join(cells).strip() or list(map(column_name, cells)) == header:
                    continue
                fields = dict(zip(header, cells, strict=False))
                if "".join(cells[len(header) :]).strip() or len(cells) < len(header):
                    raise AtomError(
                        f"{where} has {len(cells)} cells, but the header has {len(header)}. Put "
                        f'"quotes" around cells that hold {delimiter!r} or a line break.'
                    )
                yield Row(where, fields)
        except csv.Error as error:
            raise AtomError(
                f"{path}, line {number} has a stray or unclosed quote ({error}). Put the whole "
                'cell in "quotes", and double each quote inside it.'
            ) from error


def _find_header(path: Path, head: list[str], schema: Schema) -> tuple[int, str, list[str]]:
    """The first line that names usable columns: (lines up to it, delimiter, names)."""
    delimiters = "\t,;|" if format_of(path) == ".tsv" else ",;\t|"
    readings = []
    for number, line in enumerate(head, 1):
        splits = [(mark, next(csv.reader([line], delimiter=mark), [])) for mark in delimiters]
        delimiter, cells = max(splits, key=lambda split: len(split[1]))
        readings.append((number, delimiter, [column_name(cell) for cell in cells]))
    usable = [reading for reading in readings if schema.accepts(reading[2])]
    if not usable:
        raise schema.refuse(path, next(names for _, _, names in readings if any(names)))
    # The fullest, since a title such as "Story" can look like a header of one column.
    header = max(usable, key=lambda reading: sum(map(bool, reading[2])))
    below = next((reading for reading in readings[header[0] :] if any(reading[2])), header)
    if below in usable and sum(map(bool, header[2])) == 1:
        header = below
    if twice := [name for name in header[2] if name and header[2].count(name) > 1]:
        raise AtomError(f"{path}, line {header[0]} names the column {twice[0]} twice. Rename one.")
    return header


def _parquet(path: Path, schema: Schema, encoding: str) -> Iterator[Row]:
    from pyarrow import ArrowException, parquet

    try:
        with path.open("rb") as file:  # some name a file .gz for the compression inside it
            compression = None if file.read(4) == b"PAR1" else COMPRESSIONS.get(path.suffix.lower())
        with fsspec.filesystem("file").open(str(path), compression=compression) as file:
            batches = parquet.ParquetFile(file).iter_batches(256)
            for number, item in enumerate(chain.from_iterable(b.to_pylist() for b in batches), 1):
                yield _row(f"{path}, row {number}", item)
    except ArrowException as error:
        raise AtomError(f"{path} is not a whole Parquet file: {error}") from error


def hub_rows(repo: str, **options: Any) -> Iterator[Row]:
    import datasets

    try:
        for number, item in enumerate(datasets.load_dataset(repo, **options), 1):
            yield _row(f"{repo}, row {number}", item)
    except (ValueError, datasets.exceptions.DatasetsError) as error:
        raise AtomError(f"The data set {repo} cannot be read: {error}") from error


READERS: dict[str, Callable[[Path, Schema, str], Iterator[Row]]] = {
    ".txt": _text,
    ".md": _text,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": _table,
    ".tsv": _table,
    ".parquet": _parquet,
}
