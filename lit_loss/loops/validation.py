"""Validating every so many updates, where Lightning can only count microbatches or epochs."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

from lit_loss.functional.options import check_whole_number
from lit_loss.loops.compat.packages import package_of
from lit_loss.patches import NoneWhenPickled, Patches


class _OwnPatches(NoneWhenPickled, Patches):
    """For a module that has neither a mixin nor an exact strategy, and so no run that would undo them."""


class UpdateInterval:
    """What ``ValidateEvery`` adds to the ``Callback`` of either Lightning package."""

    def __init__(self, updates: int) -> None:
        check_whole_number("updates", updates, 1)
        self.updates = updates
        self._step_before: int | None = None  # as of the current batch's start, until the validation that follows it
        self._patches: Patches | None = None
        self._is_attached = False

    def attach(self, trainer: Any, patches: Patches) -> None:
        """Take over the Trainer's decision to validate, until the patches are undone."""
        if trainer.fast_dev_run:
            return
        _refuse_other_intervals(trainer)
        self._step_before = None
        patches.set(self, "_is_attached", True)
        # By this, ModelCheckpoint and EarlyStopping act after each validation instead of at each epoch's end.
        patches.set(trainer, "check_val_every_n_epoch", None)
        patches.wrap(trainer.fit_loop.epoch_loop, "_should_check_val_fx", partial(self._should_validate, trainer))
        for saver in trainer.checkpoint_callbacks:
            if getattr(saver, "monitor", None) is not None:
                self._save_after_validating(trainer, saver, patches)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit" or self._is_attached:
            return
        self._patches = _OwnPatches()
        self.attach(trainer, self._patches)
        for earlier in trainer.callbacks[: trainer.callbacks.index(self)] if self._is_attached else ():
            if isinstance(earlier, package_of(trainer).callbacks.EarlyStopping):  # its `setup` has chosen epochs
                self._patches.set(earlier, "_check_on_train_epoch_end", False)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._patches is not None:
            self._patches.close()
        self._patches = None

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._is_attached and not (trainer.enable_validation and sum(trainer.num_val_batches)):
            rank_zero_warn("ValidateEvery does nothing, since this run has no validation.")
            trainer.check_val_every_n_epoch = 1  # or ModelCheckpoint would wait for one

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._step_before = trainer.global_step

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._step_before = None

    def _is_due(self, trainer: Any) -> bool:
        """Under manual optimization, one batch may make several updates."""
        before = self._step_before
        has_passed = before is not None and trainer.global_step // self.updates > before // self.updates
        return has_passed and trainer.enable_validation

    def _should_validate(self, trainer: Any, original: Callable[[Any], bool], fetcher: Any) -> bool:
        is_stopping = trainer.should_stop and trainer.fit_loop._can_stop_early  # which validates once more
        return self._is_due(trainer) or (is_stopping and trainer.enable_validation)

    def _save_after_validating(self, trainer: Any, saver: Any, patches: Patches) -> None:
        """With ``every_n_train_steps`` it saves before the validation, and would score it by the previous one."""
        postponed: list[Callable[[], None]] = []

        def end_batch(original: Callable[..., None], *args: Any) -> None:
            if self._is_due(trainer) and sum(trainer.num_val_batches):
                postponed.append(partial(original, *args))
            else:
                original(*args)

        def end_validation(original: Callable[..., None], *args: Any) -> None:
            while postponed:
                postponed.pop()()
            original(*args)

        patches.wrap(saver, "on_train_batch_end", end_batch)
        patches.wrap(saver, "on_validation_end", end_validation)


class ValidateEvery(UpdateInterval, Callback):
    """Validates whenever ``global_step`` reaches a multiple of ``updates``, and not at the ends of epochs.

    ``ModelCheckpoint`` and ``EarlyStopping`` then act after each of these validations. It works with any module.

    Args:
        updates: The number of updates from one validation to the next, however many microbatches they take.
    """


def updates_between_validations(trainer: Any) -> int | None:
    """None unless the Trainer has a ``ValidateEvery``."""
    return next((callback.updates for callback in trainer.callbacks if isinstance(callback, UpdateInterval)), None)


def _refuse_other_intervals(trainer: Any) -> None:
    interval = getattr(trainer, "val_check_interval", None)  # absent when validation goes by the clock
    others = {
        "the Trainer's val_check_interval": not (isinstance(interval, float) and interval == 1.0),
        "the Trainer's check_val_every_n_epoch": trainer.check_val_every_n_epoch not in (1, None),
        "another ValidateEvery": sum(isinstance(callback, UpdateInterval) for callback in trainer.callbacks) > 1,
    }
    for other, is_set in others.items():
        if is_set:
            raise ValueError(f"ValidateEvery and {other} both say when to validate. Remove one of them.")
