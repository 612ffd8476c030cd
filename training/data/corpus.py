"""Chooses the records to train and validate on, and serves them as sequences."""

import dataclasses
import logging
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from atom_hf.data.sources import Source
from atom_hf.data.store import Store, open_store
from atom_hf.modeling.errors import AtomError

logger = logging.getLogger(__name__)

HELD_OUT_SHARE = 0.05
HELD_OUT_TOKENS = 500_000
DROPS = ("empty", "broken", "too long", "excluded", "also in validation")
RECORD = np.dtype(
    [("store", "i4"), ("start", "i8"), ("length", "i8"), ("hash", "u8"), ("closes", "?")]
)


@dataclass
class Corpus:
    """Examples one by one or, given a `window`, documents joined and cut to that length."""

    stores: list[Store]
    records: np.ndarray  # of RECORD
    window: int | None
    keep_remainder: bool = False

    @cached_property
    def _ends(self) -> np.ndarray:
        return self.records["length"].cumsum()

    @property
    def tokens(self) -> int:
        total = int(self._ends[-1]) if len(self.records) else 0
        return min(total, len(self) * self.window) if self.window else total

    def __len__(self) -> int:
        if not self.window or not len(self.records):
            return len(self.records)
        whole, remainder = divmod(int(self._ends[-1]), self.window)
        return whole + (remainder > 1 and (self.keep_remainder or not whole))

    def __getitem__(self, index: int | np.integer) -> dict[str, np.ndarray]:
        if not self.window:
            store, start, length, *_ = self.records[index].item()
            span, source = slice(start, start + length), self.stores[store]
            return {"input_ids": source.tokens[span], "trained": source.trained[span]}
        begin, end = index * self.window, (index + 1) * self.window
        first, last = self._ends.searchsorted([begin, end - 1], "right")
        parts = []
        for (store, start, length, *_), stop in zip(
            self.records[first : last + 1].tolist(), self._ends[first : last + 1], strict=True
        ):
            offset, tokens = stop - length, self.stores[store].tokens[start : start + length]
            parts.append(tokens[max(begin - offset, 0) : end - offset])
        return {"input_ids": np.concatenate(parts)}

    def spread(self, tokens: int) -> np.ndarray:
        """Evenly spaced indices of about that many tokens, or of all if there are fewer."""
        wanted = min(len(self), math.ceil(len(self) * tokens / self.tokens))
        return np.arange(wanted) * len(self) // wanted

    def sample(self, tokens: int) -> np.ndarray:
        """About that many tokens, from whole records all over the corpus."""
        whole = dataclasses.replace(self, window=None)
        return np.concatenate([whole[index]["input_ids"] for index in whole.spread(tokens)])


@dataclass(frozen=True)
class Data:
    train: Corpus
    validation: Corpus
    reports: list[dict[str, Any]]  # per source: its fingerprint, and what became of its rows


def prepare(
    sources: list[Source],
    eval_sources: list[Source],
    tokenizer: Any,
    length: int,
    examples: bool,
    seed: int,
) -> Data:
    """Without evaluation sources, a seeded share of the records is held out."""
    everything = [*map(_with_reserve, sources), *eval_sources]
    stores = [open_store(source, tokenizer, length if examples else None) for source in everything]
    counts = [dict(store.summary["counts"]) for store in stores]
    tables = [_records(index, store) for index, store in enumerate(stores)]
    for source, table, tally in zip(everything, tables, counts, strict=True):
        if not len(table):
            raise AtomError(f"{source.path} has no usable {_advice(tally, examples, length)}")

    if eval_sources:
        validation = np.concatenate(tables[len(sources) :])
    else:
        validation = _hold_out(np.concatenate(tables), seed)
    for index, source in enumerate(sources):
        shared = np.isin(tables[index]["hash"], validation["hash"])
        held = 0 if eval_sources else int((validation["store"] == index).sum())
        counts[index] |= {"held out": held, "also in validation": int(shared.sum()) - held}
        tables[index] = _within(tables[index][~shared], source.tokens, whole=examples)
    train = np.concatenate(tables[: len(sources)])
    if not len(train):
        raise AtomError(
            "Every training document is also in --eval_data, so none is left to train on."
        )

    reports = []
    for index, source in enumerate([*sources, *eval_sources]):
        table = tables[index]
        used = {"used": int(table["closes"][:-1].sum()) + bool(len(table))}
        used["tokens"] = int(table["length"].sum())
        reports.append(
            {
                "role": "train" if index < len(sources) else "validation",
                "source": source.describe(),
                "fingerprint": stores[index].summary["fingerprint"],
                "counts": counts[index] | used,
            }
        )
        _tell(source, counts[index] | used, "examples" if examples else "documents", length)
    window = None if examples else length
    return Data(Corpus(stores, train, window), Corpus(stores, validation, window, True), reports)


