"""Regrouping a window before it opens, so that all that follows takes the new microbatches for the loader's own.

1. Each rank tells its neighbours the lengths of its rows.
2. All of them work out the same plan: which rows share a microbatch, and which rank runs it.
3. Each rank cuts its rows out of their padding, and sends each to the one rank that takes it.
4. Each rank pads its new microbatches as the loader would have.

A rank keeps its number of microbatches, so whatever counts batches, such as a checkpoint's position, is unaffected.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass
from itertools import accumulate, islice, pairwise
from typing import Any

import numpy as np

from lit_loss.window.objective import Objective, PaddedPart
from lit_loss.window.regroup.cuts import plan_microbatches, size_of
from lit_loss.window.regroup.entries import Path, shaped_like
from lit_loss.window.regroup.neighbours import Neighbours
from lit_loss.window.regroup.rows import NARROWEST, Rows
from lit_loss.window.regroup.survey import Microbatch, Survey, can_regroup, forms_of, scored_in


@dataclass(frozen=True)
class TokenCounts:
    """The tokens of some windows. They add up over windows and over ranks."""

    real: int = 0
    given: int = 0  # with the loader's padding
    regrouped: int = 0  # with the padding that is left

    def __add__(self, other: "TokenCounts") -> "TokenCounts":
        return TokenCounts(*map(sum, zip(astuple(self), astuple(other), strict=True)))


class Pool:
    """The rows of a group of ranks, numbered one rank after another, and the plan for them."""

    def __init__(self, surveys: Sequence[Survey], known_per_row: set[Path]) -> None:
        self.forms = forms_of(surveys, known_per_row)
        by_microbatch = [lengths for survey in surveys for lengths in survey.lengths]
        self.lengths = np.concatenate(by_microbatch).clip(min=NARROWEST)
        self.scored = np.concatenate([scored for survey in surveys for scored in survey.scored])
        self.starts = list(accumulate((sum(map(len, survey.lengths)) for survey in surveys), initial=0))
        numbers = (np.arange(*ends) for ends in pairwise(accumulate(map(len, by_microbatch), initial=0)))
        given = [list(islice(numbers, len(survey.lengths))) for survey in surveys]
        self.plan = plan_microbatches(self.lengths, given, max(size for survey in surveys for size in survey.sizes))
        self.fills = {path: fill for survey in reversed(surveys) for path, fill in survey.fills.items()}
        on_left = {part for survey in surveys for part in survey.padded_on_left}
        on_left -= {part for survey in surveys for part in survey.padded_on_right}
        self.on_left = [part in on_left for part in range(self.lengths.shape[1])]

    def taken_by(self, place: int) -> np.ndarray:
        """The numbers of a rank's new rows, in rising order, which is the order in which they reach it."""
        return np.sort(np.concatenate([np.zeros(0, int), *self.plan[place]]))

    def sent(self, source: int, target: int) -> np.ndarray:
        """The rows that one rank sends to another, by their place among the sender's."""
        taken, (start, end) = self.taken_by(target), self.starts[source : source + 2]
        return taken[(taken >= start) & (taken < end)] - start

    def padded(self, rows: Rows, widths: Sequence[int], model: Microbatch) -> Any:
        """A microbatch in the form of the model, padded on the side and with the values that the loader uses."""
        fills = {path: entry.fill for path, entry in model.entries.items()} | self.fills
        return shaped_like(model.batch, rows.padded(widths, self.on_left, fills))


