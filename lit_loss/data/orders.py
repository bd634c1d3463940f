"""The order of an epoch, or of what is left of it. A seed must give the same one in every version."""

import zlib
from dataclasses import dataclass, replace

import numpy as np

_CHUNK = 1 << 12


@dataclass(frozen=True)
class Order:
    """Items in the order in which they are dealt: rows, or the numbers of packs."""

    items: np.ndarray
    digest: int  # of the shuffle
    max_tokens: int | None = None
    packed_rows: np.ndarray | None = None  # pack after pack
    starts: np.ndarray | None = None  # of each pack, with the end of the last

    def rows_of(self, pack: int) -> np.ndarray:
        assert self.packed_rows is not None
        assert self.starts is not None
        return self.packed_rows[self.starts[pack] : self.starts[pack + 1]]

    def sorted_rows(self) -> np.ndarray:
        if self.packed_rows is None or self.starts is None:
            return np.sort(self.items)
        is_left = np.zeros(len(self.starts) - 1, bool)
        is_left[self.items] = True
        return np.sort(self.packed_rows[np.repeat(is_left, np.diff(self.starts))])

    def after(self, used: int, withheld: np.ndarray) -> "Order":
        """Without its first items. Withheld rows are not counted, while a pack counts even if it holds no others."""
        return replace(self, items=(self.items if self.max_tokens else without(self.items, withheld))[used:])

    def of(self, rows: np.ndarray) -> "Order":
        """The same order of these rows, in place of 0, 1, 2, ..."""
        if self.packed_rows is None:
            return replace(self, items=rows[self.items])
        return replace(self, packed_rows=rows[self.packed_rows])


def row_order(rows: int, random: np.random.RandomState | None) -> Order:
    items = shuffled_range(rows, random)
    return Order(items, zlib.crc32(items.data))


def pack_order(
    lengths: np.ndarray, max_tokens: int, plan: tuple[np.ndarray, np.ndarray], random: np.random.RandomState | None
) -> Order:
    """Shuffle the planned packs, and the rows of equal length among them."""
    slots, starts = plan
    packs = row_order(len(starts) - 1, random)
    rows = shuffled_range(len(lengths), random)
    rows = rows[lengths[rows].argsort(kind="stable")]
    packed_rows = np.empty_like(rows)
    packed_rows[slots.argsort(kind="stable")] = rows
    items = packs.items
    if len(items):  # the fullest pack goes last, where it may have to be shared among the ranks
        items = items[np.argsort(items == np.diff(starts).argmax(), kind="stable")]
    return Order(items, packs.digest, max_tokens, packed_rows, starts)


def shuffled_range(size: int, random: np.random.RandomState | None) -> np.ndarray:
    """In 4 bytes a number where that is enough, since this is what a large set holds in memory."""
    numbers = np.arange(size, dtype=np.int32 if size < 2**31 else np.int64)
    if random is not None:
        random.shuffle(numbers)
    return numbers


def without(rows: np.ndarray, withheld: np.ndarray) -> np.ndarray:
    """The rows that are not among the sorted ``withheld``. It overwrites ``rows``, since a copy would double memory."""
    if not len(withheld):
        return rows
    end = 0
    for start in range(0, len(rows), _CHUNK):
        chunk = rows[start : start + _CHUNK]
        kept = chunk[withheld.take(withheld.searchsorted(chunk), mode="clip") != chunk]
        rows[end : end + len(kept)] = kept
        end += len(kept)
    return rows[:end]