def _with_reserve(source: Source) -> Source:
    """Reads past a budget, so that it is still met after records are held out or left out."""
    if not source.tokens:
        return source
    reserve = min(source.tokens // 4, 4 * HELD_OUT_TOKENS) + 4096
    return dataclasses.replace(source, tokens=source.tokens + reserve)


def _records(index: int, store: Store) -> np.ndarray:
    table = np.empty(len(store.lengths), RECORD)
    table["store"], table["length"], table["hash"] = index, store.lengths, store.hashes
    table["start"] = table["length"].cumsum() - table["length"]
    table["closes"] = store.closes
    table["closes"][-1:] = True  # where a budget cut the last document short
    return table


def _hold_out(records: np.ndarray, seed: int) -> np.ndarray:
    """A random few of the distinct documents. With only one short one, none."""
    # Of a few long books, one would be too much to give up, so there the parts are chosen.
    by_document = records["closes"].sum() * HELD_OUT_SHARE >= 1
    opens = np.roll(records["closes"], 1) | (not by_document)
    starts = opens.nonzero()[0]
    _, distinct = np.unique(np.add.reduceat(records["hash"], starts), return_index=True)
    most = min(max(1, int(len(distinct) * HELD_OUT_SHARE)), len(distinct) - 1)
    chosen = np.random.default_rng(seed).permutation(distinct)[:most]
    lengths = np.add.reduceat(records["length"], starts)[chosen]
    chosen = chosen[lengths.cumsum() - lengths < HELD_OUT_TOKENS]
    return records[np.isin(opens.cumsum() - 1, chosen)]


def _within(table: np.ndarray, budget: int | None, whole: bool) -> np.ndarray:
    if budget is None:
        return table
    table = table[table["length"].cumsum() - table["length"] < budget]
    if len(table) and not whole:
        table["length"][-1] -= max(0, table["length"].sum() - budget)
    return table


def _drops(counts: dict[str, int], length: int) -> str:
    names = {"too long": f"too long (over {length} tokens)"}
    return ", ".join(f"{counts[why]:,} {names.get(why, why)}" for why in DROPS if counts.get(why))


def _advice(counts: dict[str, int], examples: bool, length: int) -> str:
    problem = f"{'example' if examples else 'text'}: {_drops(counts, length) or 'it is empty'}."
    if counts.get("too long"):
        return f"{problem} Shorten them, or raise --sequence_length if the model allows."
    if counts.get("broken"):
        return (
            f"{problem} A row needs a prompt and a response, and raw text needs a Story: line in "
            "each record. For plain text, use pretrain."
        )
    return problem


def _tell(source: Source, counts: dict[str, int], unit: str, length: int) -> None:
    line = f"{source.path}: {counts['used']:,} {unit}, {counts['tokens']:,} tokens"
    if counts.get("held out"):
        line += f"; {counts['held out']:,} held out"
    if drops := _drops(counts, length):
        line += f"; dropped {drops}"
    logger.info(line)
    if spelled := counts.get("spelled end token"):
        logger.info(
            f"warning: {spelled:,} responses end in the end token's spelling, which the model will "
            "learn to write as text. Remove it: the real end token is added for you."
        )
    if counts["tokens"] < (source.tokens or 0):
        logger.info(
            f"warning: {source.path} runs short, with {counts['tokens']:,} of the "
            f"{source.tokens:,} tokens budgeted, so its share of the mixture is smaller."
        )
