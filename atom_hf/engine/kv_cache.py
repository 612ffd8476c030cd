"""Pages of keys and values, and the tree in which sequences with a common prefix share them.

The tree follows RadixAttention (Zheng et al. 2023, arXiv 2312.07104), with a page at each node.
Full pages are shared, and one that matches only in part is copied. A position's keys and values
depend on nothing but the tokens up to it, so a cached page has the bits of a fresh one.
"""

import heapq
from bisect import bisect_left
from collections import OrderedDict
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np

from atom_hf.engine.layout import PAGE, address, aligned_zeros

SLAB_BYTES = 2**24  # allocated at a time, so that large pages cover it
_TOKENS = attrgetter("tokens")


@dataclass(eq=False, slots=True)
class Page:
    number: int
    address: int
    users: int = 1
    tokens: tuple[int, ...] = ()  # under which the tree lists it
    siblings: list[Page] | None = None  # its parent's children, if it is in the tree
    children: list[Page] = field(default_factory=list)  # sorted by their tokens


@dataclass(frozen=True)
class Match:
    """The longest prefix that is cached: whole pages, and the start of one more."""

    pages: list[Page]
    partial: Page | None
    length: int


class KVCache:
    """Keeps up to `capacity` pages that no sequence uses, and evicts the least recently used."""

    def __init__(self, page_bytes: int, capacity: int) -> None:
        self.page_bytes, self.capacity = page_bytes, capacity
        self._per_slab = max(1, SLAB_BYTES // page_bytes)
        self._slabs: list[np.ndarray] = []
        self._free: list[int] = []  # a heap, so that the last slabs empty first
        self._roots: list[Page] = []
        self._unused: OrderedDict[Page, None] = OrderedDict()  # a page precedes its parent

    @property
    def pages_in_use(self) -> int:
        return len(self._slabs) * self._per_slab - len(self._free) - len(self._unused)

    def allocate(self) -> Page:
        if not self._free:
            first = len(self._slabs) * self._per_slab
            self._slabs.append(aligned_zeros((self._per_slab, self.page_bytes), np.uint8))
            self._free = list(range(first, first + self._per_slab))
        number = heapq.heappop(self._free)
        return Page(number, address(self._memory(number)))

    def match(self, ids: list[int], limit: int) -> Match:
        """Of the first `limit` ids."""
        pages: list[Page] = []
        while True:
            start = len(pages) * PAGE
            tokens = tuple(ids[start : min(start + PAGE, limit)])
            page, count = _closest(pages[-1].children if pages else self._roots, tokens)
            if not page or count < PAGE:
                return Match(pages, page, start + count)
            pages.append(page)

    def acquire(self, match: Match) -> list[Page]:
        """A sequence's first pages."""
        for page in match.pages:
            self._use(page)
        if not match.partial:
            return match.pages
        copy = self.allocate()
        self._memory(copy.number)[:] = self._memory(match.partial.number)
        if match.partial in self._unused:
            self._unused.move_to_end(match.partial)
        return [*match.pages, copy]

    def publish(self, pages: list[Page], index: int, tokens: tuple[int, ...]) -> None:
        """Lists a sequence's page, which holds these tokens and follows full pages that are listed.

        If the tree has the same full page already, that one takes its place in `pages`.
        """
        page, siblings = pages[index], pages[index - 1].children if index else self._roots
        if page.tokens == tokens:
            return
        self._unlist(page)
        twin, count = _closest(siblings, tokens)
        if count < len(tokens):
            page.tokens, page.siblings = tokens, siblings
            siblings.insert(bisect_left(siblings, tokens, key=_TOKENS), page)
        elif twin and count == PAGE:
            self._use(twin)
            pages[index] = twin
            self._discard(page)

    def release(self, pages: list[Page]) -> None:
        for page in reversed(pages):
            page.users -= 1
            if page.siblings is None:
                self._discard(page)
            elif not page.users:
                self._unused[page] = None
        while len(self._unused) > self.capacity:
            self._discard(self._unused.popitem(last=False)[0])

    def shrink(self) -> None:
        """Gives back the slabs that a busy spell has left empty."""
        while (len(self._slabs) - 2) * self._per_slab > self.capacity:
            first = (len(self._slabs) - 1) * self._per_slab
            kept = sorted(number for number in self._free if number < first)
            if len(self._free) - len(kept) < self._per_slab:
                return
            self._free = kept
            self._slabs.pop()

    def _memory(self, number: int) -> np.ndarray:
        return self._slabs[number // self._per_slab][number % self._per_slab]

    def _use(self, page: Page) -> None:
        page.users += 1
        self._unused.pop(page, None)

    def _unlist(self, page: Page) -> None:
        if page.siblings is not None:
            del page.siblings[bisect_left(page.siblings, page.tokens, key=_TOKENS)]
            page.tokens, page.siblings = (), None

    def _discard(self, page: Page) -> None:
        self._unlist(page)
        heapq.heappush(self._free, page.number)


def _closest(pages: list[Page], tokens: tuple[int, ...]) -> tuple[Page | None, int]:
    """The page that starts with most of the tokens, which is a neighbour in sorted order."""
    place, best, longest = bisect_left(pages, tokens, key=_TOKENS), None, 0
    for page in pages[max(place - 1, 0) : place + 1]:
        pairs = enumerate(zip(page.tokens, tokens, strict=False))
        count = next((n for n, (a, b) in pairs if a != b), min(len(page.tokens), len(tokens)))
        if count > longest:
            best, longest = page, count
    return best, longest
