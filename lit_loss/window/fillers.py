"""Fillers: microbatches of weight zero, which keep a rank without data in step with the others."""

import copy
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lit_loss.window.objective import Objective
from lit_loss.window.ranks import Ranks


def make_fillers(batches: list[Any], ranks: Ranks, *, shortest: int, longest: int, lender: int) -> list[Any]:
    """The copies that bring this rank's batches up to those of the longest rank, which is ``lender``.

    They come from this very window, by borrowing if need be. An older batch could be one that was skipped as
    non-finite, and zero times NaN would spoil every later window.
    """
    model = batches[-1] if batches else None
    if shortest == 0 < longest:
        borrowed = ranks.lend(model, lender)
        model = model if batches else borrowed
    # Copies, because hooks and steps may change a batch in place.
    return [copy.deepcopy(model) for _ in range(longest - len(batches))]


class MetricStates:
    """The states of a module's own torchmetrics, as they are now."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._states = [(child, _copy_state(child)) for child in module.modules() if isinstance(child, Metric)]

    def restore(self) -> None:
        for metric, state in self._states:
            for name, value in state.items():
                setattr(metric, name, value)


class FillerGuard:
    """Tells the module when it is on a filler, and keeps fillers out of its own torchmetrics."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._before_filler: MetricStates | None = None
        self.is_filler = False

    def start_batch(self, is_filler: bool) -> None:
        self.end_batch()
        if is_filler:
            self._mark(True)
            self._before_filler = MetricStates(self._module)

    def end_batch(self) -> None:
        if self._before_filler is not None:
            self._mark(False)
            self._before_filler.restore()
            self._before_filler = None

    def _mark(self, is_filler: bool) -> None:
        self.is_filler = is_filler
        if isinstance(self._module, Objective):
            self._module._on_filler = is_filler


def _copy_state(metric: Metric) -> dict[str, Any]:
    return {name: s.clone() if isinstance(s, Tensor) else list(s) for name, s in metric.metric_state.items()}