class Regrouper:
    """Every rank calls :meth:`regroup` once for each window, also one that has no microbatch or whose loader raises."""

    def __init__(self, objective: Objective, neighbours: Neighbours) -> None:
        self._objective, self._neighbours = objective, neighbours
        self._per_row: set[Path] = set()  # the entries that earlier windows have shown to have no value for each column
        self.counts = TokenCounts()  # this rank's part of the last window's

    def regroup(self, fetch: Callable[[], list[Any]]) -> list[Any]:
        """As many microbatches as ``fetch`` returns.

        Call it inside a collective that shares errors. If it raises on one rank, its neighbours get back what they
        have fetched, and learn of the error there.
        """
        neighbours, self.counts = self._neighbours, TokenCounts()
        fetched: list[Any] = []
        own: list[Microbatch] = []
        untouched: list[Any] = []
        pool: Pool | None = None

        def survey() -> list[Survey]:
            fetched.extend(fetch())
            for batch in fetched:
                if can_regroup(parts := self._objective._padded_parts(batch)):
                    own.append(Microbatch(batch, parts))
                else:
                    untouched.append(batch)
            return [Survey.of(own)] * neighbours.size

        def rows_for_each() -> Sequence[list[Rows] | None]:
            nonlocal pool
            if surveys is None or not any(survey.sizes for survey in surveys):
                return [None] * neighbours.size
            pool = Pool(surveys, self._per_row)
            self._per_row |= {path for path, part in pool.forms.items() if part is None}
            if not own:
                return [[]] * neighbours.size
            rows = Rows.joined([batch.rows(pool.forms, pool.fills) for batch in own])
            sent = (pool.sent(neighbours.place, target) for target in range(neighbours.size))
            return [[rows.take(indices)] if len(indices) else [] for indices in sent]

        surveys = neighbours.swap(survey)
        received = neighbours.swap(rows_for_each)
        neighbours.raise_own_error()
        if received is None or pool is None or not own:
            return fetched
        rows, numbers = Rows.joined([rows for sent in received for rows in sent]), pool.taken_by(neighbours.place)
        plan = pool.plan[neighbours.place]
        self.counts = TokenCounts(
            real=sum(int(batch.lengths.sum()) for batch in own),
            given=sum(part.size for batch in own for part in batch.parts),
            regrouped=sum(size_of(pool.lengths[taken]) for taken in plan),
        )
        return [self._padded(rows.take(numbers.searchsorted(taken)), taken, pool, own[0]) for taken in plan] + untouched

    def _padded(self, rows: Rows, numbers: np.ndarray, pool: Pool, model: Microbatch) -> Any:
        batch = pool.padded(rows, widths := rows.widths, model)
        _check_same_rows(self._objective._padded_parts(batch), widths, pool.lengths[numbers], pool.scored[numbers])
        return batch


def saving_of(objective: Objective, batches: Sequence[Any]) -> float:
    """How many times fewer tokens these microbatches would have, regrouped by one rank. It raises what that would."""
    parted = [(batch, objective._padded_parts(batch)) for batch in batches]
    given = [Microbatch(batch, parts) for batch, parts in parted if can_regroup(parts)]
    pool = Pool([survey := Survey.of(given)], set())
    for microbatch in given:
        microbatch.rows(pool.forms, pool.fills)
    return sum(survey.sizes) / sum(size_of(pool.lengths[taken]) for taken in pool.plan[0])


def padded_and_trimmed(objective: Objective, batch: Any, count: int) -> Iterator[tuple[Any, Any]]:
    """Each of the shortest scored rows as two microbatches of its own: at the batch's width, and trimmed."""
    given = Microbatch(batch, objective._padded_parts(batch))
    pool = Pool([Survey.of([given])], set())
    rows, widths = given.rows(pool.forms, pool.fills), [part.used.shape[1] for part in given.parts]
    for number in sorted(np.flatnonzero(pool.scored), key=lambda number: pool.lengths[number].sum())[:count]:
        row = rows.take(np.array([number]))
        yield pool.padded(row, widths, given), pool.padded(row, row.widths, given)


def _check_same_rows(parts: Sequence[PaddedPart], widths: list[int], lengths: np.ndarray, scored: np.ndarray) -> None:
    """A module may derive its mask or its targets from the batch, in a way that trimming changes."""
    if not (
        [part.used.shape for part in parts] == [(len(lengths), width) for width in widths]
        and np.array_equal(np.stack([part.lengths.numpy() for part in parts], 1).clip(min=NARROWEST), lengths)
        and np.array_equal(scored_in(parts), scored)
    ):
        raise ValueError(
            "regroup=True has trimmed the batch's entries, and `token_batch` now reads other tokens from them. Make "
            "`input_ids`, `attention_mask` and the labels in the collator, all of one shape, or leave regroup off."
        )
