"""Handing finished values to Lightning's loggers, callbacks and progress bar."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.pytorch.utilities.rank_zero import WarningCache
from torch import Tensor

from lit_loss.loops.run import Run

NUMBERED = "/dataloader_idx_"

_SOURCE = "lit_loss"
_ON_PROGRESS_BAR = ("loss", "perplexity")


class Logs:
    """Logs one stage's values. They are the same on every rank, so nothing is reduced here."""

    def __init__(self, run: Run, stage: str) -> None:
        self._run, self._stage = run, stage
        self._warnings = WarningCache()
        self._logged_by_suffix: dict[str, list[str]] = {}

    def log_update(self, values: Mapping[str, Tensor]) -> None:
        """Log once. Through ``self.log``, a value would be sent again after a skipped window."""
        trainer = self._run.trainer
        named = self._named(values)
        connector = trainer._logger_connector
        metrics = {name: value for name, value, _ in named}
        connector._callback_metrics.update(metrics)
        connector._logged_metrics.update(metrics)
        connector._progress_bar_metrics.update({name: value.item() for name, value, on_bar in named if on_bar})
        if connector.should_update_logs or trainer.fast_dev_run:
            connector.log_metrics(metrics)

    def log_evaluation(self, values: Mapping[str, Tensor], suffix: str) -> None:
        """Log for the loader that has just ended, while Lightning's results still point at it.

        Lightning adds its own suffix, ``/dataloader_idx_1``, by itself. Any other becomes part of the names.
        """
        trainer = self._run.trainer
        connector = trainer._logger_connector
        for name in self._logged_by_suffix.pop(suffix, []):  # an empty set must not show the previous run's value
            for metrics in (connector._callback_metrics, connector._logged_metrics, connector._progress_bar_metrics):
                metrics.pop(name + suffix, None)
        is_numbered = suffix.startswith(NUMBERED)
        own_suffix = "" if is_numbered else suffix
        for name, value, on_bar in self._named(values):
            # With no `sync_dist_fn`, `sync_dist` only silences Lightning's advice to set it.
            options = {"batch_size": 1, "sync_dist": True, "add_dataloader_idx": is_numbered}
            trainer._results.log(_SOURCE, name + own_suffix, value, prog_bar=on_bar and not own_suffix, **options)
            self._logged_by_suffix.setdefault(suffix, []).append(name)

    def _named(self, values: Mapping[str, Tensor]) -> list[tuple[str, Tensor, bool]]:
        objective, trainer = self._run.objective, self._run.trainer
        if objective is None or trainer.barebones:
            return []
        names = {metric: objective.log_name(self._stage, metric) for metric in values}
        self._warn_of_clashes(trainer._results, set(names.values()))
        return [(name, values[metric], metric in _ON_PROGRESS_BAR) for metric, name in names.items() if name]

    def _warn_of_clashes(self, results: Any, names: set[str | None]) -> None:
        for result in results.values():
            if result.meta.name in names and not result.meta.fx.startswith(_SOURCE):
                self._warnings.warn(
                    f"Both your `self.log` call and lit_loss log {result.meta.name!r}, and only lit_loss's value is "
                    "the same for every split. Remove your call, or rename ours in `log_name`."
                )


def update_value(run: Run, loop: Any, original: Callable[..., None], key: str, value: Any, batch_size: float) -> None:
    """Wraps the call in which ``self.log`` adds a value to the epoch's."""
    if run.fillers.is_filler and isinstance(value, Tensor):
        batch_size = 0
        value = torch.zeros_like(value) if loop._results[key].meta.is_sum_reduction else value.nan_to_num()
    # Lightning averages the ranks' batch sizes in an integer tensor, which truncates once shards are uneven.
    original(key, value, float(batch_size))


def end_batch(run: Run, original: Callable[[], None]) -> None:
    run.fillers.end_batch()
    original()
