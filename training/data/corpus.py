"""Chooses the records to train and validate on, and serves them as sequences."""

import dataclasses
import logging
import math
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypedDict

import numpy as np

from atom_hf.data.answers import shared_labels
from atom_hf.data.encoding import Encoder
from atom_hf.data.examples import read_examples
from atom_hf.data.holdout import UNIT, Seen, Unit, hold_out, longest_part
from atom_hf.data.records import Documents, Examples, dropped
from atom_hf.data.rows import Report
from atom_hf.data.sources import Source
from atom_hf.data.store import Store, open_store
from atom_hf.modeling.errors import AtomError

logger = logging.getLogger(__name__)

RECORD = np.dtype([("store", "i2"), ("start", "i8"), ("length", "i4"), ("document", "u4"), *UNIT])


@dataclass
class Corpus:
    """Examples one by one or, given a `window`, documents joined and cut to that length."""

    stores: list[Store]
    records: np.ndarray  # of RECORD
    window: int | None

    @cached_property
    def ends(self) -> np.ndarray:
        return self.records["length"].cumsum(dtype=np.int64)

    @property
    def total(self) -> int:
        return int(self.ends[-1]) if len(self.records) else 0

    @property
    def tokens(self) -> int:
        """In one pass over the sequences."""
        overlap = max(0, len(self) - 1) if self.window else 0
        return self.total + overlap

    def __len__(self) -> int:
        if not self.window or not len(self.records):
            return len(self.records)
        return math.ceil((self.total - 1) / (self.window - 1))

    def window_start(self, index: int, window: int) -> int:
        """A window's first token carries no loss, so it is the last one of the window before."""
        return index * (window - 1)

    def __getitem__(self, index: int | np.integer) -> dict[str, np.ndarray]:
        if not self.window:
            store, start, length, *_ = self.records[index].item()
            span, source = slice(start, start + length), self.stores[store]
            return {"input_ids": source.tokens[span], "trained": source.trained[span]}
        begin = self.window_start(int(index), self.window)
        return {"input_ids": self._span(begin, begin + self.window)}

    def rotated(self, index: int, offset: int) -> np.ndarray:
        """A window of the same tokens, taken as a ring that starts at `offset`."""
        assert self.window
        begin = (offset + self.window_start(index, self.window)) % self.total
        end = begin + min(self.window, self.total)
        head = self._span(begin, end)
        return (
            head if end <= self.total else np.concatenate([head, self._span(0, end - self.total)])
        )

    def _span(self, begin: int, end: int) -> np.ndarray:
        first, last = self.ends.searchsorted([begin, end - 1], "right")
        parts = []
        for (store, start, length, *_), stop in zip(
            self.records[first : last + 1].tolist(), self.ends[first : last + 1], strict=True
        ):
            offset, tokens = stop - length, self.stores[store].tokens[start : start + length]
            parts.append(tokens[max(begin - offset, 0) : end - offset])
        return np.concatenate(parts)

    def spread(self, tokens: int) -> np.ndarray:
        """Evenly spaced indices of about that many tokens, or of all if there are fewer."""
        wanted = min(len(self), math.ceil(len(self) * tokens / self.tokens))
        return np.arange(wanted) * len(self) // wanted

    def sample(self, tokens: int) -> np.ndarray:
        """About that many tokens, from whole records all over the corpus."""
        whole = dataclasses.replace(self, window=None)
        return np.concatenate([whole[index]["input_ids"] for index in whole.spread(tokens)])


class SourceReport(TypedDict):
    """What run.json says of a source."""

    role: str  # "train" or "validation"
    source: dict[str, object]
    fingerprint: str
    counts: dict[str, int]


@dataclass(frozen=True)
class Data:
    train: Corpus
    validation: Corpus
    reports: list[SourceReport]
    seen: Seen = field(default_factory=Seen)  # once the model has been trained on it


