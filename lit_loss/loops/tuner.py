"""The learning-rate and batch-size finders, which the ``Tuner`` runs as callbacks.

Each saves a checkpoint, trains for a while inside the run, and loads the checkpoint again. Here those trials are made
the same for every split, and what the checkpoint does not bring back is put back.
"""

from collections.abc import Callable
from functools import partial
from typing import Protocol, runtime_checkable

import torch
from lightning.pytorch import LightningModule, Trainer

from lit_loss.loops.callbacks import Hook, show_updates
from lit_loss.loops.compat.packages import package_of
from lit_loss.loops.optimizers import unpacked
from lit_loss.loops.plan import FollowsResumption
from lit_loss.loops.resume.randomness import random_state, set_random_state
from lit_loss.loops.run import Run
from lit_loss.patches import Patches


@runtime_checkable
class _HasGlobalBatch(Protocol):
    """A DataModule that works out the accumulation from its batch size."""

    def _derive_accumulation(self, trainer: Trainer) -> None: ...


def adapt(run: Run, original: Callable[[], None]) -> None:
    """Wraps a call that comes after ``configure_callbacks``."""
    stock = package_of(run.trainer).callbacks
    for callback in run.trainer.callbacks:
        if isinstance(callback, stock.LearningRateFinder):
            run.patches.wrap(callback, "lr_find", partial(_find_rate, run))
            run.patches.wrap(callback, "lr_find", partial(_search, run))
        if isinstance(callback, stock.BatchSizeFinder):
            run.patches.wrap(callback, "scale_batch_size", partial(_search, run))
    original()


def _search(run: Run, original: Hook, trainer: Trainer, module: LightningModule) -> None:
    """Run a finder, and leave the run as if it had been started with the value that was found."""
    fit_loop, device, stock = trainer.fit_loop, trainer.strategy.root_device, package_of(trainer).callbacks
    schedulers = [c for c in run.trainer.callbacks if isinstance(c, stock.GradientAccumulationScheduler)]

    def trial(original: Hook) -> None:
        with Patches() as patches:
            # A finder sets the callbacks aside, but these decide how many rows an update has.
            kept = [stock.LambdaCallback(on_train_epoch_start=c.on_train_epoch_start) for c in schedulers]
            patches.set(trainer, "callbacks", [*run.trainer.callbacks, *kept])
            _follow_batch_size(trainer)
            patches.set(trainer, "accumulate_grad_batches", trainer.accumulate_grad_batches)  # which they change
            original()

    fit_loop.setup_data()
    loaders = [] if fit_loop._combined_loader is None else fit_loop._combined_loader.flattened
    with Patches() as patches:
        patches.callback(set_random_state, random_state(device, loaders), device, loaders)
        # The finder's checkpoint would take the place of one that this run is resuming, and has only half restored.
        for name in ("_loaded_checkpoint", "_ckpt_path"):
            patches.set(trainer._checkpoint_connector, name, getattr(trainer._checkpoint_connector, name))
        for loop in (fit_loop, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop):
            patches.callback(loop.on_iteration_done)  # which clears its note of a restart
        patches.wrap(fit_loop, "run", trial)
        original(trainer, module)  # under the Tuner, this ends the run
    _follow_batch_size(trainer)
    _plan_schedule_again(trainer)


def _find_rate(run: Run, original: Hook, trainer: Trainer, module: LightningModule) -> None:
    if not all(isinstance(optimizer, torch.optim.Optimizer) for optimizer in trainer.optimizers):
        raise ValueError(
            "The learning-rate finder cannot give a scheduler to DeepSpeed's own optimizer. Find the rate with "
            'strategy="exact_fsdp" or "exact_ddp", which make the same updates, and then set it yourself.'
        )

    def trial(original: Hook) -> None:
        with Patches() as patches:
            show_updates(run, run.trainer.callbacks[0], patches)  # the one that records the curve
            original()

    with Patches() as patches:
        if hasattr(module, "on_nonfinite"):  # the search is meant to go on until the loss diverges
            patches.set(module, "on_nonfinite", "skip")
        patches.wrap(trainer.fit_loop, "run", trial)
        original(trainer, module)


def _follow_batch_size(trainer: Trainer) -> None:
    if isinstance(datamodule := getattr(trainer, "datamodule", None), _HasGlobalBatch):
        datamodule._derive_accumulation(trainer)


def _plan_schedule_again(trainer: Trainer) -> None:
    """The shipped schedule was planned for the earlier rate and number of updates, and would go back to those."""
    for index, config in enumerate(trainer.lr_scheduler_configs if trainer.global_step == 0 else ()):
        if isinstance(config.scheduler, FollowsResumption):
            planned = unpacked(trainer.lightning_module.configure_optimizers(), trainer)[1][index]
            for group, new in zip(config.scheduler.optimizer.param_groups, planned.optimizer.param_groups, strict=True):
                group.update(lr=new["lr"], initial_lr=new["initial_lr"])
            planned.optimizer, config.scheduler = config.scheduler.optimizer, planned
