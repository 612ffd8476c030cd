"""A source's tokens on disk: written once, in bounded memory, and read through a memory map."""

import hashlib
import json
import logging
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import chain, compress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from filelock import FileLock
from huggingface_hub.constants import HF_HOME
from tqdm import tqdm

from atom_hf.data.documents import read_passages
from atom_hf.data.encoding import Encoder, Labelled
from atom_hf.data.examples import Example, conversation_template, read_examples
from atom_hf.data.sources import Source
from atom_hf.files import digest, digest_files, new_folder
from atom_hf.modeling import prompts
from atom_hf.modeling.generation import LONGEST_TOKEN
from atom_hf.stories import text

logger = logging.getLogger(__name__)

BATCH_CHARACTERS = 2**20
T = TypeVar("T")


class Store:
    """Records lie end to end in `tokens`. A record is an example, a document or a part of one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.summary = json.loads((folder / "summary.json").read_text())

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.folder,)  # loader workers map the files again instead of copying them

    def _map(self, name: str, dtype: Any) -> np.ndarray:
        path = self.folder / name
        if not path.stat().st_size:
            return np.empty(0, dtype)
        return np.asarray(np.memmap(path, dtype, "r"))  # a plain view is much faster to slice

    @cached_property
    def tokens(self) -> np.ndarray:
        return self._map("tokens", self.summary["dtype"])

    @cached_property
    def trained(self) -> np.ndarray:
        """Each token's flag, as in `Labelled`. Empty for documents."""
        return self._map("trained", np.uint8)

    @property
    def lengths(self) -> np.ndarray:
        return self._map("lengths", np.int64)

    @property
    def hashes(self) -> np.ndarray:
        return self._map("hashes", np.uint64)

    @property
    def closes(self) -> np.ndarray:
        return self._map("closes", np.bool_)

    def is_whole(self) -> bool:
        sizes = self.summary["sizes"].items()
        files = {file.name: file.stat().st_size for file in self.folder.iterdir()}
        return all(files.get(name) == size for name, size in sizes)


def cached(name: str, key: object, build: Callable[[Path], None]) -> Path:
    """A cache folder, built by one process if it is absent. A change of this code rebuilds it."""
    here = Path(__file__).resolve().parent
    code = digest_files([*sorted(here.glob("*.py")), Path(prompts.__file__), Path(text.__file__)])
    root = Path(os.environ.get("ATOM_HF_CACHE") or Path(HF_HOME, "atom-hf"))
    folder = root / f"{name}-{digest(key, code)[:24]}"
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            for abandoned in root.glob(f".{folder.name}.*.partial"):
                shutil.rmtree(abandoned)
            with new_folder(folder) as staging:
                build(staging)
    return folder


def open_store(source: Source, tokenizer: Any, example_limit: int | None = None) -> Store:
    """The documents of a source or, given their length limit, its instruction examples."""
    encoder = Encoder(tokenizer)
    template = example_limit and conversation_template(tokenizer)
    vocabulary = (encoder.specification, encoder.leading, encoder.end)
    key = (source.identity(), vocabulary, template, example_limit)

    def build(folder: Path) -> None:
        logger.info(f"Tokenising {source.path}")
        counts: Counter[str] = Counter()
        records = labelled_records(source, tokenizer, example_limit, counts)
        _write(folder, records, counts, "uint16" if len(tokenizer) <= 2**16 else "uint32")

    store = Store(cached("tokens", key, build))
    if not store.is_whole():
        shutil.rmtree(store.folder)
        store = Store(cached("tokens", key, build))
    return store


def labelled_records(
    source: Source, tokenizer: Any, example_limit: int | None, counts: Counter[str]
) -> Iterator[Labelled]:
    """The usable records, up to the source's limits. `counts` says what became of its rows."""
    encoder, dropped = Encoder(tokenizer), Counter[str]()
    items: Iterator[Any]
    pairs: Iterator[tuple[Any, Labelled]]
    if example_limit:
        items = read_examples(source, tokenizer, dropped)
        pairs = _encoded(items, _characters, partial(_encode_examples, encoder, example_limit))
    else:
        items = read_passages(source, dropped)
        pairs = _encoded(items, lambda item: len(item.text), encoder.passages)
    item: Any
    for item, record in pairs:
        counts["read"] += record.closes
        if example_limit and len(record.ids) > example_limit:
            counts["too long"] += 1
        else:
            counts["tokens"] += len(record.ids)
            if example_limit:
                counts[item.kind] += 1
            yield record
        if counts["read"] == source.records or counts["tokens"] >= (source.tokens or np.inf):
            break
    counts += dropped


def _characters(example: Example) -> int:
    return sum(len(segment.text) for segment in example.segments)


def _encode_examples(encoder: Encoder, limit: int, examples: list[Example]) -> list[Labelled]:
    """One that cannot fit is not tokenised, which would take a hundred bytes a character."""
    may_fit = [_characters(example) <= limit * LONGEST_TOKEN for example in examples]
    encoded = iter(encoder.examples(list(compress(examples, may_fit))))
    return [next(encoded) if fits else Labelled([0] * (limit + 1)) for fits in may_fit]


def _encoded(
    items: Iterator[T], size: Callable[[T], int], encode: Callable[[list[T]], list[Labelled]]
) -> Iterator[tuple[T, Labelled]]:
    """Reading and writing go on while the tokenizer, which frees the GIL, does the next batch."""
    with ThreadPoolExecutor(1) as pool:
        previous: list[T] = []
        pending = pool.submit(encode, previous)
        for batch in chain(_batches(items, size), [[]]):
            finished, pending = pending, pool.submit(encode, batch)
            yield from zip(previous, finished.result(), strict=True)
            previous = batch


def _batches(items: Iterator[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    batch: list[T] = []
    total, limit = 0, 2**14  # small at first, so that a small budget reads little
    for item in items:
        batch.append(item)
        if (total := total + size(item) + 64) >= limit:
            yield batch
            batch, total, limit = [], 0, min(2 * limit, BATCH_CHARACTERS)
    yield batch


def _write(folder: Path, records: Iterable[Labelled], counts: Counter[str], dtype: str) -> None:
    names = ("tokens", "trained", "lengths", "hashes", "closes")
    with ExitStack() as stack:
        files = [stack.enter_context((folder / name).open("wb")) for name in names]
        bar = stack.enter_context(tqdm(unit=" tokens", unit_scale=True, leave=False, disable=None))
        for ids, trained, closes, start in records:
            tokens, mask = np.array(ids, dtype), bytes(trained or ())
            name = hashlib.sha256(tokens[start:].tobytes() + mask * (not start)).digest()[:8]
            parts = (tokens.tobytes(), mask, np.int64(len(ids)).tobytes(), name, bytes([closes]))
            for file, part in zip(files, parts, strict=True):
                file.write(part)
            bar.update(len(ids))
    summary = {
        "dtype": dtype,
        "counts": counts,
        "fingerprint": digest_files([folder / "tokens", folder / "hashes"]),
        "sizes": {name: (folder / name).stat().st_size for name in names},
    }
    (folder / "summary.json").write_text(json.dumps(summary))
