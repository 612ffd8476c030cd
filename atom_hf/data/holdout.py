"""Chooses the validation split by a hash of the text, so that every stage of training agrees."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from atom_hf.data.documents import Passage, cut_into_parts, read_passages
from atom_hf.data.rows import Report
from atom_hf.data.sources import Source

SHARE = 0.05
SHARE_RANGE = (0.035, 0.07)  # within which the hash alone decides
LARGEST_UNIT = 0.04  # of all the text; a longer document is cut into parts
PART_RANGE = (128, 8192)  # characters


class Unit(NamedTuple):
    """What the split knows of a record."""

    key: int  # the hash of its text. Records that share one lie on the same side.
    origin: int  # the hash of the text that it was cut from
    size: int  # bytes, which unlike tokens are known before there is a tokenizer

    @classmethod
    def of(cls, text: str) -> Unit:
        data = text.encode()
        bare = data.translate(None, b" \t\r\n")  # copies of a story differ in their spacing
        key = int.from_bytes(hashlib.sha256(bare).digest()[:8])
        return cls(key, key, len(data))


UNIT = [("key", "u8"), ("origin", "u8"), ("size", "u4")]


@dataclass(frozen=True)
class Seen:
    """The hashes of what a model was trained on, in all its stages. They are never uploaded."""

    trained: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))  # origins
    spared: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))  # keys among those

    FILE = "trained_on.npz"

    @classmethod
    def read(cls, folder: Path) -> Seen:
        if not (folder / cls.FILE).exists():
            return cls()
        with np.load(folder / cls.FILE) as stored:
            return cls(**stored)

    def write(self, folder: Path) -> None:
        np.savez(folder / self.FILE, trained=self.trained, spared=self.spared)

    def covers(self, units: np.ndarray) -> np.ndarray:
        return np.isin(units["origin"], self.trained) & ~np.isin(units["key"], self.spared)

    def after(self, train: np.ndarray, validation: np.ndarray) -> Seen:
        spared = validation["key"][~self.covers(validation)]
        return Seen(np.union1d(self.trained, train["origin"]), np.unique(spared))


def longest_part(sources: list[Source]) -> int:
    """In characters. Only a small corpus is cut finely, so only the start of one is read."""
    shortest, longest = PART_RANGE
    if not all(source.files for source in sources):
        return longest
    total = 0
    for source in sources:
        for passage in read_passages(source, Report()):
            if (total := total + len(passage.text)) * LARGEST_UNIT >= longest:
                return longest
    return max(shortest, int(total * LARGEST_UNIT))


def read_parts(
    source: Source, longest: int | None, report: Report
) -> Iterator[tuple[Passage, Unit]]:
    for passage in read_passages(source, report):
        whole = Unit.of(passage.text)
        for part in cut_into_parts(passage, longest):
            yield part, whole if part is passage else Unit.of(part.text)._replace(origin=whole.key)


def hold_out(units: np.ndarray, salt: int = 0, seen: Seen | None = None) -> np.ndarray:
    """Whether each of the units (an array of UNIT) validates.

    Those whose hash is in the lowest 5% do. Where that is far from 5% of the text, as in a small
    set, they are taken in order of their hash until the share is nearest to it.
    """
    keys, first, groups = np.unique(units["key"], return_index=True, return_inverse=True)
    if len(keys) < 2:
        return np.zeros(len(units), bool)
    shares = np.bincount(groups, units["size"]) / max(1, int(units["size"].sum(dtype=np.int64)))
    eligible = shares <= max(LARGEST_UNIT, np.median(shares))
    if seen:
        eligible &= ~seen.covers(units[first])
    ranks = _mix(keys ^ np.uint64(salt))
    chosen = eligible & (ranks < SHARE * 2**64)
    if not SHARE_RANGE[0] <= shares[chosen].sum() <= SHARE_RANGE[1] and eligible.any():
        order = np.flatnonzero(eligible)[ranks[eligible].argsort()]
        last = np.abs(shares[order].cumsum() - SHARE).argmin()
        chosen = eligible & (ranks <= ranks[order[last]])
    return chosen[groups]


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser (Steele et al., 2014), by which a salt changes every bit."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values ^ (values >> np.uint64(31))
