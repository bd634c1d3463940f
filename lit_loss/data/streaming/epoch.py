"""One rank's microbatches, from a position to the epoch's end."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from lit_loss.data.streaming.dealer import Dealer
from lit_loss.data.streaming.lanes import Lane
from lit_loss.data.streaming.mix import Mix
from lit_loss.data.streaming.position import Position
from lit_loss.data.streaming.rows import Row, RowMaker


class Microbatch(NamedTuple):
    rows: list[Row]
    state: dict[str, Any]  # as of just after it


class Finding(NamedTuple):
    kind: str
    warning: str


OTHER_DATA = Finding(
    "other data",
    "The training data is not what the checkpoint was trained on. The rest of the epoch may repeat or miss rows, and "
    "documents that are held out now may have been trained on.",
)


@dataclass
class Epoch:
    """It holds no open file until it is iterated over, so it can be sent to a worker."""

    mix: Mix
    maker: RowMaker
    position: Position
    room: int | None
    per_microbatch: int
    rank: int
    ranks: int

    def __iter__(self) -> Iterator[Microbatch | Finding]:
        told = 0
        for microbatch in chain(self._microbatches(), [None]):  # a record after the last row may have a finding too
            if microbatch is None:
                self.maker.count_overlong_prompts()
            yield from map(Finding._make, list(self.maker.findings.items())[told:])
            told = len(self.maker.findings)
            if microbatch is not None:
                yield microbatch

    def _microbatches(self) -> Iterator[Microbatch]:
        """Ends after the last update for which this rank has a row. While others go on, the window gives it fillers."""
        deal = self.position.deal
        numbers = range(self.rank, deal.lanes, self.ranks)
        cursors = {number: deal.cursors[number] for number in numbers if number in deal.cursors}
        if not cursors:
            return
        dealer = Dealer(self.mix, self.position.start, [*self.position.earlier_deals, replace(deal, cursors=cursors)])
        if self.position.block_digest not in (None, dealer.first_label.digest):
            self.maker.findings[OTHER_DATA.kind] = OTHER_DATA.warning
        lanes = {
            number: Lane(dealer.chunks(number), self.maker, self.room, cursor, dealer.first_label)
            for number, cursor in cursors.items()
        }

        turns = math.ceil(deal.lanes / (self.per_microbatch * self.ranks))
        lanes_by_turn = [[lanes[n] for n in part.tolist() if n in lanes] for part in np.array_split(numbers, turns)]
        position = self.position if self.position.turns == turns else replace(self.position, turn=0, turns=turns)
        while position.turn or any(lane.has_rows() for lane in lanes.values()):
            rows = [row for lane in lanes_by_turn[position.turn] for row in lane.take()]
            hindmost = min((lane.label for lane in lanes.values()), key=lambda label: label.start.block)
            cursors = {number: lane.cursor for number, lane in lanes.items()}
            position = position.moved_to(hindmost, cursors, turn=(position.turn + 1) % turns)
            yield Microbatch(rows, position.state())
