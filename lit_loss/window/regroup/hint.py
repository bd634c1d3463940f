"""Noticing that most of a fit's tokens are padding, when it does not regroup them."""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from lit_loss.window.batches import tensors_in
from lit_loss.window.objective import Objective
from lit_loss.window.regroup.cuts import plan_microbatches, size_of
from lit_loss.window.regroup.neighbours import Neighbours
from lit_loss.window.regroup.pool import numbered
from lit_loss.window.regroup.regrouper import Regrouper
from lit_loss.window.regroup.survey import can_regroup, lengths_in

_ENOUGH_ROWS = 32  # so that one odd batch says nothing
_WORTHWHILE = 1.2  # the least saving that regrouping is advised for


class PaddingHint:
    """Watches one rank's windows. It never raises, and it looks ever more rarely, so that it costs a fit nothing.

    Args:
        objective: Says where a batch's padding is.
        pooled_ranks: How many ranks would pool their rows. As many of this rank's windows stand in for theirs.
    """

    def __init__(self, objective: Objective, pooled_ranks: int) -> None:
        self._objective = objective
        self._recent: deque[list[tuple[np.ndarray, int]]] = deque(maxlen=pooled_ranks)  # microbatches' lengths and size
        self._windows = self._rows = self._real = self._given = 0
        self._is_done = False

    def after(self, batches: Sequence[Any]) -> str | None:
        """Take a window's real microbatches. At most once, this returns a hint."""
        self._windows += 1
        is_power_of_two = self._windows.bit_count() == 1
        if self._is_done or (self._has_seen_enough() and not is_power_of_two):
            return None
        self._is_done = True
        with suppress(Exception):  # these are not padded tokens, so neither are the later ones likely to be
            if all(tensor.is_cpu for tensor in tensors_in(batches)):  # reading them would stall the device
                self._count(batches)
                if self._has_seen_enough() and 2 * self._real < self._given:
                    share = 1 - self._real / self._given
                    return f"{share:.0%} of the training tokens are padding. {self._advice(batches)}"
                self._is_done = False
        return None

    def _has_seen_enough(self) -> bool:
        return self._rows >= _ENOUGH_ROWS and len(self._recent) == self._recent.maxlen

    def _count(self, batches: Sequence[Any]) -> None:
        all_parts = filter(can_regroup, map(self._objective._padded_parts, batches))
        self._recent.append([(lengths_in(parts), sum(part.size for part in parts)) for parts in all_parts])
        for lengths, size in self._recent[-1]:
            self._rows += lengths.size
            self._real += int(lengths.sum())
            self._given += size

    def _advice(self, batches: Sequence[Any]) -> str:
        with suppress(Exception):  # regrouping is advised only where it would work
            self._objective._check_regrouping()
            Regrouper(self._objective, Neighbours(None)).regroup(lambda: list(batches))
            if (saving := self._saving()) >= _WORTHWHILE:
                return f"Give the mixin regroup=True, for the same updates from about {saving:.1f} times fewer tokens."
        return "Packing the rows, or batching rows of similar length, would save most of that."

    def _saving(self) -> float:
        """How many times fewer tokens the recent windows would have if they were those of neighbouring ranks."""
        lengths, given = numbered([[lengths for lengths, _ in window] for window in self._recent])
        sizes = [size for window in self._recent for _, size in window]
        plan = plan_microbatches(lengths, given, max(sizes))
        return sum(sizes) / sum(size_of(lengths[rows]) for of_rank in plan for rows in of_rank)
