"""A fit's padding: regrouping it away and adding up what that saves or, without the option, noticing it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import astuple
from typing import Any

from lit_loss.window.batches import tensors_in
from lit_loss.window.numbers import Sums
from lit_loss.window.objective import Objective
from lit_loss.window.ranks import Ranks
from lit_loss.window.regroup.neighbours import Neighbours
from lit_loss.window.regroup.regrouper import Regrouper, TokenCounts, saving_of

_ENOUGH_ROWS = 32  # so that one odd batch says nothing
_LOOKS_EVERY = 16  # windows, once it has looked at as many in a row
_WORTHWHILE = 1.2  # the least saving that regrouping is advised for


class Padding:
    """One rank's, for one run. Only training windows pass through it."""

    def __init__(self, objective: Objective, ranks: Ranks) -> None:
        self._objective, self._ranks = objective, ranks
        self._regrouper: Regrouper | None = None
        self._counts = TokenCounts()
        self._windows = self._rows = 0
        self._may_hint = True
        self.summary = ""  # of all ranks, once the fit has ended
        self.is_summary_shown = False  # whether something else shows it, such as the command

    def regrouped(self, fetch: Callable[[], list[Any]]) -> list[Any]:
        """What ``fetch`` returns, regrouped if the module asks for that. See `Regrouper.regroup`."""
        if self._regrouper is None and not self._windows and self._objective._regroups():
            self._regrouper = Regrouper(self._objective, Neighbours(self._ranks))
        return fetch() if self._regrouper is None else self._regrouper.regroup(fetch)

    def note_window(self, batches: Sequence[Any]) -> str | None:
        """Take a window's real microbatches once it is sure to run. Once in a fit, this may return a hint."""
        self._windows += 1
        if self._regrouper is not None:
            self._counts += self._regrouper.counts
        elif self._may_hint and self._ranks.rank == 0 and not self._windows % self._interval:
            self._may_hint = False
            with suppress(Exception):  # these are not padded tokens, so neither are the later ones likely to be
                return self._hint(batches)
        return None

    def summarize(self) -> None:
        """Every rank calls this when the fit ends."""
        if self._regrouper is None:
            return
        sums = self._ranks.reduce("adding up the padding", lambda: {"tokens": Sums(all=astuple(self._counts))})
        total = TokenCounts(*sums["tokens"]["all"])
        if total.given:
            self.summary = (
                f"regrouping ran {total.regrouped:,} tokens in place of {total.given:,}, "
                f"{total.given / total.regrouped:.2f} times fewer; padding went from "
                f"{1 - total.real / total.given:.0%} to {1 - total.real / total.regrouped:.0%} of them"
            )

    @property
    def _interval(self) -> int:
        return 1 if self._windows < _LOOKS_EVERY else _LOOKS_EVERY

    def _hint(self, batches: Sequence[Any]) -> str | None:
        if not all(tensor.is_cpu for tensor in tensors_in(batches)):  # reading them would stall the device
            return None
        for part in (part for batch in batches for part in self._objective._padded_parts(batch)):
            self._rows += len(part.used)
            self._counts += TokenCounts(real=int(part.lengths.sum()), given=part.size)
        if self._rows < _ENOUGH_ROWS or 2 * self._counts.real >= self._counts.given:
            self._may_hint = True
            return None
        advice = "Packing the rows, or batching rows of similar length, would save most of that."
        with suppress(ValueError):  # regrouping is advised only where it would work
            self._objective._check_regrouping()
            if (saving := saving_of(self._objective, batches)) >= _WORTHWHILE:
                advice = (
                    f"Give the mixin regroup=True, for the same updates from about {saving:.1f} times fewer tokens."
                )
        return f"{1 - self._counts.real / self._counts.given:.0%} of the training tokens are padding. {advice}"
