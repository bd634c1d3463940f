"""A loss over a whole evaluation set, or over groups of its rows in the data's order."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from lit_loss.window.objective import WHOLE_TERM, WholeLoss
from lit_loss.window.results import WindowSums
from lit_loss.window.sums import term_sums
from lit_loss.window.whole.features import ROW_INDEX, Features, FeatureTable, checked_loss, rows_of
from lit_loss.window.worker import Worker


class EvaluationSet:
    """Collects the features of one loader's batches, whichever windows they are read in."""

    def __init__(self, worker: Worker, loss: WholeLoss) -> None:
        self._worker, self._loss = worker, loss
        self._table = FeatureTable()

    def for_step(self, batch: Any, *, is_filler: bool) -> Callable[[bool], None]:
        """A function that adds this batch's features, at its first call."""
        waiting = [batch]

        def add(_: bool) -> None:
            if waiting:
                self._table.add(len(self._table.parts), waiting.pop(), self._loss.row_features, is_filler=is_filler)

        return add

    def join(self, dealt_batch_size: int | None) -> Features:
        """The features of all ranks, once every batch has been added."""
        joined, self._table = self._table.join(self._worker.ranks, dealt_batch_size), FeatureTable()
        if self._loss.group_size is None or joined.rows <= self._loss.group_size:
            return joined.features
        if not joined.is_in_data_order:
            raise ValueError(
                "evaluation_group_size forms groups in the data's order, which is lost here: the ranks were not dealt "
                "single rows in turn, or `row_features` changes their number. Return each row's place in the data as "
                f"the feature {ROW_INDEX!r}, or leave evaluation_group_size at None to score the whole set."
            )
        if ROW_INDEX in joined.features and len(joined.features[ROW_INDEX].unique()) < joined.rows:
            raise ValueError(f"Two rows have the same {ROW_INDEX!r}, so their groups would depend on the split.")
        return joined.features

    def score(self, sets: Sequence[Features]) -> WindowSums:
        """The loss of these sets as one. Each group counts by its number of rows, since the last may be short."""
        sets = [features for features in sets if rows_of(features)]
        if not sets:
            return WindowSums()
        features = sets[0] if len(sets) == 1 else {key: torch.cat([part[key] for part in sets]) for key in sets[0]}
        rows = rows_of(features)
        size = self._loss.group_size or rows
        groups = [{key: values[i : i + size] for key, values in features.items()} for i in range(0, rows, size)]
        losses = self._worker.engine.call_inside(lambda: [checked_loss(self._worker.window_loss(g)) for g in groups])
        total = sum(loss * rows_of(group) for loss, group in zip(torch.stack(losses).tolist(), groups, strict=True))
        return WindowSums({WHOLE_TERM: term_sums(WHOLE_TERM, None, rows, None, None, total)})
