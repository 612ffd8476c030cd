"""The data of a run folder of format 1, so that it resumes on the split that it began with.

That format held out a seeded draw of the distinct token sequences, read every file of a known
kind in a folder, and trained only on whole windows that did not overlap.
"""

import dataclasses
import hashlib
from pathlib import Path

import numpy as np

from atom_hf.data.encoding import Encoder
from atom_hf.data.folders import NOTICE, all_files
from atom_hf.data.readers import READERS, suffix_of
from atom_hf.data.records import Documents, Examples
from atom_hf.data.sources import Source
from atom_hf.data.store import Store, open_store
from atom_hf.files import digest
from atom_hf.training.data.corpus import Corpus, Data, SourceReport, index_records, within_budget

SHARE, MOST_TOKENS = 0.05, 500_000


@dataclasses.dataclass
class _Corpus(Corpus):
    keeps_remainder: bool = False

    @property
    def tokens(self) -> int:
        return min(self.total, len(self) * self.window) if self.window else self.total

    def __len__(self) -> int:
        if not self.window:
            return len(self.records)
        whole, remainder = divmod(self.total, self.window)
        return whole + (remainder > 1 and (self.keeps_remainder or not whole))

    def window_start(self, index: int, window: int) -> int:
        return index * window


def locate(source: Source) -> Source:
    if source.on_hub or not Path(place := source.locate().path).is_absolute():
        return source.locate()
    files = [Path(place)] if Path(place).is_file() else all_files(place)
    known = [file for file in files if suffix_of(file) in READERS.keys() - {".xlsx"}]
    known = [file for file in known if file == Path(place) or not NOTICE.match(file.name)]
    return dataclasses.replace(source, path=place, files=tuple(known or files))


def prepare(
    sources: list[Source],
    eval_sources: list[Source],
    encoder: Encoder,
    length: int,
    examples: bool,
    seed: int,
) -> Data:
    form = Examples(length) if examples else Documents(escaped=True)
    stores = [
        open_store(item, encoder, form) for item in (*map(_with_reserve, sources), *eval_sources)
    ]
    hashes = list(map(_hashes, stores))
    records = index_records(stores)
    records["key"] = np.concatenate(hashes)
    if eval_sources:
        validation = records[records["store"] >= len(sources)]
    else:
        closes = np.concatenate([[*store.index["closes"][:-1], True] for store in stores])
        validation = _hold_out(records, closes, seed)
    tables, reports = [], []
    for index, (source, store) in enumerate(zip([*sources, *eval_sources], stores, strict=True)):
        table, role = records[records["store"] == index], "validation"
        if index < len(sources):
            table, role = table[~np.isin(table["key"], validation["key"])], "train"
            tables.append(table := within_budget(table, source.tokens, whole=examples))
        name = digest(
            *(hashlib.sha256(part).hexdigest() for part in (store.tokens.data, hashes[index].data))
        )
        counts = dict(store.counts, tokens=int(table["length"].sum(dtype=np.int64)))
        reports.append(
            SourceReport(role=role, source=source.describe(), fingerprint=name, counts=counts)
        )
    window = None if examples else length
    return Data(
        _Corpus(stores, np.concatenate(tables), window),
        _Corpus(stores, validation, window, True),
        reports,
    )


def _with_reserve(source: Source) -> Source:
    budget = source.tokens and source.tokens + min(source.tokens // 4, 4 * MOST_TOKENS) + 4096
    return dataclasses.replace(source, tokens=budget)


def _hashes(store: Store) -> np.ndarray:
    """Of a story's own tokens, or of any other record's tokens and loss mask."""
    names, start = [], 0
    for length, is_story in store.index[["length", "is_story"]].tolist():
        tokens, mask = store.tokens[start : start + length], store.trained[start : start + length]
        data = tokens[mask > 0].tobytes() if is_story else tokens.tobytes() + mask.tobytes()
        names.append(hashlib.sha256(data).digest()[:8])
        start += length
    return np.frombuffer(b"".join(names), np.uint64)


def _hold_out(records: np.ndarray, closes: np.ndarray, seed: int) -> np.ndarray:
    by_document = closes.sum() * SHARE >= 1
    opens = np.roll(closes, 1) | (not by_document)
    starts = opens.nonzero()[0]
    _, distinct = np.unique(np.add.reduceat(records["key"], starts), return_index=True)
    most = min(max(1, int(len(distinct) * SHARE)), len(distinct) - 1)
    chosen = np.random.default_rng(seed).permutation(distinct)[:most]
    lengths = np.add.reduceat(records["length"], starts, dtype=np.int64)[chosen]
    chosen = chosen[lengths.cumsum() - lengths < MOST_TOKENS]
    return records[np.isin(opens.cumsum() - 1, chosen)]