def prepare(
    sources: list[Source],
    eval_sources: list[Source],
    encoder: Encoder,
    length: int,
    examples: bool,
    data_seed: int = 0,
    seen: Seen | None = None,
) -> Data:
    """Without evaluation sources, a share is held out, of what the model has not `seen`."""
    everything = [*map(_with_reserve, sources), *eval_sources]
    labels = _sheet_labels(sources) if examples and len(everything) > 1 else ()
    form = Examples(length, labels) if examples else Documents(longest_part(sources))
    stores = [open_store(source, encoder, form) for source in everything]
    records, seen = index_records(stores), seen or Seen()
    if examples:
        _split_by_response(records, stores)
    is_training = records["store"] < len(sources)
    validates = ~is_training if eval_sources else hold_out(records, data_seed, seen)
    validation = records[validates]
    leaks = np.zeros_like(validates)
    for name in ("key", "origin") if eval_sources else ():
        leaks |= is_training & np.isin(records[name], validation[name])
    if eval_sources and (known := seen.covers(validation).sum()):
        logger.warning(f"An earlier stage trained on {known:,} of the records in --eval_data.")
    elif not len(validation):
        why = "The model has been trained on all of it" if len(records) > 1 else "It is too small"
        logger.info(f"Nothing is held out for validation. {why}: pass --eval_data.")

    tables, reports = [], []
    for index, (source, store) in enumerate(zip([*sources, *eval_sources], stores, strict=True)):
        own, counts = records["store"] == index, store.counts.copy()
        if index < len(sources):
            counts["held out"] = int((own & validates).sum())
            counts["also in validation"] = int((own & leaks).sum())
            own &= ~validates & ~leaks
        tables.append(within_budget(records[own], source.tokens, whole=examples))
        counts["used"] = len(np.unique(tables[-1]["document"]))
        counts["tokens"] = int(tables[-1]["length"].sum(dtype=np.int64))
        role = "train" if index < len(sources) else "validation"
        reports.append(
            SourceReport(
                role=role,
                source=source.describe(),
                fingerprint=store.fingerprint,
                counts=dict(counts),
            )
        )
        _log(source, store, counts, form)
    del records
    if not len(train := np.concatenate(tables[: len(sources)])):
        raise AtomError(
            "Every training document is also in --eval_data, so none is left to train on."
        )
    if eval_sources:
        validation = np.concatenate(tables[len(sources) :])
    window, seen = None if examples else length, seen.after(train, validation)
    return Data(Corpus(stores, train, window), Corpus(stores, validation, window), reports, seen)


def _sheet_labels(sources: list[Source]) -> tuple[str, ...]:
    sheets = [source for source in sources if source.prompt_column or source.response_column]
    return shared_labels(read_examples(sheet, Report()) for sheet in sheets)


def _with_reserve(source: Source) -> Source:
    """Reads past a budget, so that it is still met after records are held out or left out."""
    if not source.tokens:
        return source
    return dataclasses.replace(source, tokens=source.tokens + source.tokens // 8 + 4096)


def index_records(stores: list[Store]) -> np.ndarray:
    records, done = np.empty(sum(len(store.index) for store in stores), RECORD), 0
    for number, store in enumerate(stores):
        index = store.index
        table, done = records[done : done + len(index)], done + len(index)
        for name in ("length", *dict(UNIT)):
            table[name] = index[name]
        table["store"] = number
        table["start"] = index["length"].cumsum(dtype=np.int64) - index["length"]
        table["document"] = index["closes"].cumsum() - index["closes"]
    return records


def _split_by_response(records: np.ndarray, stores: list[Store]) -> None:
    """Where most rows have one prompt ("Tell me a joke"), their responses decide the split."""
    keys, counts = np.unique(records["key"], return_counts=True)
    if counts.max() > max(2, len(records) / 2):
        for row in np.flatnonzero(records["key"] == keys[counts.argmax()]):
            store, start, length, *_ = records[row].item()
            whole = Unit.of(stores[store].tokens[start : start + length].tobytes().hex())
            records["key"][row] = records["origin"][row] = whole.key


def within_budget(table: np.ndarray, budget: int | None, whole: bool) -> np.ndarray:
    if budget is None:
        return table
    table = table[table["length"].cumsum(dtype=np.int64) - table["length"] < budget]
    if len(table) and not whole:
        table["length"][-1] -= max(0, table["length"].sum(dtype=np.int64) - budget)
    return table


def _log(source: Source, store: Store, counts: Counter[str], form: Documents | Examples) -> None:
    unit = "examples" if isinstance(form, Examples) else "documents"
    line = (
        f"{source.path}: {store.how_read}; {counts['used']:,} {unit}, {counts['tokens']:,} tokens"
    )
    if counts["held out"]:
        line += f"; {counts['held out']:,} {'' if unit == 'examples' else 'part(s) '}held out"
    if drops := dropped(counts, form):
        line += f"; dropped {drops}"
    logger.info(line)
    if spelled := counts["spelled end token"]:
        logger.warning(
            f"warning: {spelled:,} responses end in the end token's spelling, which the model will "
            "learn to write as text. Remove it: the real end token is added for you."
        )
    if counts["tokens"] < (source.tokens or 0):
        logger.warning(
            f"warning: {source.path} runs short, with {counts['tokens']:,} of the "
            f"{source.tokens:,} tokens budgeted."
        )
