"""Which files of a folder or glob are data, and which split each belongs to."""

import glob
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

from atom_hf.data.readers import READERS, SAVED_DATASET, is_saved_dataset, suffix_of
from atom_hf.modeling.errors import AtomError

PROSE = (".txt", ".md", "")
# Files that describe a folder's data, and the lock file of a workbook that is open.
NOTICE = re.compile(r"(readme|licen[cs]e|copying|dataset_(infos?|dict))(\.|$)|~\$", re.IGNORECASE)
# A subfolder with one of these is a run, a model, a tokenizer or a Python environment.
NOT_DATA = ("run.json", "tokenizer.json", "adapter_config.json", "model.gguf", "pyvenv.cfg")
ANNOTATED = re.compile(rb'\{"words": \[.*?\], "features": \[.*?\], "sentence": ')
SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation")
SPLIT_NAME = re.compile(f"(?<![a-z])({'|'.join(SPLITS)})(?![a-z])")


def all_files(place: str) -> list[Path]:
    """Those under a folder or matched by a glob, but for hidden ones."""
    path = Path(place)
    pattern = f"{glob.escape(place)}/**" if path.is_dir() else place
    if not (found := sorted(map(Path, glob.glob(pattern, recursive=True)))):  # noqa: PTH207
        if path.is_dir():
            return []
        raise AtomError(f"{place} does not exist. Hub data sets are named OWNER/NAME.")
    return [file for file in found if file.is_file()]


def root_of(place: str) -> Path:
    path = Path(place)
    return next(folder for folder in (path, *path.parents) if folder.is_dir())


def data_files(place: str, examples: bool) -> tuple[list[Path], list[Path]]:
    """Returns (the files to read, those that are skipped)."""
    root, found = root_of(place), all_files(place)
    outside = {file.parent for file in found if file.name in NOT_DATA} - {root}
    saved = {file.parent for file in found if is_saved_dataset(file)}
    found = [file for file in found if file.parent not in saved or file.name == SAVED_DATASET]
    files = [file for file in found if not NOTICE.match(file.name)]
    files = [file for file in files if outside.isdisjoint(file.parents)]
    names_a_kind = not Path(place).is_dir() and not glob.has_magic(Path(place).suffix or "*")
    if not names_a_kind:
        files = _main_kind(files)
    if not examples:  # `annotate` wrote these from the very stories that lie beside them
        files = [file for file in files if not _is_annotated(file)] or files
    return files, sorted(set(found) - set(files))


def _main_kind(files: list[Path]) -> list[Path]:
    """A data folder without its scripts, or a code folder without its settings."""
    prose = {file for file in files if suffix_of(file) in PROSE and _may_be_text(file)}
    rows = {file for file in files if suffix_of(file) in READERS} - prose
    code = {file for file in files if _is_code(suffix_of(file))} - prose - rows
    is_code = _size(code) > max(_size(rows), _size(prose) / 4)
    return sorted(prose | (code if is_code else rows))


def _size(files: set[Path]) -> int:
    return sum(file.stat().st_size for file in files)


@cache
def _is_code(suffix: str) -> bool:
    from pygments.lexers import find_lexer_class_for_filename  # slow to import

    return suffix not in READERS and bool(find_lexer_class_for_filename(f"name{suffix}"))


def _start_of(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(4096)


def _may_be_text(file: Path) -> bool:
    return bool(file.suffix) or b"\0" not in _start_of(file)  # a program has no suffix either


def _is_annotated(file: Path) -> bool:
    return file.suffix.lower() == ".jsonl" and bool(ANNOTATED.match(_start_of(file)))


def by_split(files: list[Path], root: Path) -> dict[str, list[Path]]:
    """A name counts as a split's only beside its twin: `a-train.csv` with `a-test.csv`."""
    named = {file: _split_name(file, root) for file in files if not _is_code(suffix_of(file))}
    twins = defaultdict(set)
    for pattern, split in named.values():
        twins[pattern].add(split)
    splits = defaultdict(list)
    for file in files:
        pattern, split = named.get(file, ("", "train"))
        splits[split if "train" in twins[pattern] else "train"].append(file)
    return splits


def _split_name(file: Path, root: Path) -> tuple[str, str]:
    """Returns (the path around the split's name, the split)."""
    path = file.relative_to(root).as_posix().lower()
    if not (match := SPLIT_NAME.search(path)):
        return path, "train"
    rest = re.sub(r"-of-|[\d_-]|\.\w+", "", path[match.end() :].partition("/")[0])  # less shards
    return f"{path[: match.start()]}*{rest}", SPLITS[match[1]]
