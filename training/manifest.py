"""Knows the files that a run wrote by their digests, and moves and removes no others."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from atom_hf.files import digest_file, flush_to_disk

logger = logging.getLogger(__name__)

# From a file's path within its folder to its SHA-256 or, in a checkpoint of format 1, its size.
Manifest = Mapping[str, str | int]

STAGING = ".staging"  # in a run folder: where files are written before they are moved into place
CONFIGS = ("config.json", "adapter_config.json")  # a folder with neither does not load


def file_names(folder: Path) -> list[str]:
    return sorted(
        path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()
    )


def seal(folder: Path) -> Manifest:
    """Flushes a folder's files to disk, and returns their digests."""
    names = file_names(folder)
    flush_to_disk(folder / name for name in names)
    return {name: digest_file(folder / name) for name in names}


def matches(file: Path, entry: str | int | None) -> bool:
    if entry is None or not file.is_file():
        return False
    return entry == (file.stat().st_size if isinstance(entry, int) else digest_file(file))


def config_last(names: Iterable[str]) -> list[str]:
    """The order in which to add a model's files, so that nothing loads until all are there."""
    return sorted(names, key=lambda name: (name in CONFIGS, Path(name).name in CONFIGS))


def remove_unchanged(folder: Path, manifest: Manifest) -> None:
    """Removes the listed files that are as they were written, and subfolders that this empties."""
    for name in reversed(config_last(manifest)):
        file = folder / name
        if not file.parent.resolve().is_relative_to(folder.resolve()):
            continue  # behind a link to another folder
        if matches(file, manifest[name]):
            file.unlink()
        if file.parent != folder:
            with suppress(OSError):  # not empty
                file.parent.rmdir()


def move_in(source: Path, target: Path) -> None:
    """Moves a file or folder. One that is there takes it in or, if names clash, is set aside."""
    is_folder = source.is_dir() and target.is_dir() and not target.is_symlink()
    if is_folder and not set(file_names(source)) & set(file_names(target)):
        for child in sorted(source.iterdir()):
            move_in(child, target / child.name)
        source.rmdir()
        return
    aside = target
    while aside.exists():
        aside = aside.with_name(f"{aside.name}.old")
    if aside != target:
        logger.warning(f"{target} was in the way, and is now {aside.name}.")
        target.rename(aside)
    source.rename(target)
