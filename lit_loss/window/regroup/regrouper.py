"""Regrouping a window before it opens, so that all that follows takes the new microbatches for the loader's own.

1. Each rank tells its neighbours the lengths of its rows.
2. All of them work out the same plan: which rows share a microbatch, and which rank runs it.
3. Each rank cuts its rows out of their padding, and sends each to the one rank that takes it.
4. Each rank pads its new microbatches as the loader would have.

A rank keeps its number of microbatches, so whatever counts batches, such as a checkpoint's position, is unaffected.
Microbatches with other entries, such as weights that only some have, form a pool of their own.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np

from lit_loss.window.objective import Objective, PaddedPart
from lit_loss.window.regroup.cuts import size_of
from lit_loss.window.regroup.entries import Path
from lit_loss.window.regroup.neighbours import Neighbours
from lit_loss.window.regroup.pool import Pool
from lit_loss.window.regroup.rows import NARROWEST, Rows, Selection
from lit_loss.window.regroup.survey import Microbatch, Survey, can_regroup, lengths_in, scored_in

Paths = frozenset[Path]  # of all the entries of a microbatch


@dataclass(frozen=True)
class TokenCounts:
    """The tokens of some windows. They add up over windows and over ranks."""

    real: int = 0
    given: int = 0  # with the loader's padding
    regrouped: int = 0  # with the padding that is left

    def __add__(self, other: "TokenCounts") -> "TokenCounts":
        return TokenCounts(*map(sum, zip(astuple(self), astuple(other), strict=True)))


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
        untouched: list[Any] = []
        own: dict[Paths, list[Microbatch]] = {}
        pools: dict[Paths, Pool] = {}

        def survey() -> list[dict[Paths, Survey]]:
            fetched.extend(fetch())
            for batch in fetched:
                if can_regroup(parts := self._objective._padded_parts(batch)):
                    microbatch = Microbatch(batch, parts)
                    own.setdefault(frozenset(microbatch.entries), []).append(microbatch)
                else:
                    untouched.append(batch)
            return [{paths: Survey.of(microbatches) for paths, microbatches in own.items()}] * neighbours.size

        def rows_for_each() -> Sequence[dict[Paths, Rows] | None]:
            if surveys is None:
                return [None] * neighbours.size
            for paths in dict.fromkeys(chain(*surveys)):
                pools[paths] = Pool([of_rank.get(paths) or Survey.of([]) for of_rank in surveys], self._per_row)
                self._per_row |= {path for path, part in pools[paths].forms.items() if part is None}
            sent: list[dict[Paths, Rows]] = [{} for _ in range(neighbours.size)]
            for paths, microbatches in own.items():
                rows = pools[paths].rows_of(microbatches)
                for target, for_target in enumerate(sent):
                    if len(indices := pools[paths].sent(neighbours.place, target)):
                        for_target[paths] = rows.take(indices)
            return sent

        surveys = neighbours.swap(survey)
        received = neighbours.swap(rows_for_each)
        neighbours.raise_own_error()
        if received is None:
            return fetched
        sized: list[tuple[int, Any]] = []
        for paths, microbatches in own.items():
            rows = Rows.joined([sent[paths] for sent in received if paths in sent])
            sized += self._new_microbatches(pools[paths], rows, microbatches[0])
        self.counts = TokenCounts(
            real=sum(int(batch.lengths.sum()) for batch in chain(*own.values())),
            given=sum(part.size for batch in chain(*own.values()) for part in batch.parts),
            regrouped=sum(size for size, _ in sized),
        )
        return [batch for _, batch in sorted(sized, key=itemgetter(0), reverse=True)] + untouched

    def _new_microbatches(self, pool: Pool, rows: Rows, model: Microbatch) -> Iterator[tuple[int, Any]]:
        """Those that this rank makes of the rows that it has received, each after its size."""
        numbers, plan = pool.taken_by(self._neighbours.place), pool.plan[self._neighbours.place]
        selections = [rows.trimmed(numbers.searchsorted(taken)) for taken in plan]
        must_check = model.has_derived_tokens()
        for taken, selection, batch in zip(plan, selections, pool.padded(rows, selections, model), strict=True):
            if must_check:
                parts = self._objective._padded_parts(batch)
                _check_same_rows(parts, selection.widths, pool.lengths[taken], pool.scored[taken])
            yield size_of(pool.lengths[taken]), batch


def padded_and_trimmed(objective: Objective, batch: Any, count: int) -> Iterator[tuple[Any, ...]]:
    """Each of the shortest scored rows as two microbatches of its own: at the batch's width, and trimmed."""
    given = Microbatch(batch, objective._padded_parts(batch))
    pool = Pool([Survey.of([given])])
    rows, widths = pool.rows_of([given]), [part.used.shape[1] for part in given.parts]
    for number in sorted(np.flatnonzero(pool.scored), key=lambda number: pool.lengths[number].sum())[:count]:
        row = np.array([number])
        yield tuple(pool.padded(rows, [Selection(row, widths), rows.trimmed(row)], given))


def _check_same_rows(parts: Sequence[PaddedPart], widths: list[int], lengths: np.ndarray, scored: np.ndarray) -> None:
    """A module may derive its mask or its targets from the batch, in a way that trimming changes."""
    if not (
        [part.used.shape for part in parts] == [(len(lengths), width) for width in widths]
        and np.array_equal(lengths_in(parts).clip(min=NARROWEST), lengths)
        and np.array_equal(scored_in(parts), scored)
    ):
        raise ValueError(
            "regroup=True has trimmed the batch's entries, and `token_batch` now reads other tokens from them. Make "
            "`input_ids`, `attention_mask` and the labels in the collator, all of one shape, or leave regroup off."
        )
