"""Attaching to a Trainer for one run: checking it, and wrapping what ``wrapped`` lists until its teardown."""

from collections.abc import Callable
from typing import TypeVar

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus

from lit_loss.loops import wrapped
from lit_loss.loops.compat.internals import expect, locate
from lit_loss.loops.compat.packages import package_of
from lit_loss.loops.compat.versions import check_version
from lit_loss.loops.engine import TrainerEngine
from lit_loss.loops.run import Run
from lit_loss.loops.setup import refuse_for_manual_optimization, refuse_unsupported
from lit_loss.patches import require

T = TypeVar("T")

_RUN_ATTRIBUTE = "_lit_loss_run"


def attach(engine: TrainerEngine) -> None:
    """Make the engine's trainer read and update by windows."""
    trainer, package = engine.trainer, package_of(engine.trainer)
    check_version(package)
    check_version(torch)
    expect(package, wrapped.USED_OF_PACKAGE)
    expect(trainer, wrapped.USED_OF_TRAINER)
    expect(torch, wrapped.USED_OF_TORCH if trainer.world_size > 1 else ())
    run = Run(engine)
    refuse_unsupported(run)
    if run.is_manual:
        refuse_for_manual_optimization(run)
    methods = list(wrapped.methods(run))
    expect(trainer, [path for path, _ in methods])

    setattr(trainer, _RUN_ATTRIBUTE, run)
    run.patches.callback(delattr, trainer, _RUN_ATTRIBUTE)
    run.patches.callback(run.fillers.end_batch)
    for path, wrapper in methods:
        run.patches.wrap(*locate(trainer, path), wrapper)


def is_starting(trainer: Trainer | None, module: LightningModule) -> bool:
    """Whether the trainer is about to fit, validate or test this module, and has no run yet."""
    return (
        trainer is not None
        and getattr(trainer, "lightning_module", None) is module
        and trainer.state.status == TrainerStatus.RUNNING
        and trainer.state.fn != TrainerFn.PREDICTING
        and current_run(trainer) is None
    )


def trainer_of(module: LightningModule | None) -> Trainer | None:
    """``module.trainer``, or None where that would raise."""
    return require(module, "_trainer")


def compiled_like_steps(module: LightningModule, method: Callable[..., T]) -> Callable[..., T]:
    """The method as Lightning would compile it, if the Trainer was given ``torch.compile(module)``."""
    return method if module._compiler_ctx is None else module._compiler_ctx["dynamo_ctx"](method)


def use_running_ranks(trainer: Trainer) -> None:
    """Keep the Trainer from starting processes of its own."""
    trainer.strategy._launcher = None


def current_run(trainer: Trainer | None) -> Run | None:
    return getattr(trainer, _RUN_ATTRIBUTE, None)


def is_in_training_step(module: LightningModule) -> bool:
    """Whether Lightning is calling the module's ``training_step``."""
    trainer = trainer_of(module)
    # Lightning leaves the name of the hook behind when a step raises, hence the other conditions.
    is_running = trainer is not None and trainer.training and trainer.state.status == TrainerStatus.RUNNING
    return is_running and module._current_fx_name == "training_step"
