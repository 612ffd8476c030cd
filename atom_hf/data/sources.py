"""Where data comes from: local files, folders and globs, or a data set on the hub."""

import dataclasses
import glob
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from huggingface_hub.utils import HFValidationError, validate_repo_id

from atom_hf.data.readers import READERS, Row, Schema, format_of, hub_rows, read_file
from atom_hf.files import digest_files
from atom_hf.modeling.errors import AtomError

logger = logging.getLogger(__name__)

EXAMPLES = "atom-examples"
EXAMPLES_FILE = Path(__file__).with_name("examples.jsonl")
# Files that describe a folder's data, and are not part of it.
NOTICE = re.compile(r"(readme|licen[cs]e|copying|dataset_infos?)\.", re.IGNORECASE)


def count(value: object) -> int:
    """A positive whole number, which may be written 2M, 500k, 1.5B, 2_000 or 2e6."""
    text = str(value).replace(",", "").strip().lower()
    scale = {"k": 10**3, "m": 10**6, "b": 10**9}.get(text[-1:], 1)
    number = round(float(text[:-1] if scale > 1 else text) * scale, 3)
    if not (number >= 1 and number.is_integer()):
        raise ValueError(f"{value!r} is not a positive whole number")
    return int(number)


@dataclass(frozen=True)
class Source:
    path: str
    tokens: int | None = None  # its budget in a mixture
    records: int | None = None  # read only this many, from the start
    text_column: str | None = None
    encoding: str | None = None
    exclude: str | None = None  # records that hold this text are left out
    # Hub data sets only.
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    data_files: str | list[str] | None = None
    streaming: bool | None = None

    @classmethod
    def parse(cls, entry: Any, **defaults: Any) -> "Source":
        """From a path, or a mapping of the fields above."""
        given: dict[str, Any] = dict(entry) if isinstance(entry, dict) else {"path": str(entry)}
        names = [field.name for field in dataclasses.fields(cls)]
        if given.keys() - names or "path" not in given:
            raise AtomError(f"The source {entry} needs a path, and takes only {', '.join(names)}.")
        for name in given.keys() & {"tokens", "records"}:
            try:
                given[name] = count(given[name])
            except ValueError as error:
                raise AtomError(f"The source {given['path']} has bad {name}: {error}.") from error
        for name in given.keys() - {"tokens", "records"}:
            wanted = {"streaming": bool, "data_files": str | list}.get(name, str)
            if not isinstance(given[name], wanted):
                form = "true or false" if wanted is bool else "text (put it in quotes)"
                raise AtomError(f"In the source {entry}, {name} must be {form}.")
        return cls(**defaults | given)

    def describe(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    @property
    def on_hub(self) -> bool:
        path = Path(self.path).expanduser()
        try:
            validate_repo_id(self.path)
        except HFValidationError:
            return False
        # "data/stories" is a mistyped folder, not an account's data set, if "data" is here.
        looks_local = path.exists() or path.parent.exists() or format_of(path)
        return not looks_local

    def files(self) -> list[Path]:
        if self.path == EXAMPLES:
            return [EXAMPLES_FILE]
        if (path := Path(self.path).expanduser()).is_file():
            return [path]
        files = [file for file in self._found() if format_of(file) and not NOTICE.match(file.name)]
        if not files:
            raise AtomError(f"{self.path} holds no data file ({', '.join(READERS)}).")
        return files

    def _found(self) -> list[Path]:
        path = Path(self.path).expanduser()
        pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else str(path)
        if not (found := sorted(map(Path, glob.glob(pattern, recursive=True)))):  # noqa: PTH207
            raise AtomError(f"{self.path} does not exist. Hub data sets are named OWNER/NAME.")
        return [file for file in found if file.is_file()]

    def pinned(self) -> "Source":
        """The same source, named so that it means the same data elsewhere and later."""
        if self.path == EXAMPLES:
            return self
        if not self.on_hub:
            path = Path(self.path).expanduser().absolute()
            if not path.is_file() and (others := set(self._found()) - set(self.files())):
                logger.info(
                    f"{self.path}: skipped {len(others)} file(s), such as {min(others).name}."
                )
            return dataclasses.replace(self, path=str(path))
        if re.fullmatch("[0-9a-f]{40}", self.revision or ""):
            return self
        try:
            commit = HfApi().dataset_info(self.path, revision=self.revision).sha
        except Exception as error:  # the client's and its transport's errors share no base
            reason = str(error).strip().partition("\n")[0]
            raise AtomError(
                f"{self.path} is not a local path, and the hub did not give it as a data set "
                f"({reason}). Check the name, the revision and the connection."
            ) from error
        return dataclasses.replace(self, revision=commit)

    def identity(self) -> dict[str, Any]:
        """What decides the rows of a pinned source."""
        if self.on_hub:
            return self.describe()
        files = self.files()
        return self.describe() | {"path": [digest_files(files), *map(format_of, files)]}

    def rows(self, schema: Schema) -> Iterator[Row]:
        if self.on_hub:
            yield from hub_rows(
                self.path,
                name=self.config,
                split=self.split or "train",
                revision=self.revision,
                data_files=self.data_files,
                streaming=bool(self.streaming),
            )
        else:
            for file in self.files():
                yield from read_file(file, schema, self.encoding or "utf-8-sig")
