"""Where in its epoch a resumed run goes on, in the layout that it has now."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from lit_loss.loops.resume.batching import OWN_ORDER, Batching, Dealer, Leg, batching_of
from lit_loss.loops.reuse import Reuse

_WITHOUT_STATES = (
    "The checkpoint was saved without the ranks' states, so the stream is read again up to its last batch. That "
    "repeats or misses rows unless the whole epoch has had this run's global batch, max_tokens and packing."
)


@dataclass(frozen=True)
class Place:
    """A point in an epoch, which is the same on every rank. By default it is the epoch's start."""

    batching: Batching | None  # None if the number of batches does not tell which rows were used
    served: int = 0  # Lightning's count of the epoch's batches
    legs: list[Leg] = field(default_factory=list)
    first_batch: int = 0  # the number that the loader's first batch after the legs is given
    length: int | None = None  # of the epoch, if the legs give it one of its own; before any limit or reuse
    keeps_batches: bool = False  # whether each rank's batches are as they were, so that its own state still applies
    warning: str | None = None

    @property
    def is_inside_epoch(self) -> bool:
        return bool(self.served or self.legs)


@dataclass(frozen=True)
class PlaceFinder:
    """Compares a checkpoint's position with the run that is about to take it up."""

    saved: dict[str, Any]
    dealer: Dealer
    world_size: int
    length: int | None  # of the loader
    reuse: Reuse
    takes_all_states: bool
    has_all_states: bool

    def find(self) -> Place:
        saved, now = self.saved, batching_of(self.dealer, self.world_size)
        if not saved["batches"] and not saved["legs"]:
            return Place(now, keeps_batches=self._has_same_counts)
        then = self._saved_batching(now)
        if self.has_all_states:
            return self._from_loader_states(then)
        place = None
        if then == now and self._has_same_counts:
            place = self._as_saved(now)
            if place is not None and self.takes_all_states:
                place = replace(place, warning=_WITHOUT_STATES)
        elif then is not None and now.continues(then) and not any(r["has_dropped"] for r in saved["ranks"] or ()):
            legs = [*saved["legs"], then.leg_of(self._batches_used - saved["first_batch"])]
            place = self._after_legs(legs, now) or self._by_rereading(legs, now)
        return place or self._guess(now)

    @property
    def _has_same_counts(self) -> bool:
        saved, reuse = self.saved, self.reuse
        if (reuse.uses > 1 or self.takes_all_states) and saved["accumulation"] != reuse.accumulation:
            return False
        then = saved["world_size"], saved["loader_length"], saved["uses"]
        return then == (self.world_size, self.length, reuse.uses)

    @property
    def _saved_reuse(self) -> Reuse:
        return replace(self.reuse, uses=self.saved["uses"], accumulation=self.saved["accumulation"])

    @property
    def _uses_served(self) -> int:
        """The updates that the next window has served already. It is prepared again for the others."""
        return self._saved_reuse.use_at(self.saved["batches"]) if self.saved["uses"] == self.reuse.uses else 0

    @property
    def _batches_used(self) -> int:
        is_given_up = self._saved_reuse.use_at(self.saved["batches"]) != self._uses_served
        return self._saved_reuse.batches_read(self.saved["batches"], is_held=is_given_up)

    def _served_at(self, read: int) -> int:
        """Lightning's count when the loader has given this many batches."""
        return read * self.reuse.uses + self._uses_served * self.reuse.accumulation

    def _saved_batching(self, now: Batching) -> Batching | None:
        saved = self.saved
        if "batching" in saved:
            return None if saved["batching"] is None else Batching(**saved["batching"])
        # Format 1 is taken to be in this run's layout if it could be, and otherwise only if one layout explains it.
        possible = self.dealer._released_batchings(saved) if now.order else []
        if not possible:
            return now if self._has_same_counts and now.order != OWN_ORDER else None
        for batching in possible:
            is_own = replace(batching, withheld=now.withheld, items=now.items) == now
            if is_own and batching.length == saved["loader_length"]:
                return batching
        legs = [batching.leg_of(self._batches_used) for batching in possible]
        return possible[0] if all(leg == legs[0] for leg in legs) else None

    def _as_saved(self, now: Batching) -> Place | None:
        saved = self.saved
        place = Place(now, saved["batches"], saved["legs"], saved["first_batch"], keeps_batches=True)
        if not place.legs:
            return place
        items = self.dealer._items_after(place.legs, saved["epoch"])
        return None if items is None else replace(place, length=place.first_batch + now.batches_for(items))

    def _from_loader_states(self, then: Batching | None) -> Place:
        if self._has_same_counts:
            return Place(then, self.saved["batches"], keeps_batches=True)
        windows = math.ceil(self.saved["updates"] / self.saved["uses"])
        return Place(None, windows * self.reuse.uses * self.reuse.accumulation)

    def _after_legs(self, legs: list[Leg], now: Batching) -> Place | None:
        """Start after these legs, and number the remaining batches so that they end where a whole epoch would.

        So limits, validation intervals and the progress bar keep their meaning. One update is always left within a
        limit, since an epoch without any would not end in a validation.
        """
        items = self.dealer._items_after(legs, self.saved["epoch"])
        if items is None:
            return None
        accumulation, left = self.reuse.accumulation, now.batches_for(items)
        whole, within_limit, rest = (math.ceil(n / accumulation) for n in (now.length, self.reuse.loader_batches, left))
        first_batch = max(min(whole - rest, within_limit - 1), 0) * accumulation
        return Place(now, self._served_at(first_batch), legs, first_batch, first_batch + left)

    def _by_rereading(self, legs: list[Leg], now: Batching) -> Place | None:
        """For a loader that can only be read again, up to the last batch that holds no new row."""
        if now.per_update or now.withheld or any(leg["max_tokens"] for leg in legs):
            return None
        rows, step = sum(leg["items"] for leg in legs), self.reuse.accumulation if self.reuse.uses > 1 else 1
        steps, repeated = divmod(rows, now.per_window * step)
        warning = (
            f"The checkpoint has used {rows:,} rows of epoch {self.saved['epoch']}, but this loader can only be "
            f"advanced by {now.per_window * step:,} rows at a time, so the epoch repeats {repeated:,} of them. "
            "A plain DataLoader starts at any row."
        )
        return Place(now, self._served_at(steps * step), warning=warning if repeated else None)

    def _guess(self, now: Batching) -> Place:
        saved, accumulation = self.saved, self.reuse.accumulation
        updates, saved_updates = (
            length and math.ceil(length / size)
            for length, size in ((self.length, accumulation), (saved["loader_length"], saved["accumulation"]))
        )
        place = Place(now)
        if self._has_same_counts and not saved["legs"]:
            place = Place(now, saved["batches"], keeps_batches=True)
        elif updates and (updates, self.reuse.uses) == (saved_updates, saved["uses"]):
            place = Place(now, saved["updates"] * accumulation)
        outcome = (
            f"goes on after batch {place.served:,}, which repeats or misses rows unless each update has the same ones"
            if place.served
            else "starts over and repeats rows"
        )
        then = _described(saved["world_size"], saved["accumulation"], saved["loader_length"])
        warning = (
            f"The checkpoint is from after batch {saved['batches']:,} of epoch {saved['epoch']} ({then}), and it "
            f"cannot be told which rows those are in this run ({_described(self.world_size, accumulation, self.length)}"
            f"). So the epoch {outcome}. To carry on exactly, keep the data and the layout until the epoch's end."
        )
        return replace(place, warning=warning)


def _described(ranks: int, accumulation: int, length: int | None) -> str:
    return f"ranks: {ranks}, accumulation: {accumulation}, batches an epoch: {'unknown' if length is None else length}"
