"""Handing each block's records out to one rank's lanes, in bounded memory."""

import heapq
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lit_loss.data.streaming import blocks
from lit_loss.data.streaming.blocks import Block, Label, Start, read_block
from lit_loss.data.streaming.mix import Mix, MixReader, Record
from lit_loss.data.streaming.position import Cursor, Deal

# How many blocks' worth of records may wait for a rank's lanes: as a rule, and where one update takes that many.
_WAITING_BLOCKS, _MOST_WAITING_BLOCKS = 4, 32
_OPEN_READERS = 8
# For a pretrained tokenizer, which is faster on many texts at once.
_CHUNK_RECORDS, _CHUNK_CHARACTERS = 32, 32_000


class Dealt(NamedTuple):
    record: Record
    size: int
    label: Label
    slot: int
    cursors: tuple[Cursor, ...]  # one for each deal; a row is left if all of them have it

    @property
    def bulk(self) -> int:
        """Its size, but no less than that of a record in a block which is at both of its limits."""
        return max(self.size, blocks.BLOCK_CHARACTERS // blocks.BLOCK_RECORDS)


@dataclass
class _Hand:
    """The records that wait for one lane."""

    following: Start | None  # the first block that it has not been dealt its part of
    records: deque[Dealt] = field(default_factory=deque)
    bulk: int = 0


class Dealer:
    """Reads a block when a lane has run out, and deals it to all the lanes that have come as far.

    Lanes use up their records at different rates. One that has too many waiting is passed over, and reads those blocks
    again when it gets there. That costs time, but never changes which records it gets.
    """

    def __init__(self, mix: Mix, start: Start, deals: Sequence[Deal]) -> None:
        """The last of ``deals`` is the current one, with the cursors of this rank's lanes."""
        self._mix, self._deals = mix, deals
        self._hands = {lane: _Hand(start) for lane in deals[-1].cursors}
        self._readers: dict[Start, MixReader] = {}  # by the block that each would read next
        self._drawing: int | None = None  # the lane that drew last
        self._drawn = 0  # the bulk that it has drawn since another did
        self.first_label = self._deal_block(start)

    def chunks(self, lane: int) -> Iterator[list[Dealt]]:
        """The lane's records, a few at a time."""
        hand = self._hands[lane]
        while True:
            if self._drawing != lane:
                self._drawing, self._drawn = lane, 0
            while not hand.records:
                if hand.following is None:
                    return
                self._deal_block(hand.following)
            chunk: list[Dealt] = []
            characters = 0
            while hand.records and len(chunk) < _CHUNK_RECORDS and characters < _CHUNK_CHARACTERS:
                chunk.append(dealt := hand.records.popleft())
                characters += dealt.size
                hand.bulk -= dealt.bulk
                self._drawn += dealt.bulk
            yield chunk

    def _deal_block(self, start: Start) -> Label:
        reader = self._readers.pop(start, None) or MixReader(self._mix, start.offsets)
        block = read_block(self._mix, start, reader)
        shares = _shares(self._mix, block, self._deals)
        capacity = self._capacity()
        for lane, hand in self._hands.items():
            if hand.following == start and hand.bulk < capacity:
                hand.records += shares[lane]
                hand.bulk += sum(dealt.bulk for dealt in shares[lane])
                hand.following = block.following
        if block.following is not None:
            self._readers[block.following] = reader
        wanted = {hand.following for hand in self._hands.values()}
        self._readers = dict([item for item in self._readers.items() if item[0] in wanted][-_OPEN_READERS:])
        return block.label

    def _capacity(self) -> float:
        """Of a hand. The others will soon draw as much as the lane that is drawing, and must not each read it again."""
        share_of_a_block = blocks.BLOCK_CHARACTERS / len(self._hands)
        return min(_WAITING_BLOCKS * share_of_a_block + self._drawn, _MOST_WAITING_BLOCKS * share_of_a_block)


def _shares(mix: Mix, block: Block, deals: Sequence[Deal]) -> dict[int, list[Dealt]]:
    """Each lane's records. Every deal shares out those that the deals before it have left."""
    number = block.label.start.block
    left: dict[int, tuple[Cursor, ...]] = dict.fromkeys(range(len(block.records)), ())
    for deal in deals:
        order = mix.random("lanes", number).permutation(deal.lanes).tolist()
        lane_of = _balanced({slot: block.sizes[slot] for slot in left}, order, *deal.cost_range)
        left = {
            slot: (*cursors, cursor)
            for slot, cursors in left.items()
            if (cursor := deal.cursors.get(lane_of[slot])) is not None and cursor.has_record(number, slot)
        }
    shares = defaultdict(list)
    for slot, cursors in left.items():
        shares[lane_of[slot]].append(Dealt(block.records[slot], block.sizes[slot], block.label, slot, cursors))
    return shares


def _balanced(sizes: dict[int, int], lanes: list[int], least: int, most: int) -> dict[int, int]:
    """Each slot's lane. The largest record goes first, to the lane with the least work, so lanes end about together."""
    loads = [(0, 0, tiebreak, lane) for tiebreak, lane in enumerate(lanes)]
    lane_of = {}
    for slot, size in sorted(sizes.items(), key=lambda item: -item[1]):
        cost, characters, tiebreak, lane_of[slot] = loads[0]
        heapq.heapreplace(loads, (cost + min(max(size, least), most), characters + size, tiebreak, lane_of[slot]))
    return lane_of


def deal_for(lanes: int, max_length: int, *, has_packs: bool, truncates: bool) -> Deal:
    """Where a lane serves single rows, a short record costs a whole one. A truncated record costs no more than one."""
    row = max_length * blocks.CHARACTERS_PER_TOKEN
    return Deal(lanes, (1 if has_packs else row, row if truncates else blocks.BLOCK_CHARACTERS), {})
