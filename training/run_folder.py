"""One run's folder: what it records, which files are the run's, and how its model gets there."""

import json
import logging
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from atom_hf.files import digest_file, write_whole
from atom_hf.formats.adapters import BASE_COPY
from atom_hf.hub import card
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.strict_loading import read_json
from atom_hf.run_record import FORMAT, RECIPE, RECORD, read_recipe, read_record
from atom_hf.training import hosts
from atom_hf.training.checkpoints import checkpoint_folders, remove_checkpoint
from atom_hf.training.manifest import (
    STAGING,
    Manifest,
    config_last,
    file_names,
    matches,
    remove_unchanged,
    seal,
)
from atom_hf.training.progress import LOG

__all__ = ["FORMAT", "RunFolder"]

logger = logging.getLogger(__name__)

FORMAT_1_SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 50, "max_new_tokens": 400}


@dataclass(frozen=True)
class RunFolder:
    """Every change is recorded before it is made, so a run may be killed at any point.

    In the record, "files" is the manifest of the model's files. "finished" says that they are in
    place, and "pending" that training is over but moving them or writing the card is not.
    """

    path: Path

    @property
    def staged_model(self) -> Path:
        return self.path / STAGING / "model"

    def record(self) -> dict[str, Any]:
        """Empty if the folder is not a run's."""
        return read_record(self.path) or {}

    def recipe(self) -> dict[str, Any]:
        return read_recipe(self.path)

    def update(self, **changes: object) -> None:
        write_whole(self.path / RECORD, json.dumps(self.record() | changes, indent=2))

    def write_recipe(self, recipe: dict[str, Any]) -> None:
        write_whole(self.path / RECIPE, yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True))

    def has_work(self) -> bool:
        record = self.record()
        has_model = record.get("finished") or record.get("pending")
        return bool(has_model or (record and checkpoint_folders(self.path)))

    def is_interrupted(self) -> bool:
        record = self.record()
        return self.has_work() and (record.get("pending") or not record["finished"])

    def revisions(self) -> dict[str, str]:
        """The commits of this run's hub data sets, so that it resumes offline and on the same."""
        recipe, kinds = self.recipe(), ("tokenizer_data", "eval_data", "data")
        sources = [source for kind in kinds for source in recipe.get(kind, ())]
        return {source["path"]: source["revision"] for source in sources if "revision" in source}

    def manifest(self) -> Manifest:
        record = self.record()
        if isinstance(files := record.get("files", []), dict):
            return files
        # Format 1 recorded only names.
        names = [*files, card.CURVE] if files else []
        if record.get("keeps_base"):
            ours = ("*.py", "*config.json", "tokenizer.json", "model.safetensors", "*.jinja")
            base = self.path / BASE_COPY
            found = [file for pattern in (*ours, card.CARD) for file in base.glob(pattern)]
            names += [f"{BASE_COPY}/{file.name}" for file in found]
        return {name: self._digest_if_unedited(self.path / name) for name in names}

    def _digest_if_unedited(self, file: Path) -> str:
        """Format 1 wrote its record last, and chose no sampling settings but the Atom card's."""
        if not file.is_file():
            return ""
        seconds_newer = file.stat().st_mtime - (self.path / RECORD).stat().st_mtime
        is_edited = seconds_newer > 2  # FAT keeps times to two seconds
        if file.name == "generation_config.json" and not is_edited:
            incidental = ("_token_id", "transformers_version", "_from_model_config", "use_cache")
            config = read_json(file)
            chosen = {
                key: config[key] for key in config if config[key] and not key.endswith(incidental)
            }
            is_edited = chosen not in ({}, FORMAT_1_SAMPLING)
        return "" if is_edited and file.suffix != ".safetensors" else digest_file(file)

    def refuse_foreign_files(self, names: Iterable[str]) -> None:
        """Before files of these names are written or removed."""
        manifest = self.manifest()
        for name in sorted(set(names) - {card.CURVE}):
            if (file := self.path / name).exists() and not matches(file, manifest.get(name)):
                cause = "has been edited" if name in manifest else "is not this run's"
                raise AtomError(
                    f"{file} {cause}, and is in the new model's way. Choose another --output_dir, "
                    "or move it away and run the same command."
                )

    def start(self, record: dict[str, Any], recipe: dict[str, Any]) -> None:
        self.path.mkdir(exist_ok=True)
        self.clear()
        write_whole(self.path / RECORD, json.dumps(record, indent=2))
        self.write_recipe(recipe)

    def clear(self) -> None:
        """Removes what the run wrote, except the record, which the next run's replaces."""
        if not self.record():
            return
        remove_unchanged(self.path, self.manifest())
        for checkpoint in checkpoint_folders(self.path):
            remove_checkpoint(checkpoint)
        if card.is_replaceable(self.path / card.CARD):
            (self.path / card.CARD).unlink(missing_ok=True)
        for name in (LOG, RECIPE):
            (self.path / name).unlink(missing_ok=True)
        self.clear_staging()

    def clear_staging(self) -> None:
        if (self.path / STAGING).exists():
            shutil.rmtree(self.path / STAGING)

    def staging_path(self, name: str) -> Path:
        (self.path / STAGING).mkdir(exist_ok=True)
        return self.path / STAGING / name

    def add(self, staged: Path) -> None:
        """Moves in the files of a staging folder, which become the run's."""
        self.update(files={**self.manifest(), **seal(staged)})
        self._move_in(staged)

    def _move_in(self, staged: Path) -> None:
        for name in config_last(file_names(staged)):
            (self.path / name).parent.mkdir(exist_ok=True)
            (staged / name).replace(self.path / name)

    def keep_base(self, model: Path) -> None:
        """Copies an adapter's base model into the folder."""
        if not (self.path / BASE_COPY / "config.json").exists():
            staged = self.staging_path("copy")
            shutil.copytree(model, staged / BASE_COPY, copy_function=shutil.copyfile)
            self.refuse_foreign_files(file_names(staged))
            self.add(staged)

    def commit_model(self, results: dict[str, float]) -> None:
        """Accepts the staged model. From here on, the run needs no more training."""
        manifest = self.manifest()
        base = {name: manifest[name] for name in manifest if name.startswith(f"{BASE_COPY}/")}
        # A run that was finished once may still have some of that model's files.
        remove_unchanged(self.path, {name: manifest[name] for name in manifest.keys() - base})
        self.update(files={**base, **seal(self.staged_model)}, results=results, pending=True)
        self.move_model_in()

    def move_model_in(self) -> None:
        if (record := self.record()).get("pending") and not record["finished"]:
            self.refuse_foreign_files(file_names(self.staged_model))
            self._move_in(self.staged_model)
            self.update(finished=True)

    def missing_files(self) -> list[str]:
        """Those that have gone from a finished run's model."""
        record = self.record()
        names = record.get("files", ()) if record["finished"] else ()
        return [name for name in names if name != card.CURVE and not (self.path / name).exists()]

    def reopen(self, missing: list[str]) -> None:
        """Lets a finished run whose weights are gone go on from a checkpoint."""
        lost_weights = any(name.endswith(".safetensors") and "/" not in name for name in missing)
        if not (lost_weights and checkpoint_folders(self.path)):
            raise AtomError(
                f"{self.path} holds this run, finished, but {missing[0]} is missing. Restore that "
                "file, or pass --overwrite to train again."
            )
        self.refuse_foreign_files(name for name in self.manifest() if "/" not in name)
        self.update(files=self.manifest(), finished=False, pending=False)


@dataclass(frozen=True)
class RemoteRun(RunFolder):
    """What a run's folder said of it, for a process that may not be able to see that folder."""

    stored_record: dict[str, Any]
    stored_recipe: dict[str, Any]

    def record(self) -> dict[str, Any]:
        return self.stored_record

    def recipe(self) -> dict[str, Any]:
        return self.stored_recipe


def shared_run(run: RunFolder | None) -> RunFolder | None:
    """The first process's `run`, which the others may read but not change."""
    remote = hosts.from_first(lambda: run and RemoteRun(run.path, run.record(), run.recipe()))
    return run if hosts.is_first() else remote
