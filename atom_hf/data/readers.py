"""Files to rows, in bounded memory. Every row knows its place, for messages."""

import codecs
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from compression.zstd import ZstdError
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import fsspec

from atom_hf.data.rows import LINE, Report, Row, Schema, as_row, column_name
from atom_hf.data.tables import read_delimited, read_workbook
from atom_hf.modeling.errors import AtomError

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}
SAVED_DATASET = "state.json"  # stands for the folder that `Dataset.save_to_disk` wrote
LINE_PIECE = 2**16  # characters of one line that are read at a time
JSON_LIMIT = 2**28  # characters of a .json file, which has to be parsed whole
UTF8 = "utf-8-sig"


@dataclass(frozen=True)
class File:
    path: Path
    encoding: str
    schema: Schema
    report: Report

    @contextmanager
    def lines(self, limit: int = -1) -> Iterator[Iterator[str]]:
        if self.encoding != UTF8 and _is_garbled_by(self.path, self.encoding):
            raise AtomError(
                f"{self.path} is UTF-8, which --encoding {self.encoding} would garble. Save all "
                f'the files as UTF-8, or name only the others: --data "{{path: FILE, encoding: '
                f'{self.encoding}}}".'
            )
        with open_file(self.path, "rt", encoding=self.encoding) as file:
            yield _lines(file, limit)


def suffix_of(path: Path) -> str:
    """In lower case, and under any compression's."""
    name = Path(path.name.lower())
    return (name.with_suffix("") if name.suffix in COMPRESSIONS else name).suffix


def is_saved_dataset(path: Path) -> bool:
    return path.name == SAVED_DATASET and path.with_name("dataset_info.json").exists()


def read_file(path: Path, schema: Schema, encoding: str, report: Report) -> Iterator[Row]:
    """A file of no known kind is read as text."""
    try:
        "a".encode(encoding)  # refuses codecs that are not for text, too
        encoding = UTF8 if codecs.lookup(encoding).name == "utf-8" else encoding
    except LookupError:
        raise AtomError(f"--encoding {encoding} is unknown. Try cp1252 or utf-16.") from None
    read = _saved_dataset if is_saved_dataset(path) else READERS.get(suffix_of(path), _text)
    try:
        yield from read(File(path, encoding, schema, report))
    except UnicodeError as error:
        line, name = _undecodable_line(path, encoding), encoding.removesuffix("-sig")
        mend = "Pass --encoding, such as --encoding cp1252 or --encoding utf-16."
        if suffix_of(path) not in READERS:
            mend += f" If it is no text file, save it as one of {', '.join(READERS)}."
        raise AtomError(f"{path}, line {line} is not {name} text. {mend}") from error
    except (EOFError, OSError, lzma.LZMAError, zlib.error, ZstdError) as error:
        raise AtomError(f"{path} cannot be read, or is cut short: {error}.") from error


def open_file(path: Path, mode: str = "rb", **text: str) -> IO[Any]:
    compression = COMPRESSIONS.get(path.suffix.lower())
    return fsspec.filesystem("file").open(str(path), mode, compression=compression, **text)


def _is_garbled_by(path: Path, encoding: str) -> bool:
    """Text in another encoding is all but never valid UTF-8 as well, unless both read it alike."""
    with (
        open_file(path, "rt", encoding="utf-8") as as_utf8,
        open_file(path, "rt", encoding=encoding, errors="replace") as as_named,
    ):
        try:
            return sum(line != as_named.read(len(line)) for line in _lines(as_utf8, LINE_PIECE)) > 0
        except UnicodeError:
            return False


def _undecodable_line(path: Path, encoding: str) -> int:
    if encoding.lower().startswith(("utf-16", "utf16")):
        return 1
    with open_file(path, "rt", encoding=encoding, errors="replace") as file:
        return next((number for number, line in enumerate(file, 1) if "\ufffd" in line), 1)


def _lines(file: IO[str], limit: int) -> Iterator[str]:
    while line := file.readline(limit):
        if "\0" in line:  # valid UTF-8, but no text has it: this is UTF-16 or binary
            raise UnicodeError
        yield line.lstrip("\ufeff") or "\n"  # joined files keep their byte-order marks


def _text(file: File) -> Iterator[Row]:
    number, name = 1, str(file.path)
    with file.lines(LINE_PIECE) as lines:
        for line in lines:
            yield Row(f"{name}, line {number}", {LINE: line})
            number += line.endswith("\n")
    yield Row(name, {LINE: ""})


