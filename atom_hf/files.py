"""Writing files so that a crash or a full disk never leaves half of one, and naming content."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from atom_hf.modeling.errors import AtomError

INCOMING = ".incoming"


def current_folder(folder: Path) -> Path:
    """Where a folder's model is whole.

    While a run's files replace an earlier run's, and after a crash in that moment, this is the
    hidden folder that they are copied from.
    """
    return folder / INCOMING if (folder / INCOMING).is_dir() else folder


def flush_to_disk(files: Iterable[Path]) -> None:
    for path in files:
        with path.open("r+b") as file:
            os.fsync(file.fileno())


def write_text(path: Path, text: str) -> None:
    """The same bytes on every system. Windows's defaults are a local code page and CRLF."""
    path.write_text(text, encoding="utf-8", newline="\n")


def write_whole(path: Path, text: str) -> None:
    staging = path.with_name(f".{path.name}.partial")
    write_text(staging, text)
    flush_to_disk([staging])
    staging.replace(path)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a scratch folder that becomes `path` if the block succeeds. Overwrites nothing."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise AtomError(f"{path} already exists. Choose another name, or remove it first.")
    path = path.resolve()
    staging = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    staging.mkdir(parents=True)
    try:
        yield staging
        flush_to_disk(file for file in staging.rglob("*") if file.is_file())
        if path.exists():
            path.rmdir()
        staging.rename(path)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yields a scratch path that becomes `path` if the block succeeds. Overwrites nothing."""
    if path.exists():
        raise AtomError(f"{path} already exists. Choose another name, or remove it first.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(".partial", f".{path.name}.", path.parent) as folder:
        yield (staging := Path(folder, path.name))
        flush_to_disk([staging])
        staging.rename(path)


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()


def digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_files(files: Iterable[Path]) -> str:
    """A name for the files' content, whatever they are called and wherever they lie."""
    return digest(*map(digest_file, files))
