"""Handing each block's records out to one rank's lanes, in bounded memory."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lit_loss.data.streaming import blocks
from lit_loss.data.streaming.blocks import Block, Label, Start, read_blocks
from lit_loss.data.streaming.mix import Mix, Record
from lit_loss.data.streaming.position import Cursor, Deal

_WAITING_BLOCKS = 4  # how many blocks' worth of records may wait for a rank's lanes
_OPEN_READERS = 8
# For a pretrained tokenizer, which is faster on many texts at once.
_CHUNK_RECORDS, _CHUNK_CHARACTERS = 32, 32_000


class Dealt(NamedTuple):
    record: Record
    size: int
    label: Label
    slot: int
    cursors: tuple[Cursor, ...]  # one for each deal; a row is left if all of them have it


@dataclass
class _Hand:
    """The records that wait for one lane."""

    following: Start | None  # the first block that it has not been dealt its part of
    records: deque[Dealt] = field(default_factory=deque)
    characters: int = 0


class Dealer:
    """Reads a block when a lane has run out, and deals it to all the lanes that have come as far.

    Lanes use up their records at different rates. One that has too many waiting is passed over, and reads those blocks
    again when it gets there. That costs time, but never changes which records it gets.
    """

    def __init__(self, mix: Mix, start: Start, deals: Sequence[Deal]) -> None:
        """The last of ``deals`` is the current one, with the cursors of this rank's lanes."""
        self._mix, self._deals = mix, deals
        self._hands = {lane: _Hand(start) for lane in deals[-1].cursors}
        self._readers: dict[Start, Iterator[Block]] = {}  # by the block that each would read next
        self.first_label = self._deal_block(start)

    def chunks(self, lane: int) -> Iterator[list[Dealt]]:
        """The lane's records, a few at a time."""
        hand = self._hands[lane]
        while hand.records or hand.following is not None:
            if hand.following is not None and not hand.records:
                self._deal_block(hand.following)
                continue
            chunk: list[Dealt] = []
            floor = hand.characters - _CHUNK_CHARACTERS
            while hand.records and len(chunk) < _CHUNK_RECORDS and hand.characters > floor:
                chunk.append(hand.records.popleft())
                hand.characters -= chunk[-1].size
            yield chunk

    def _deal_block(self, start: Start) -> Label:
        reader = self._readers.pop(start, None) or read_blocks(self._mix, start)
        block = next(reader)
        shares = _shares(self._mix, block, self._deals)
        for lane, hand in self._hands.items():
            if hand.following == start and self._has_room(hand):
                hand.records += shares[lane]
                hand.characters += sum(dealt.size for dealt in shares[lane])
                hand.following = block.following
        if block.following is not None:
            self._readers[block.following] = reader
        wanted = {hand.following for hand in self._hands.values()}
        self._readers = dict([item for item in self._readers.items() if item[0] in wanted][-_OPEN_READERS:])
        return block.label

    def _has_room(self, hand: _Hand) -> bool:
        fullness = max(len(hand.records) / blocks.BLOCK_RECORDS, hand.characters / blocks.BLOCK_CHARACTERS)
        return fullness < _WAITING_BLOCKS / len(self._hands)


def _shares(mix: Mix, block: Block, deals: Sequence[Deal]) -> dict[int, list[Dealt]]:
    """Each lane's records. Every deal shares out those that the deals before it have left."""
    number = block.label.start.block
    left: dict[int, tuple[Cursor, ...]] = dict.fromkeys(range(len(block.records)), ())
    for deal in deals:
        lanes = _lanes_by_size(block.sizes[list(left)], mix.random("lanes", number).permutation(deal.lanes))
        lane_of = dict(zip(left, lanes.tolist(), strict=True))
        left = {
            slot: (*cursors, cursor)
            for slot, cursors in left.items()
            if (cursor := deal.cursors.get(lane_of[slot])) is not None and cursor.has_record(number, slot)
        }
    shares = defaultdict(list)
    for slot, cursors in left.items():
        shares[lane_of[slot]].append(Dealt(block.records[slot], int(block.sizes[slot]), block.label, slot, cursors))
    return shares


def _lanes_by_size(sizes: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Each record's lane. The longest go first, up the order and down again, so that the lanes end about together."""
    lanes = np.empty(len(sizes), np.int64)
    lanes[np.argsort(-sizes, kind="stable")] = np.resize(np.concatenate([order, order[::-1]]), len(sizes))
    return lanes
