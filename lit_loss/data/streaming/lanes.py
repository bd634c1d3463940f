"""A lane: the source of one row, or one pack, for each update."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise
from typing import NamedTuple

from lit_loss.data.streaming import blocks
from lit_loss.data.streaming.blocks import Label
from lit_loss.data.streaming.dealer import Dealt
from lit_loss.data.streaming.position import Address, Cursor
from lit_loss.data.streaming.rows import Row, RowMaker

_CHOICES = 48  # the rows that a pack is chosen from


class _Queued(NamedTuple):
    row: Row
    length: int
    label: Label
    address: Address
    following: Address


class Lane:
    """``cursor`` says what it has left, and ``label`` in which block that starts."""

    def __init__(
        self, chunks: Iterable[list[Dealt]], maker: RowMaker, room: int | None, cursor: Cursor, label: Label
    ) -> None:
        self._rows, self._room = _rows_left(chunks, maker), room
        self.cursor, self.label = cursor, label
        self._pool: list[_Queued] = []
        self._frontier = cursor.frontier
        self._top_up(len(cursor.waiting))  # all of them, also in a layout that needs fewer, or they would be forgotten

    def has_rows(self) -> bool:
        self._top_up(1)
        return bool(self._pool)

    def take(self) -> list[Row]:
        """The next row or pack, or nothing if the lane has ended."""
        if not self.has_rows():
            return []
        taken = [self._pool.pop(0)]  # always the oldest, so that no row waits for long
        if self._room is not None:
            taken += self._fill(self._room - taken[0].length)
        self.cursor = Cursor(self._frontier, tuple(queued.address for queued in self._pool))
        self.label = (self._pool[0] if self._pool else taken[-1]).label
        return [queued.row for queued in taken]

    def _fill(self, free: int) -> list[_Queued]:
        """Rows in their order, until the pool has twice what is still free, and then those that fill it best."""
        taken, pool = [], self._pool
        self._top_up(_CHOICES)
        while pool and pool[0].length <= free and sum(queued.length for queued in pool) < 2 * free:
            taken.append(pool.pop(0))
            free -= taken[-1].length
            self._top_up(_CHOICES)
        longest_first = sorted(pool, key=lambda queued: -queued.length)  # which keeps the short ones for later gaps
        chosen = [longest_first[index] for index in _fullest([queued.length for queued in longest_first], free)]
        addresses = {queued.address for queued in chosen}
        self._pool = [queued for queued in pool if queued.address not in addresses]
        return taken + chosen

    def _top_up(self, rows: int) -> None:
        for queued in islice(self._rows, max(rows - len(self._pool), 0)):
            self._pool.append(queued)
            self._frontier = max(self._frontier, queued.following)


def _rows_left(chunks: Iterable[list[Dealt]], maker: RowMaker) -> Iterator[_Queued]:
    for chunk in chunks:
        for dealt, rows in zip(chunk, maker.rows_of([dealt.record for dealt in chunk]), strict=True):
            block, slot = dealt.label.start.block, dealt.slot
            # The frontier passes a record with its last row, so that a resume does not tokenize it again.
            addresses = [*(Address(block, slot, number) for number in range(len(rows))), Address(block, slot + 1, 0)]
            for tokens, (address, following) in zip(rows, pairwise(addresses), strict=True):
                if all(cursor.has_row(address) for cursor in dealt.cursors):
                    row = Row(tokens, block * blocks.BLOCK_RECORDS + slot)
                    yield _Queued(row, tokens.length, dealt.label, address, following)


def _fullest(lengths: Sequence[int], room: int) -> list[int]:
    """The indices of the lengths whose sum comes closest to ``room`` without passing it. Earlier ones are preferred."""
    within_room = (2 << room) - 1
    sums = [1]  # bit n of `sums[i]` says whether some of the last i lengths add up to n
    for length in reversed(lengths):
        sums.append((sums[-1] | sums[-1] << length) & within_room)
    missing, chosen = sums.pop().bit_length() - 1, []
    for index, length in enumerate(lengths):
        sums_of_the_rest = sums.pop()
        if length <= missing and sums_of_the_rest >> (missing - length) & 1:
            chosen.append(index)
            missing -= length
    return chosen