def _json_lines(file: File) -> Iterator[Row]:
    name = str(file.path)
    file.report.read_as("JSON lines")
    with file.lines() as lines:
        for number, line in enumerate(lines, 1):
            if line := line.strip():
                where = f"{name}, line {number}"
                try:
                    yield as_row(where, json.loads(line))
                except json.JSONDecodeError as error:
                    raise AtomError(
                        f"{where} is not JSON ({error.msg}, column {error.colno}). Each line must "
                        "hold one whole object: mend or remove this one."
                    ) from error


def _json(file: File) -> Iterator[Row]:
    path, pieces, size = file.path, [], 0
    with file.lines(LINE_PIECE) as lines:
        for piece in lines:
            pieces.append(piece)
            if (size := size + len(piece)) > JSON_LIMIT:
                raise AtomError(
                    f"{path} is over {JSON_LIMIT >> 20} MB. Save it as .jsonl, a row a line."
                )
    text = "".join(pieces)
    pieces.clear()
    try:
        value = json.loads(text if text.strip() else "[]")
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise AtomError(f"{path}, line {error.lineno} is not JSON: {error.msg}.") from error
        yield from _json_lines(file)  # as `datasets` saves under this suffix
        return
    if isinstance(value, dict) and (key := _key_of_rows(file, value)) is not None:
        file.report.read_as(f"the JSON list under {key!r}")
        value = value[key]
    else:
        file.report.read_as("JSON")
    for number, item in enumerate(value if isinstance(value, list) else [value], 1):
        yield as_row(f"{path}, item {number}", item)


def _key_of_rows(file: File, wrapper: dict[str, Any]) -> str | None:
    """Where an object holds its list of rows. None if it is a row itself."""

    def is_usable(value: object) -> bool:
        return isinstance(value, dict) and file.schema.accepts(list(map(column_name, value)))

    lists = {key: items for key, items in wrapper.items() if isinstance(items, list)}
    usable = [key for key, items in lists.items() if any(map(is_usable, items))]
    if len(usable) > 1:
        raise AtomError(
            f"{file.path} holds rows under both {usable[0]!r} and {usable[1]!r}. Save each list "
            "as a file of its own."
        )
    if usable or is_usable(wrapper):
        return usable[0] if usable else None
    # Beside other fields, a list of strings is more likely tags than rows.
    rows = [key for key, items in lists.items() if len(wrapper) == 1 or dict in map(type, items)]
    return rows[0] if len(rows) == 1 else None


def _table(file: File) -> Iterator[Row]:
    with file.lines() as lines:
        yield from read_delimited(file.path, lines, file.schema, file.report)


def _parquet(file: File) -> Iterator[Row]:
    from pyarrow import ArrowException, parquet

    path = file.path
    file.report.read_as("Parquet")
    with path.open("rb") as stream:  # some name a file .gz for the compression inside it
        is_bare = stream.read(4) == b"PAR1"
    try:
        with path.open("rb") if is_bare else open_file(path) as stream:
            batches = parquet.ParquetFile(stream).iter_batches(256)
            for number, item in enumerate(chain.from_iterable(b.to_pylist() for b in batches), 1):
                yield as_row(f"{path}, row {number}", item)
    except ArrowException as error:
        raise AtomError(f"{path} is not a whole Parquet file: {error}") from error


def _saved_dataset(file: File) -> Iterator[Row]:
    import datasets  # slow to import

    file.report.read_as("a saved data set")
    folder = str(file.path.parent)
    try:
        yield from dataset_rows(folder, datasets.Dataset.load_from_disk(folder))
    except (ValueError, KeyError) as error:
        raise AtomError(f"{folder} is not a whole saved data set: {error}") from error


def dataset_rows(name: str, dataset: Dataset | IterableDataset) -> Iterator[Row]:
    """A class label is stored as a number, and means its name."""
    features = (dataset.features or {}).items()
    labels = {column: kind.names for column, kind in features if hasattr(kind, "int2str")}
    for number, item in enumerate(dataset, 1):
        for column, names in labels.items():
            item[column] = None if item[column] in (None, -1) else names[item[column]]
        yield as_row(f"{name}, row {number}", item)


READERS: dict[str, Callable[[File], Iterator[Row]]] = {
    ".txt": _text,
    ".md": _text,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": _table,
    ".tsv": _table,
    ".xlsx": lambda file: read_workbook(file.path, file.schema, file.report),
    ".parquet": _parquet,
}
