"""A fit's padding: regrouping it away and adding up what that saves or, without the option, noticing it."""

from collections.abc import Callable, Sequence
from dataclasses import astuple
from typing import Any

from lit_loss.window.numbers import Sums
from lit_loss.window.objective import Objective
from lit_loss.window.ranks import Ranks
from lit_loss.window.regroup.hint import PaddingHint
from lit_loss.window.regroup.neighbours import Neighbours, groups_of
from lit_loss.window.regroup.regrouper import Regrouper, TokenCounts


class Padding:
    """One rank's, for one run. Only training windows pass through it."""

    def __init__(self, objective: Objective, ranks: Ranks) -> None:
        self._objective, self._ranks = objective, ranks
        self._regrouper: Regrouper | None = None
        self._counts = TokenCounts()
        self._hint: PaddingHint | None = None
        self._has_started = False
        self.summary = ""  # of all ranks, once the fit has ended
        self.is_summary_shown = False  # whether something else shows it, such as the command

    def regrouped(self, fetch: Callable[[], list[Any]]) -> list[Any]:
        """What ``fetch`` returns, regrouped if the module asks for that. See `Regrouper.regroup`."""
        if not self._has_started:
            self._has_started = True
            if self._objective._regroups():
                self._regrouper = Regrouper(self._objective, Neighbours(self._ranks))
            elif self._ranks.rank == 0:
                self._hint = PaddingHint(self._objective, len(groups_of(self._ranks.size)[0]))
        return fetch() if self._regrouper is None else self._regrouper.regroup(fetch)

    def note_window(self, batches: Sequence[Any]) -> str | None:
        """Take a window's real microbatches once it is sure to run. Once in a fit, this may return a hint."""
        if self._regrouper is not None:
            self._counts += self._regrouper.counts
        return None if self._hint is None else self._hint.after(batches)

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
