"""A source's tokens on disk: written once, in bounded memory, and read through a memory map."""

import json
import logging
import shutil
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike
from tqdm.auto import tqdm

from atom_hf.data.cache import cached
from atom_hf.data.encoding import Encoder
from atom_hf.data.holdout import UNIT
from atom_hf.data.records import Documents, Examples, Record, read_records
from atom_hf.data.rows import Report
from atom_hf.data.sources import Source
from atom_hf.files import digest_files

logger = logging.getLogger(__name__)

INDEX = np.dtype([("length", "i4"), ("closes", "?"), ("is_story", "?"), *UNIT])
FILES = ("tokens", "trained", "index")


class Store:
    """Records lie end to end in `tokens`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        summary = json.loads((folder / "summary.json").read_text())
        self.typecode: str = summary["typecode"]
        self.sizes: dict[str, int] = summary["sizes"]
        self.fingerprint: str = summary["fingerprint"]
        self.counts = Counter[str](summary["counts"])
        self.how_read: str = summary["how_read"]

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Store, (self.folder,)  # loader workers map the files again instead of copying them

    def _map(self, name: str, dtype: DTypeLike) -> np.ndarray:
        if not self.sizes[name]:
            return np.empty(0, dtype)
        return np.asarray(np.memmap(self.folder / name, dtype, "r"))  # a plain view slices faster

    @cached_property
    def tokens(self) -> np.ndarray:
        return self._map("tokens", self.typecode)

    @cached_property
    def trained(self) -> np.ndarray:
        """Each token's flag, as in `Labelled`. Empty for documents."""
        return self._map("trained", np.uint8)

    @property
    def index(self) -> np.ndarray:
        return self._map("index", INDEX)

    def is_whole(self) -> bool:
        files = {file.name: file.stat().st_size for file in self.folder.iterdir()}
        return all(files.get(name) == size for name, size in self.sizes.items())


def open_store(source: Source, encoder: Encoder, form: Documents | Examples) -> Store:
    templates = [item.template for item in encoder.renderers.values() if isinstance(form, Examples)]
    vocabulary = (encoder.specification, encoder.leading, encoder.ends)
    key = (source.identity(), vocabulary, templates, form, encoder.tidies)

    def build(folder: Path) -> None:
        logger.info(f"Tokenising {source.path}")
        report, typecode = Report(), "H" if len(encoder.tokenizer) <= 2**16 else "I"
        _write(folder, read_records(source, encoder, form, report), typecode)
        summary = {
            "typecode": typecode,
            "counts": report.counts,
            "how_read": str(report),
            "fingerprint": digest_files(folder / name for name in FILES),
            "sizes": {name: (folder / name).stat().st_size for name in FILES},
        }
        (folder / "summary.json").write_text(json.dumps(summary))

    store = Store(cached("tokens", key, build))
    if not store.is_whole():
        shutil.rmtree(store.folder)
        store = Store(cached("tokens", key, build))
    return store


def _write(folder: Path, records: Iterator[Record], typecode: str) -> None:
    with ExitStack() as stack:
        files = [stack.enter_context((folder / name).open("wb")) for name in FILES]
        bar = stack.enter_context(tqdm(unit=" tokens", unit_scale=True, leave=False, disable=None))
        while batch := list(islice(records, 64)):
            tokens, flags = array(typecode), array("B")
            for record in batch:
                tokens.fromlist(record.ids)
                flags.fromlist(record.trained or [])
            rows = [(len(item.ids), item.closes, item.is_story, *item.unit) for item in batch]
            parts = tokens.tobytes(), flags.tobytes(), np.array(rows, INDEX).tobytes()
            for file, part in zip(files, parts, strict=True):
                file.write(part)
            bar.update(len(tokens))
