"""How an epoch's rows are dealt into microbatches. This is what turns a number of batches into a number of rows."""

import math
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypedDict

from lit_loss.patches import Patches

OWN_ORDER = "planned"  # the name of the order that the samplers of `lit_loss.data` give


class Leg(TypedDict):
    """A part of an epoch that was trained on before the layout changed. Replaying the legs gives the rows left."""

    items: int  # that were used: rows, or packs
    max_tokens: int | None  # of a pack
    withheld: int


@dataclass(frozen=True)
class Batching:
    """A loader's layout, as far as it is known. An item is a row, or a pack where there is ``max_tokens``."""

    ranks: int
    order: str | None = None  # loaders with the same name here, and the same rows, start an epoch in the same order
    rows: int = 0  # withheld ones included
    withheld: int = 0
    max_tokens: int | None = None
    items: int = 0
    per_microbatch: int = 1
    per_update: int | None = None  # without it, each rank gets one full microbatch at a time
    drop_last: bool = False

    @property
    def per_window(self) -> int:
        """The items that are dealt out to the ranks together."""
        return self.per_update or self.per_microbatch * self.ranks

    @property
    def length(self) -> int:
        return self.batches_for(self.items)

    def rounds_for(self, items: int) -> int:
        """Each rank's microbatches for these items of one window."""
        return math.ceil(items / (self.per_microbatch * self.ranks))

    def batches_for(self, items: int) -> int:
        """The longest rank's microbatches for this many items."""
        if self.drop_last:
            return math.ceil(items / self.ranks) // self.per_microbatch
        whole, rest = divmod(items, self.per_window)
        return whole * self.rounds_for(self.per_window) + self.rounds_for(rest)

    def leg_of(self, batches: int) -> Leg:
        """The part of the epoch that is used up once each rank has had this many microbatches."""
        items = batches // self.rounds_for(self.per_window) * self.per_window
        return Leg(items=items, max_tokens=self.max_tokens, withheld=self.withheld)

    def continues(self, earlier: "Batching") -> bool:
        """Whether it has the same rows in the same order, except for those that only it withholds."""
        is_alike = (self.order, self.rows) == (earlier.order, earlier.rows)
        return self.order is not None and is_alike and earlier.withheld in (0, self.withheld)


class Dealer(Protocol):
    """What deals out a loader's rows: one of ``lit_loss.data``'s samplers, or a stand-in for any other."""

    def _batching(self) -> Batching: ...

    def _items_after(self, legs: list[Leg], epoch: int) -> int | None:
        """The items that are left of the epoch, or None if it cannot start after these legs."""

    def _start_after(self, legs: list[Leg], patches: Patches) -> None:
        """Leave the rows of these legs out of a pass that starts before the patches are undone."""

    def _released_batchings(self, position: dict[str, Any]) -> list[Batching]:
        """The layouts that could have led to a position of format 1, which does not name its own."""


def batching_of(dealer: Dealer, world_size: int) -> Batching:
    """If the dealer was set up for another number of ranks, each rank has its own data, so they share no order."""
    batching = dealer._batching()
    return batching if batching.ranks == world_size else replace(batching, order=None)
