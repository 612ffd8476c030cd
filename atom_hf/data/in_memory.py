"""Data that a Python program holds. It is written to the cache, and then read as any file is."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from atom_hf.data.cache import cache_root, cached
from atom_hf.data.readers import READERS, dataset_rows, suffix_of
from atom_hf.data.sources import EXAMPLES, KEYS
from atom_hf.files import digest_files
from atom_hf.modeling.errors import AtomError

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict
    from pandas import DataFrame

type Entry = str | dict[str, Any]  # a source, as a flag or a recipe gives it
type Data = (
    str | Path | Dataset | DatasetDict | DataFrame | Iterable[str | Path | Mapping[str, Any]]
)


def as_entries(data: Data) -> list[Entry]:
    """A list holds texts or rows, unless most of its items name files or hub data sets."""
    if isinstance(data, str | os.PathLike) or _is_mapped_source(data):
        return [_entry(data)]
    if isinstance(data, list | tuple) and data and 2 * sum(map(_is_source, data)) >= len(data):
        return [_entry(item) for item in data]
    if not isinstance(data, Iterable):
        raise AtomError(f"data must be paths, texts, rows or a table, not {type(data).__name__}.")
    is_split = isinstance(data, Mapping) and not any(isinstance(v, str) for v in data.values())
    if isinstance(data, Mapping) and not (is_split and "train" in data):
        raise AtomError("A dict of data needs splits, with one named train. Put rows in a list.")
    splits = data if isinstance(data, Mapping) else {"rows": data}
    with TemporaryDirectory(dir=cache_root()) as scratch:
        files = [_write(Path(scratch, f"{name}.jsonl"), rows) for name, rows in splits.items()]

        def keep(folder: Path) -> None:
            for file in files:
                shutil.move(file, folder)

        folder = cached("memory", (list(splits), digest_files(files)), keep)
    return [str(folder if is_split else folder / "rows.jsonl")]


def _entry(item: object) -> Entry:
    return {**item, "path": str(item["path"])} if isinstance(item, Mapping) else str(item)


def _is_mapped_source(item: object) -> bool:
    return isinstance(item, Mapping) and "path" in item and item.keys() <= set(KEYS)


def _is_source(item: object) -> bool:
    if not isinstance(item, str):
        return isinstance(item, os.PathLike) or _is_mapped_source(item)
    has_folder = "/" in item or os.sep in item
    if re.fullmatch(r"\S+", item) and (has_folder or suffix_of(Path(item)) in READERS):
        return True
    return item == EXAMPLES or os.path.exists(os.path.expanduser(item))  # noqa: PTH110, PTH111


def _write(path: Path, rows: Any) -> Path:
    if hasattr(rows, "iloc"):  # pandas
        rows.to_json(path, orient="records", lines=True, date_format="iso")
        return path
    if hasattr(rows, "features"):
        rows = (row.fields for row in dataset_rows("data", rows.with_format(None)))
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(json.dumps(row, default=_plain) + "\n" for row in rows)
    return path


def _plain(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)
