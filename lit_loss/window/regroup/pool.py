"""The rows that neighbouring ranks pool in one window, and where each of them goes."""

from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, islice, pairwise
from typing import Any

import numpy as np

from lit_loss.window.regroup.cuts import deal_microbatches, plan_microbatches
from lit_loss.window.regroup.entries import Path, shaped_like
from lit_loss.window.regroup.rows import NARROWEST, Rows, Selection
from lit_loss.window.regroup.survey import Microbatch, Survey, forms_of


class Pool:
    """The rows of microbatches that have the same entries, numbered one rank after another, and the plan for them."""

    def __init__(self, surveys: Sequence[Survey], known_per_row: Collection[Path] = ()) -> None:
        self.forms = forms_of(surveys, known_per_row)
        self.fills = {path: fill for survey in reversed(surveys) for path, fill in survey.fills.items()}
        self.lengths, given = numbered([survey.lengths for survey in surveys])
        self.scored = np.concatenate([scored for survey in surveys for scored in survey.scored])
        if self._can_pad(surveys):
            self.plan = plan_microbatches(self.lengths, given, max(size for survey in surveys for size in survey.sizes))
        else:
            self.plan = deal_microbatches(self.lengths, given)
        self._starts = list(accumulate((sum(map(len, survey.lengths)) for survey in surveys), initial=0))
        on_left = {part for survey in surveys for part in survey.padded_on_left}
        on_left -= {part for survey in surveys for part in survey.padded_on_right}
        self._on_left = [part in on_left for part in range(self.lengths.shape[1])]

    def taken_by(self, place: int) -> np.ndarray:
        """The numbers of a rank's new rows, in rising order, which is the order in which they reach it."""
        return np.sort(np.concatenate([np.zeros(0, int), *self.plan[place]]))

    def sent(self, source: int, target: int) -> np.ndarray:
        """The rows that one rank sends to another, by their place among the sender's."""
        taken, (start, end) = self.taken_by(target), self._starts[source : source + 2]
        return taken[(taken >= start) & (taken < end)] - start

    def rows_of(self, microbatches: Sequence[Microbatch]) -> Rows:
        return Rows.joined([microbatch.rows(self.forms, self.fills) for microbatch in microbatches])

    def padded(self, rows: Rows, selections: Sequence[Selection], model: Microbatch) -> Iterator[Any]:
        """Microbatches in the form of the model, padded on the side and with the values that the loader uses."""
        return (shaped_like(model.batch, entries) for entries in rows.padded(selections, self._on_left, self.fills))

    def _can_pad(self, surveys: Sequence[Survey]) -> bool:
        """Only the loader knows what to pad an entry with. If it has padded nothing, rows of two widths can't meet."""
        unpadded = (path for path, part in self.forms.items() if part is not None and path not in self.fills)
        kinds = [kinds for survey in surveys for kinds in survey.kinds]
        return all(len({kind[path].shape for kind in kinds}) == 1 for path in unpadded)


def numbered(lengths: Sequence[Sequence[np.ndarray]]) -> tuple[np.ndarray, list[list[np.ndarray]]]:
    """The ``[rows, parts]`` lengths of each rank's microbatches as one array, and their rows' numbers in it."""
    by_microbatch = [own for of_rank in lengths for own in of_rank]
    numbers = (np.arange(*ends) for ends in pairwise(accumulate(map(len, by_microbatch), initial=0)))
    given = [list(islice(numbers, len(of_rank))) for of_rank in lengths]
    return np.concatenate(by_microbatch).clip(min=NARROWEST), given
