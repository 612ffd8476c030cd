"""Where data comes from: local files, folders and globs, or a data set on the hub."""

import dataclasses
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub.utils import HFValidationError, validate_repo_id

from atom_hf.data import hub_datasets
from atom_hf.data.config import SampleBy
from atom_hf.data.folders import SPLITS, by_split, data_files, root_of
from atom_hf.data.readers import READERS, is_saved_dataset, read_file, suffix_of
from atom_hf.data.rows import Report, Row, Schema
from atom_hf.files import digest_files
from atom_hf.modeling.errors import AtomError
from atom_hf.validation import Count, Many, Place, validated

logger = logging.getLogger(__name__)

EXAMPLES = "atom-examples"  # 36 model-written stories, with model-labelled words and summaries
EXAMPLES_FILE = Path(__file__).with_name("examples.jsonl")
# The splits to take, by preference, of a source that has several.
TRAIN, VALIDATION, TEST = ("train",), ("validation", "test"), ("test", "validation")


@dataclass(frozen=True)
class Source:
    path: Place
    tokens: Count | None = None  # its budget in a mixture
    records: Count | None = None  # read only this many, from the start
    text_column: str | None = None
    prompt_column: Many[str] | None = None  # several are joined
    response_column: str | None = None
    sample_by: SampleBy | None = None
    encoding: str | None = None
    exclude: Many[str] | None = None  # records that hold any of these are left out
    split: str | None = None
    # Hub data sets only.
    config: str | None = None
    revision: str | None = None
    data_files: Many[str] | None = None
    streaming: bool | None = None
    # Set by `locate`. Empty for a hub data set.
    files: tuple[Path, ...] = field(default=(), repr=False)
    validation_files: tuple[Path, ...] = field(default=(), repr=False)

    @classmethod
    def parse(cls, entry: object, **defaults: object) -> Source:
        """From a path, or a mapping of the fields above."""
        given = dict(entry) if isinstance(entry, dict) else {"path": str(entry)}
        if given.keys() - set(KEYS) or "path" not in given:
            raise AtomError(f"The source {entry} needs a path, and takes only {', '.join(KEYS)}.")
        values = {name: value for name, value in (defaults | given).items() if value is not None}
        return validated(cls, values, f"In the source {entry}, ")

    def describe(self) -> dict[str, object]:
        return {name: value for name in KEYS if (value := getattr(self, name)) is not None}

    @property
    def on_hub(self) -> bool:
        path = Path(self.path).expanduser()
        try:
            validate_repo_id(self.path)
        except HFValidationError:
            return False
        # "data/stories" is a mistyped folder, not an account's data set, if "data" is here.
        return not (path.exists() or path.parent.exists() or suffix_of(path) in READERS)

    def locate(self, examples: bool = False, splits: tuple[str, ...] = TRAIN) -> Source:
        """The same source with its files or commit, named so as to mean the same data later."""
        if self.path == EXAMPLES:
            return dataclasses.replace(self, files=(EXAMPLES_FILE,))
        if self.on_hub:
            pinned = dataclasses.replace(
                self, revision=hub_datasets.commit_of(self.path, self.revision)
            )
            if self.split or splits == TRAIN:
                return pinned
            split = hub_datasets.evaluation_split(self.path, splits, **pinned._hub_options())
            return dataclasses.replace(pinned, split=split)
        path = Path(self.path).expanduser().absolute()
        if path.is_file():
            return dataclasses.replace(self, path=str(path), files=(path,))
        files, skipped = data_files(str(path), examples)
        if not files:
            kinds = ", ".join(READERS)
            raise AtomError(f"{self.path} holds no data file (source code, {kinds}).")
        if skipped:
            logger.info(f"{self.path}: skipped {len(skipped)} file(s), such as {skipped[0].name}.")
        located = dataclasses.replace(self, path=str(path), files=tuple(files))
        found = by_split(files, root_of(str(path)))
        return located._one_split(found, splits) if len(found) > 1 else located

    def _one_split(self, found: dict[str, list[Path]], wanted: tuple[str, ...]) -> Source:
        split = SPLITS.get(self.split or next(name for name in wanted if name in found))
        if split not in found:
            raise AtomError(f"{self.path} has no split {self.split}, only {', '.join(found)}.")
        validation = found.get("validation", []) if wanted == TRAIN == (split,) else []
        fates = dict.fromkeys(found, "is left out") | {split: "is read"}
        if validation:
            fates["validation"] = "validates"
        logger.info(f"{self.path}: {', '.join(f'{name} {fate}' for name, fate in fates.items())}.")
        return dataclasses.replace(
            self, split=split, files=tuple(found[split]), validation_files=tuple(validation)
        )

    def validation(self) -> Source:
        """The validation split that `locate` found beside the training one."""
        whole = dataclasses.replace(self, tokens=None, records=None, exclude=None)
        return dataclasses.replace(whole, split="validation", files=self.validation_files)

    def identity(self) -> dict[str, object]:
        """What decides the rows of a located source."""
        if not self.files:
            return self.describe() | {"streaming": None}
        saved = [file.parent for file in self.files if is_saved_dataset(file)]
        shards = [shard for folder in saved for shard in sorted(folder.glob("data-*.arrow"))]
        content = digest_files([*self.files, *shards])
        return self.describe() | {"path": [content, *map(suffix_of, self.files)]}

    def rows(self, schema: Schema, report: Report) -> Iterator[Row]:
        """Of a located source."""
        for file in self.files:
            yield from read_file(file, schema, self.encoding or "utf-8", report)
        if not self.files:
            split, streaming = self.split or "train", bool(self.streaming)
            report.read_as(f"the {split} split of a hub data set")
            options = self._hub_options()
            yield from hub_datasets.hub_rows(self.path, split=split, streaming=streaming, **options)

    def excludes(self, text: str) -> bool:
        return any(phrase and phrase in text for phrase in self.exclude or ())

    def _hub_options(self) -> dict[str, object]:
        return {"name": self.config, "revision": self.revision, "data_files": self.data_files}


KEYS = tuple(item.name for item in dataclasses.fields(Source) if item.repr)
