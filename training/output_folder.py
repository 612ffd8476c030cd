"""`--output_dir`: which run it holds, and how a new run takes the place of an old one.

A run that replaces another trains in the hidden folder `NEXT`, and leaves the old one alone. Once
its model is whole, one rename makes that folder `INCOMING`, which `atom_hf.load` prefers to the
folder around it. Then the old files are removed, the new ones copied out, and `INCOMING` goes.
"""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from atom_hf import modeling
from atom_hf.files import INCOMING, flush_to_disk
from atom_hf.formats.adapters import BASE_COPY, BASE_RECORD, find_base
from atom_hf.loading import MODEL_FILES
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.strict_loading import read_json
from atom_hf.run_record import RECIPE, RECORD
from atom_hf.training.checkpoints import checkpoint_folders, damaged_file, step_of
from atom_hf.training.config import TrainingConfig
from atom_hf.training.manifest import config_last, move_in
from atom_hf.training.progress import LOG
from atom_hf.training.record import extends
from atom_hf.training.run_folder import RunFolder

logger = logging.getLogger(__name__)

NEXT = ".next"
CODE = tuple(file.name for file in Path(modeling.__file__).parent.glob("[!_]*.py"))


class OutputFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.current = RunFolder(path)
        self.next, self.incoming = RunFolder(path / NEXT), RunFolder(path / INCOMING)

    def check(self, config: TrainingConfig) -> None:
        """The checks that need no data, so that they can come before the slow part."""
        if self.path.is_file():
            raise AtomError(f"--output_dir {self.path} is a file.")
        for origin in filter(None, (config.model, config.tokenizer)):
            self._refuse_origin(Path(origin).expanduser())
        # Beside the new model, any of these would be overwritten or be loaded as part of it.
        names = [*MODEL_FILES, *CODE, BASE_RECORD]
        record = self.current.record()
        if config.lora_rank and (config.overwrite or not self.current.has_work()):
            names.append(f"{BASE_COPY}/config.json")
        if config.overwrite:
            names += self.current.manifest()
        if not record:
            names += [RECORD, RECIPE, LOG]
            if not config.overwrite and (foreign := min(self.path.glob("[!.]*"), default=None)):
                raise AtomError(
                    f"{self.path} holds files that are not this run's (such as {foreign.name}). "
                    "Choose another --output_dir, or pass --overwrite to write among them."
                )
        if config.overwrite or not record.get("finished"):
            self.current.refuse_foreign_files(names)

    def _refuse_origin(self, origin: Path) -> None:
        """A run may not replace what it starts from: for an adapter, that includes the base."""
        folder, seen = origin, set()
        while folder.exists() and folder not in seen:
            seen.add(folder)
            if folder.resolve().is_relative_to(self.path.resolve()):
                base = f", an adapter of {folder}" if folder != origin else ""
                raise AtomError(
                    f"The run starts from {origin}{base}. Choose an --output_dir outside it."
                )
            if (adapter := folder / "adapter_config.json").exists():
                folder = Path(find_base(str(folder), read_json(adapter))).expanduser()

    def resumable(self, overwrite: bool) -> RunFolder | None:
        """The run that a command goes on with, or finds finished, if it is the same run."""
        if not overwrite:
            return next((run for run in (self.incoming, self.current) if run.has_work()), None)
        runs = (self.incoming, self.next, self.current)
        return next((run for run in runs if run.is_interrupted()), None)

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

    def claim(self, record: dict[str, Any], recipe: dict[str, Any], overwrite: bool) -> RunFolder:
        """Returns the folder in which this run starts or goes on."""
        self._finish_replacing()
        for run in (self.next, self.current) if overwrite else (self.current,):
            is_open = run.is_interrupted() if overwrite else run.has_work()
            if is_open and run.record()["identity"] == record["identity"]:
                run.move_model_in()
                if missing := run.missing_files():
                    if overwrite:
                        continue
                    run.reopen(missing)
                run.clear_staging()
                stored = run.recipe() or recipe
                wanted = stored | {name: recipe[name] for name in recipe.keys() & {"license"}}
                if wanted != run.recipe():
                    run.write_recipe(wanted)
                return run
        if self.current.has_work() and not overwrite:
            old, new = self.current.record()["identity"], record["identity"]
            changed = [name for name in sorted(old | new) if old.get(name) != new.get(name)]
            details = [f"{name} was {old.get(name)}, now {new.get(name)}" for name in changed]
            raise AtomError(
                f"{self.path} holds a different run: {'; '.join(details[:4])}. Choose another "
                "--output_dir, or pass --overwrite to replace it."
            )
        run = self.next if self.current.has_work() else self.current
        run.start(record, recipe)
        return run

    def is_extended_by(self, record: dict[str, Any]) -> bool:
        self._finish_replacing()
        return self.current.has_work() and extends(record, self.current.record())

    def continue_in(self, run: RunFolder, stable_steps: int) -> None:
        """Starts a longer run from the finished one's last checkpoint at the full rate, if any."""
        record = self.current.record()
        last = min(stable_steps, record.get("stable_steps", 0))
        usable = [path for path in checkpoint_folders(self.path) if step_of(path) <= last]
        logger.info(f"Extending the run in {self.path}, whose model stays until this one is whole.")
        if usable and not (run.has_work() or damaged_file(usable[-1])):
            staged = shutil.copytree(usable[-1], run.staging_path(usable[-1].name))
            move_in(staged, run.path / staged.name)

    def discard_if_worse(self, run: RunFolder) -> bool:
        """Removes a longer run that has not improved on the one that it extends."""
        old, new = (item.record()["results"].get("eval_loss") for item in (self.current, run))
        if is_worse := old is not None and new > old:
            shutil.rmtree(run.path)
        return is_worse

    def finalize(self, run: RunFolder) -> None:
        """Makes a finished run the one that the folder holds."""
        if run == self.next:
            self.current.refuse_foreign_files([*run.manifest(), *self.current.manifest()])
            run.clear_staging()
            run.path.rename(self.incoming.path)
            self._finish_replacing()

    def _finish_replacing(self) -> None:
        """Each step may be repeated, and `INCOMING` holds a whole model until the last."""
        old, new = self.current, self.incoming
        if not new.path.exists():
            return
        manifest = new.manifest()
        old.refuse_foreign_files([*manifest, *old.manifest()])
        if old.record() != new.record():
            old.clear()
            self._copy_out(RECORD)
        copied = [RECIPE, LOG, *config_last(manifest)]
        for name in copied:
            self._copy_out(name)
        # Checkpoints, and whatever the Trainer's callbacks wrote.
        in_place = {RECORD, *(Path(name).parts[0] for name in copied)}
        for path in sorted(new.path.iterdir()):
            if path.name not in in_place:
                move_in(path, self.path / path.name)
        new.path.rename(old.staging_path("replaced"))
        old.clear_staging()

    def _copy_out(self, name: str) -> None:
        staged = shutil.copyfile(self.incoming.path / name, self.current.staging_path("file"))
        flush_to_disk([staged])
        (self.path / name).parent.mkdir(exist_ok=True)
        staged.replace(self.path / name)
