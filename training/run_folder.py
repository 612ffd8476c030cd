"""The output folder: whose it is, what it records, and how the final model lands in it."""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from atom_hf import modeling
from atom_hf.files import flush_to_disk, write_whole
from atom_hf.formats.adapters import BASE_COPY
from atom_hf.hub import card
from atom_hf.loading import MODEL_FILES
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.strict_loading import read_json
from atom_hf.training.checkpoints import checkpoint_folders, is_complete
from atom_hf.training.progress import LOG

logger = logging.getLogger(__name__)

FORMAT = 2
RECORD = "run.json"
RECIPE = "recipe.yaml"
STAGING = ".final"
CODE = tuple(file.name for file in Path(modeling.__file__).parent.glob("[!_]*.py"))
WRITTEN = (*MODEL_FILES, *CODE, RECORD, RECIPE, LOG, card.CURVE, BASE_COPY, "checkpoint-[0-9]*")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def record(self) -> dict[str, Any] | None:
        if not (self.path / RECORD).exists():
            return None
        record = read_json(self.path / RECORD)
        if not isinstance(record, dict) or not record.keys() >= {"identity", "format"}:
            return None
        if record["format"] > FORMAT:
            raise AtomError(f"{self.path} was written by a newer atom-hf. Upgrade to open it.")
        return record

    def _recipe(self) -> dict[str, Any]:
        is_there = self.record() and (self.path / RECIPE).exists()
        return dict(yaml.safe_load((self.path / RECIPE).read_bytes()) or {}) if is_there else {}

    def revisions(self) -> dict[str, str]:
        """The commits of this run's hub data sets, so that it resumes offline and on the same."""
        recipe, kinds = self._recipe(), ("tokenizer_data", "eval_data", "data")
        sources = [source for kind in kinds for source in recipe.get(kind, ())]
        return {source["path"]: source["revision"] for source in sources if "revision" in source}

    def moments(self) -> str | None:
        """How a run under way stores AdamW's state, which no new default or machine changes."""
        return self._recipe().get("moments", "fp32") if checkpoint_folders(self.path) else None

    def refuse_strangers(self, overwrite: bool) -> None:
        """The check that needs no data, so that it can come before the slow part."""
        if self.path.is_file():
            raise AtomError(f"--output_dir {self.path} is a file.")
        if self.record():
            return
        for pattern in WRITTEN if overwrite else ("[!.]*",):
            if stranger := min(self.path.glob(pattern), default=None):
                mend = "move it away" if overwrite else "pass --overwrite to write among them"
                raise AtomError(
                    f"{self.path} holds files that are not this run's (such as {stranger.name}). "
                    f"Choose another --output_dir, or {mend}."
                )

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise AtomError(f"Another process is training in {self.path}.") from None
        try:
            yield
        finally:
            lock.release()

    def claim(self, record: dict[str, Any], recipe: dict[str, Any], overwrite: bool) -> None:
        """Makes the folder this run's, leaving only checkpoints that it can resume from."""
        earlier = self.record()
        if earlier and not overwrite:
            old, new = earlier["identity"], record["identity"]
            changed = [name for name in sorted(old | new) if old.get(name) != new.get(name)]
            has_work = earlier["finished"] or checkpoint_folders(self.path)
            if changed and has_work:
                details = [f"{name} was {old.get(name)}, now {new.get(name)}" for name in changed]
                raise AtomError(
                    f"{self.path} holds a different run: {'; '.join(details[:4])}. Choose another "
                    "--output_dir, or pass --overwrite to replace it."
                )
            if not changed:
                if not all((self.path / name).exists() for name in earlier.get("files", ())):
                    self.update(finished=False)
                    earlier["finished"] = False
                for checkpoint in checkpoint_folders(self.path):
                    if not earlier["finished"] and not is_complete(checkpoint):
                        shutil.rmtree(checkpoint)
                return
        self._clear(earlier or {})
        write_whole(self.path / RECORD, json.dumps(record, indent=2))
        write_whole(self.path / RECIPE, yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True))

    def _clear(self, earlier: dict[str, Any]) -> None:
        """Removes an earlier run or model, and nothing else."""
        for checkpoint in checkpoint_folders(self.path):
            shutil.rmtree(checkpoint)
        if earlier.get("keeps_base"):
            shutil.rmtree(self.path / BASE_COPY, ignore_errors=True)
        for pattern in (*MODEL_FILES, LOG, card.CURVE, *earlier.get("files", ())):
            for file in self.path.glob(Path(pattern).name):
                file.unlink()

    def update(self, **changes: Any) -> None:
        write_whole(self.path / RECORD, json.dumps((self.record() or {}) | changes, indent=2))

    def describe(self, model: Any, tokenizer: Any, results: dict[str, Any]) -> None:
        """Writes the model card, unless the one there is the user's."""
        if card.is_replaceable(self.path / card.CARD):
            run = card.Run((self.record() or {}) | {"results": results}, self._recipe())
            write_whole(self.path / card.CARD, card.write_card(model, tokenizer, run))
        else:
            logger.info(f"Keeping your {card.CARD}, which does not know this run's results.")

    def describe_copy(self, folder: Path, model: Any, tokenizer: Any) -> None:
        """Gives a converted or exported copy of this run's model a card with the run's results."""
        try:
            record, recipe = self.record(), self._recipe()
        except (ValueError, yaml.YAMLError) as error:
            logger.info(f"Writing no model card, since the run's record cannot be read: {error}")
            return
        if record and record["finished"] and recipe:
            gguf_files = tuple(file.name for file in folder.glob("*.gguf"))
            run = card.Run(record, recipe, is_copy=True)
            write_whole(folder / card.CARD, card.write_card(model, tokenizer, run, gguf_files))
            if (self.path / card.CURVE).exists():
                shutil.copyfile(self.path / card.CURVE, folder / card.CURVE)

    def land(self, results: dict[str, Any]) -> None:
        """Moves the staged model in. The config goes last: until then the folder does not load."""
        files = sorted(
            (self.path / STAGING).iterdir(),
            key=lambda file: file.name in ("config.json", "adapter_config.json"),
        )
        flush_to_disk(files)
        for file in files:
            file.replace(self.path / file.name)
        (self.path / STAGING).rmdir()
        self.update(finished=True, results=results, files=[file.name for file in files])
