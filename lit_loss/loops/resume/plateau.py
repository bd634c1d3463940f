"""``ReduceLROnPlateau`` across a resume.

It steps after the hooks in which checkpoints are saved, and on metrics that a checkpoint does not hold. So a checkpoint
notes which of its steps are still owed, and on what values, and a resumed run takes those first. So it does
with a validation that ``ValidateEvery`` had yet to start.
"""

import zlib
from collections.abc import Callable
from typing import Any

from lightning.pytorch.utilities.rank_zero import rank_zero_warn

from lit_loss.functional.floats import as_float64
from lit_loss.loops.resume.progress import Owed, monitored, progress_of
from lit_loss.loops.run import Run
from lit_loss.loops.validation import updates_between_validations
from lit_loss.patches import Patches
from lit_loss.window.numbers import Maxima, Message, ranks_differ, to_compare


class PlateauSteps:
    """Each method that takes ``original`` wraps one of Lightning's."""

    def __init__(self, run: Run) -> None:
        self._trainer, self._epoch_loop = run.trainer, run.trainer.fit_loop.epoch_loop
        self._ranks, self._progress = run.ranks, progress_of(run.trainer)
        self._progress.owed = Owed()  # an earlier run's was for other schedulers

    def note_update(self, original: Callable[..., Any], *args: Any) -> Any:
        output = original(*args)
        if not self._trainer.fit_loop._should_accumulate():  # under manual optimization, it follows each microbatch
            self._owe_for_update()
        return output

    def _owe_for_update(self) -> None:
        trainer, owed = self._trainer, self._progress.owed
        owed.steps, owed.metrics = {"step": self._epoch_loop.batch_progress.current.ready}, {}
        has_plateau = any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs)
        if has_plateau or updates_between_validations(trainer):
            is_counted = trainer._val_check_time_interval is None  # one by the clock is never the same twice
            owed.validation = is_counted and self._epoch_loop._should_check_val_fx(trainer.fit_loop._data_fetcher)

    def note_validation(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._progress.owed.validation &= self._trainer.sanity_checking
        original(*args, **kwargs)

    def note_steps(self, original: Callable[..., None], interval: str, update_plateau_schedulers: bool) -> None:
        original(interval, update_plateau_schedulers)
        if update_plateau_schedulers:
            self._progress.owed.steps.pop(interval, None)
        elif interval == "epoch":
            self._progress.owed.steps[interval] = self._trainer.current_epoch

    def catch_up(self, original: Callable[[], None]) -> None:
        original()
        trainer, epoch_loop, owed = self._trainer, self._epoch_loop, self._progress.owed
        if self._progress.loaded is None:  # it is not a resumed run, or has trained by now
            return
        if owed.averages:
            rank_zero_warn(
                f"ReduceLROnPlateau monitors {owed.averages[0]!r}, an average over the epoch that a checkpoint from "
                "inside it does not hold, so its next step may differ from an unbroken run's. Resume from an epoch's "
                "end, or monitor a validation metric."
            )
        saved = {name: as_float64(value) for name, value in owed.metrics.items() if value is not None}
        trainer._logger_connector._callback_metrics.update(saved)
        owed.metrics, owed.averages = {}, []
        if owed.validation:
            self._validate()
        for interval in ("step", "epoch"):
            if interval in owed.steps:
                with Patches() as as_then:  # a scheduler's `frequency` goes by these counts
                    as_then.set(epoch_loop.batch_progress, "is_last_batch", True)
                    as_then.set(epoch_loop.batch_progress.current, "ready", owed.steps.get("step", 0))
                    if interval == "epoch":
                        as_then.set(trainer.fit_loop.epoch_progress.current, "completed", owed.steps[interval])
                    epoch_loop.update_lr_schedulers(interval, update_plateau_schedulers=True)

    def validate_unseen(self) -> None:
        """A validation that an unbroken run would not have, and whose results the schedulers must not step on."""
        before = monitored(self._trainer)
        self._progress.owed.metrics = before  # for a checkpoint that is saved in its last hook
        self._validate()
        after = monitored(self._trainer)
        self._progress.owed.metrics = {name: value for name, value in before.items() if value != after[name]}

    def monitor_value(self, original: Callable[[str], Any], key: str) -> Any:
        """The first rank's, which a checkpoint holds too. On values of their own, the ranks' weights would part."""
        earlier = self._progress.owed.metrics
        own = earlier[key] if key in earlier else original(key)

        def message() -> Message:
            value = None if own is None else float(own)
            digest = zlib.crc32(repr(value).encode())  # of its text, since NaN differs from itself
            is_used = self._ranks.rank == 0 and value is not None
            return {"monitored": Maxima({"digests": to_compare(digest)} | ({"first": (value,)} if is_used else {}))}

        found = self._ranks.reduce("stepping ReduceLROnPlateau", message)["monitored"]
        if ranks_differ(found["digests"]):
            self._ranks.warn(
                f"ReduceLROnPlateau monitors {key!r}, which differs between the ranks, so all go by the first one's. "
                "Log it with sync_dist=True, or monitor one of lit_loss's metrics."
            )
        return as_float64(found["first"][0]) if "first" in found else None

    def _validate(self) -> None:
        trainer, epoch_loop = self._trainer, self._epoch_loop
        with Patches() as patches:
            # Loggers get the values at the last update's step, as when Lightning itself validates.
            patches.set(epoch_loop, "_batches_that_stepped", epoch_loop._batches_that_stepped - 1)
            patches.set(trainer._logger_connector, "_first_loop_iter", trainer._logger_connector._first_loop_iter)
            trainer.validating = True
            trainer.lightning_module.on_validation_model_zero_grad()
            epoch_loop.val_loop.run()
            trainer.training = True
