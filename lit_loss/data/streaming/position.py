"""What is left of an epoch, and the plain values that say so in a checkpoint."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from lit_loss.data.streaming.blocks import Label, Start
from lit_loss.data.streaming.mix import Offset

FORMAT_VERSION = 1


class Address(NamedTuple):
    """Names one row of an epoch. A lane meets its rows in the order of their addresses."""

    block: int
    slot: int  # the record's place in the shuffled block
    row: int


@dataclass(frozen=True)
class Cursor:
    """The rows that a lane has yet to serve: all from ``frontier`` on, and those before it that wait for a pack."""

    frontier: Address
    waiting: tuple[Address, ...] = ()

    def has_row(self, address: Address) -> bool:
        return address >= self.frontier or address in self.waiting

    def has_record(self, block: int, slot: int) -> bool:
        return (block, slot) >= self.frontier[:2] or (block, slot) in self._waiting_records

    @cached_property
    def _waiting_records(self) -> set[tuple[int, int]]:
        return {address[:2] for address in self.waiting}

    @cached_property
    def text(self) -> str:
        """A string, since the state is deep-copied after every batch, and a string costs nothing to copy."""
        return json.dumps([self.frontier, *self.waiting], separators=(",", ":"))

    @staticmethod
    def parse(text: str) -> "Cursor":
        frontier, *waiting = map(Address._make, json.loads(text))
        return Cursor(frontier, tuple(waiting))


@dataclass(frozen=True)
class Deal:
    """Records as they are shared out among a number of lanes, and how far each lane has got with its own."""

    lanes: int
    cost_range: tuple[int, int]  # a record keeps its lane busy in proportion to its size, clipped to this
    cursors: dict[int, Cursor]  # a lane without one has nothing left, or is another rank's

    def from_block(self, block: int) -> "Deal":
        """With every lane at the start of this block."""
        return replace(self, cursors=dict.fromkeys(range(self.lanes), Cursor(Address(block, 0, 0))))

    def is_like(self, other: "Deal") -> bool:
        """Whether each record goes to the same lane."""
        return (self.lanes, self.cost_range) == (other.lanes, other.cost_range)

    def has_touched(self, block: int) -> bool:
        """Whether a row of this block, or of a later one, may have been served."""
        return len(self.cursors) < self.lanes or block <= self._last_block

    @cached_property
    def _last_block(self) -> int:
        return max(cursor.frontier.block for cursor in self.cursors.values())

    @cached_property
    def text(self) -> str:
        return json.dumps([self.lanes, self.cost_range, {lane: cursor.text for lane, cursor in self.cursors.items()}])

    @staticmethod
    def parse(text: str) -> "Deal":
        lanes, (least, most), cursors = json.loads(text)
        return Deal(lanes, (least, most), {int(lane): Cursor.parse(cursor) for lane, cursor in cursors.items()})


@dataclass(frozen=True)
class Position:
    """How far an epoch has got, for one rank's lanes or for all.

    When a resume changes the deal, what the old lanes have left is dealt anew. Their deal is then kept, to say which
    rows are gone, until the new lanes have passed the last block that it touched.
    """

    epoch: int
    seed: int
    data: str  # the survey's digest
    start: Start  # of the first block with a row left
    deal: Deal
    earlier_deals: list[Deal] = field(default_factory=list)
    block_digest: int | None = None  # of that block, once it has been read
    batches: int = 0  # each rank's microbatches in this epoch, over all resumes
    turn: int = 0  # those of them that belong to an unfinished update
    turns: int = 0  # each rank's microbatches in a whole update

    def dealt_as(self, deal: Deal) -> "Position":
        if deal.is_like(self.deal):
            return self
        deals = [*self.earlier_deals, self.deal]
        return replace(self, deal=deal.from_block(self.start.block), earlier_deals=deals, turn=0)

    def moved_to(self, label: Label, cursors: dict[int, Cursor], *, turn: int) -> "Position":
        """After one more microbatch."""
        return replace(
            self,
            start=label.start,
            block_digest=label.digest,
            deal=replace(self.deal, cursors=cursors),
            earlier_deals=[deal for deal in self.earlier_deals if deal.has_touched(label.start.block)],
            batches=self.batches + 1,
            turn=turn,
        )

    def state(self) -> dict[str, Any]:
        return vars(self) | {
            "format_version": FORMAT_VERSION,
            "start": [self.start.block, [list(offset) for offset in self.start.offsets]],
            "deal": self.deal.text,
            "earlier_deals": [deal.text for deal in self.earlier_deals],
        }

    @staticmethod
    def of_states(states: Sequence[dict[str, Any]]) -> "Position":
        """What all ranks have left together."""
        positions = [Position._of_state(state) for state in states]
        # A rank yields for as long as it has rows, so one whose state is older than another's has none left.
        latest = max((position.epoch, position.batches) for position in positions)
        positions = [position for position in positions if (position.epoch, position.batches) == latest]
        cursors = {lane: cursor for position in positions for lane, cursor in position.deal.cursors.items()}
        hindmost = min(positions, key=lambda position: position.start.block)  # which has kept the most earlier deals
        return replace(hindmost, deal=replace(hindmost.deal, cursors=cursors))

    @staticmethod
    def _of_state(state: dict[str, Any]) -> "Position":
        if (version := state["format_version"]) > FORMAT_VERSION:
            raise ValueError(
                f"The checkpoint's stream has format {version}, but this version reads up to format {FORMAT_VERSION}. "
                "Upgrade lit_loss."
            )
        block, offsets = state["start"]
        values: dict[str, Any] = {name: state[name] for name in Position.__dataclass_fields__}
        values |= {
            "start": Start(block, tuple(map(Offset._make, offsets))),
            "deal": Deal.parse(state["deal"]),
            "earlier_deals": [Deal.parse(text) for text in state["earlier_deals"]],
        }
        return Position(**values)
