"""What a layout's result is held against: the same rows as one batch, and what known faults would make of them."""

import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lit_loss.verification.coupling import Coupling, CouplingExperiment
from lit_loss.verification.layout import LayoutResult
from lit_loss.verification.padding import PaddingExperiment
from lit_loss.verification.subject import Builder
from lit_loss.verification.trial import Outcome, Rows, run_trial
from lit_loss.verification.weights import Weights


class References:
    """Each is one more ``fit`` on one device, so it is run only when it is asked for."""

    def __init__(self, build: Builder, result: LayoutResult) -> None:
        self._build, self._result = build, result
        rows, first = self._rows("distinct"), result.first
        self._trial = replace(
            result.trial, rows=rows, start=first.start, split=result.split, with_mesh=first.needs_mesh
        )

    @cached_property
    def one_batch(self) -> Outcome:
        return self._run()

    @cached_property
    def other_seed(self) -> Outcome:
        return self._run(noise_seed=self._trial.seed + 1)

    @cached_property
    def other_rounding(self) -> Outcome:
        """From weights that differ in their last bit, which shows how far this model carries rounding errors."""
        generator = torch.Generator().manual_seed(0)
        start = dict(self._result.first.start)
        for name, values in start.items():
            if values.is_floating_point():
                bits = torch.randint(-1, 2, values.shape, generator=generator)
                start[name] = values + values * bits * torch.finfo(values.dtype).eps
        return self._run(start=start)

    @cached_property
    def with_duplicates(self) -> Outcome:
        return self._run(rows=self._rows("served"))

    @cached_property
    def mean_of_means(self) -> Outcome:
        rows = {key: pooled.microbatches for key, pooled in (self._result.window | self._result.validation).items()}
        return self._run(rows=rows, is_short=False, averages=True)

    @cached_property
    def other_order(self) -> Outcome:
        """With every row of the window in another place."""
        rows, rng = self._rows("distinct"), random.Random(self._trial.seed)
        for key in self._result.window:
            shuffled = rows[key][-1] = list(rows[key][-1])
            for place in reversed(range(1, len(shuffled))):  # Sattolo's shuffle
                other = rng.randrange(place)
                shuffled[place], shuffled[other] = shuffled[other], shuffled[place]
        return self._run(rows=rows)

    def coupling(self, tolerance: float) -> Coupling | None:
        """None unless an experiment shows that one row's gradient depends on the network's outputs for another."""
        experiment = CouplingExperiment(tolerance)
        rows = {key: experiment.batches(pooled.distinct) for key, pooled in self._result.window.items()}
        with suppress(Exception):  # a module may refuse repeated rows or disturbed values, and the report still stands
            self._run(rows=rows, is_short=False, learning_rate=0.0, watch=experiment.install)
            return experiment.result()
        return None

    def sees_padding(self, tolerance: float) -> bool:
        """False unless an experiment shows that a row's gradient depends on its padding."""
        experiment = PaddingExperiment(tolerance)
        rows = {key: [pooled.distinct] for key, pooled in self._result.window.items()}
        with suppress(Exception):  # a module may not run outside its step, and the report still stands
            self._run(rows=rows, is_short=False, learning_rate=0.0, watch=experiment.install)
        return experiment.sees_padding

    def intended_update(self, objective: Callable[[Any, Any], Tensor]) -> Weights:
        return self._run(objective=objective).intended_update

    def _run(self, **changes: Any) -> Outcome:
        return run_trial(self._build, replace(self._trial, **changes))

    def _rows(self, which: str) -> Rows:
        rows: Rows = {}
        for part in (self._result.warm_up, self._result.window, self._result.validation):
            for key, pooled in part.items():
                rows.setdefault(key, []).extend(filter(None, [getattr(pooled, which)]))
        return rows
