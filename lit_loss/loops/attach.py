"""Attaching the window to a Trainer for one run. Its changes to Lightning's loops are undone at teardown."""

import inspect
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus

from lit_loss.loops.compat.internals import OF_PACKAGE, OF_TRAINER, expect
from lit_loss.loops.compat.packages import package_of, refuse_other_package
from lit_loss.loops.compat.versions import check_version
from lit_loss.loops.evaluation import EvaluationReader
from lit_loss.loops.loaders import set_up_data, without_fetching
from lit_loss.loops.logs import Logs
from lit_loss.loops.precision import convert_input
from lit_loss.loops.resume.bookmark import Bookmark
from lit_loss.loops.resume.progress import progress_of
from lit_loss.loops.resume.randomness import random_state, set_random_state
from lit_loss.loops.reuse import Reuse, interval_unchecked, uses_of
from lit_loss.loops.run import Run
from lit_loss.loops.sigterm import SigtermRelay
from lit_loss.loops.training import WindowReader
from lit_loss.loops.update import Updater
from lit_loss.patches import Patches, not_called, require
from lit_loss.window.engine import Engine
from lit_loss.window.fillers import FillerGuard
from lit_loss.window.ranks import Ranks

_RUN_ATTRIBUTE = "_lit_loss_run"


def is_starting(trainer: Trainer | None, module: Any) -> bool:
    """Whether the trainer is about to fit, validate or test this module, and has no window yet."""
    return (
        trainer is not None
        and getattr(trainer, "lightning_module", None) is module
        and trainer.state.status == TrainerStatus.RUNNING
        and trainer.state.fn != TrainerFn.PREDICTING
        and current_run(trainer) is None
    )


def trainer_of(module: Any) -> Trainer | None:
    """``module.trainer``, or None where that would raise."""
    return require(module, "_trainer")


def current_run(trainer: Trainer | None) -> Run | None:
    return getattr(trainer, _RUN_ATTRIBUTE, None)


def attach(engine: Engine) -> Run:
    """Make the engine's trainer read and update by windows until its teardown."""
    trainer: Any = engine.trainer
    module = trainer.lightning_module
    _check_upstream(trainer)
    _refuse_mixed_packages(trainer)
    _refuse_what_cannot_be_counted(trainer, module)
    objective = module if hasattr(module, "_loss_step") else None
    patches, sigterm = Patches(), SigtermRelay(trainer)
    ranks = Ranks(trainer.strategy, sigterm)
    run = Run(trainer, module, objective, engine, ranks, FillerGuard(module, objective), patches)

    setattr(trainer, _RUN_ATTRIBUTE, run)
    patches.callback(delattr, trainer, _RUN_ATTRIBUTE)
    patches.callback(run.fillers.end_batch)
    patches.wrap(trainer, "_teardown", partial(_teardown, patches))
    for name in ("fit", "validate", "test", "predict"):
        patches.wrap(trainer, name, _refuse_nested_run)
    patches.watch(trainer.strategy, "setup", partial(_setup, run))
    patches.watch(trainer._logger_connector, "on_batch_end", partial(_end_batch, run))
    if not ranks.is_alone:
        sigterm.install(patches)
    if trainer.state.fn == TrainerFn.FITTING:
        _hide_unused_validation_step(run)
        _attach_to_training(run, trainer.fit_loop)
        _attach_to_evaluation(run, trainer.fit_loop.epoch_loop.val_loop, "val", "validation_step")
    elif trainer.state.fn == TrainerFn.VALIDATING:
        _attach_to_evaluation(run, trainer.validate_loop, "val", "validation_step")
    else:
        _attach_to_evaluation(run, trainer.test_loop, "test", "test_step")
    return run


def _check_upstream(trainer: Any) -> None:
    package = package_of(trainer)
    check_version(package)
    check_version(torch)
    expect(package, OF_PACKAGE)
    expect(trainer, OF_TRAINER)


def _refuse_mixed_packages(trainer: Any) -> None:
    loops = trainer.fit_loop, trainer.validate_loop, trainer.test_loop
    sources = [loop._data_source.instance for loop in loops]
    refuse_other_package(trainer, [trainer.lightning_module, *sources, *trainer.callbacks, *trainer.loggers])


def _refuse_what_cannot_be_counted(trainer: Any, module: Any) -> None:
    if trainer.state.fn == TrainerFn.FITTING and not module.automatic_optimization:
        raise ValueError(
            "lit_loss does not support manual optimization, because it must know where each update begins and ends. "
            "Leave `automatic_optimization` True, and customize the update in `optimizer_step`."
        )
    for name in ("training_step", "validation_step", "test_step"):
        step = getattr(module, name)
        if step is not None and "dataloader_iter" in inspect.signature(step).parameters:
            raise ValueError(
                f"`{name}` takes `dataloader_iter`, so its batches cannot be read ahead. "
                "Take `batch` instead, and use `prepare_window` to see several microbatches at once."
            )


def _refuse_nested_run(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    raise RuntimeError(
        "This Trainer is already running, and a second run inside the first would tear down its windows. "
        "Call it from `on_fit_end` or after the run, or use another Trainer."
    )


def _teardown(patches: Patches, original: Callable[[], None]) -> None:
    with patches:
        original()


def _setup(run: Run, original: Callable[[Any], None], trainer: Any) -> None:
    """Runs after the user's ``setup`` hook, which is as long as options may be changed."""
    _refuse_mixed_packages(trainer)  # `configure_callbacks` has run by now
    _refuse_what_cannot_be_counted(trainer, run.module)
    if run.objective is not None:
        run.objective._set_up_loss()
        progress_of(trainer)
        if trainer.precision_plugin.convert_input(torch.zeros(1, dtype=torch.float32)).dtype.itemsize < 4:
            run.patches.wrap(trainer.precision_plugin, "convert_input", partial(convert_input, run.objective))
    original(trainer)


def _end_batch(run: Run, original: Callable[[], None]) -> None:
    run.fillers.end_batch()
    original()


def _hide_unused_validation_step(run: Run) -> None:
    """Lightning takes a mixin's own step for the user's wish to validate: it warns, and its Tuner demands a loader."""
    is_provided = getattr(run.module.validation_step, "is_default", False)
    if is_provided and not run.trainer.fit_loop.epoch_loop.val_loop._data_source.is_defined():
        run.patches.wrap(run.module, "validation_step", package_of(run.trainer).LightningModule.validation_step)


def _guard_logged_values(run: Run, results: Any) -> None:
    if not run.ranks.is_alone:
        run.patches.wrap(results, "update_metrics", partial(run.fillers.update_logged_value, results))


def _attach_to_training(run: Run, fit_loop: Any) -> None:
    trainer, patches, epoch_loop = run.trainer, run.patches, fit_loop.epoch_loop
    bookmark = Bookmark(run)

    def setup_data(original: Callable[[], None]) -> None:
        with interval_unchecked(run):
            lengths = set_up_data(run, fit_loop, original)
        if lengths:
            if trainer.num_training_batches:
                require(trainer, "val_check_batch")
            reuse = Reuse.plan(run)
            fit_loop._data_fetcher = WindowReader(run, fit_loop._combined_loader, lengths, bookmark, reuse)
            interval = getattr(trainer, "val_check_interval", None)  # absent when validation goes by the clock
            if isinstance(interval, float) and interval == 1.0:
                trainer.val_check_batch = math.inf  # validate after the last batch, wherever `len()` says that is
        # Lightning forgets to, if `estimated_stepping_batches` built the loaders before the checkpoint was read.
        fit_loop._load_combined_loader_states()
        bookmark.resumed.foresee()

    def is_epoch_over(original: Callable[[], bool]) -> bool:
        is_reading = getattr(fit_loop._data_fetcher, "window", None) is not None
        return epoch_loop.batch_progress.is_last_batch if is_reading or bookmark.resumed.is_pending else original()

    def should_validate(original: Callable[[Any], bool], fetcher: Any) -> bool:
        if (uses_of(trainer) > 1 and trainer.val_check_batch == math.inf) or bookmark.resumed.validates_at_its_end():
            with Patches() as for_now:  # Lightning would take the limit on batches read for the end of the epoch
                for_now.set(trainer, "limit_train_batches", 1.0)
                for_now.set(trainer, "val_check_batch", math.inf)
                return original(fetcher)
        if trainer._val_check_time_interval is None or run.ranks.is_alone:
            return original(fetcher)
        # Each rank has its own clock, so they decide together, once per window.
        return not fit_loop._should_accumulate() and any(
            run.ranks.gather("timing validation", lambda: original(fetcher))
        )

    def validate(original: Callable[[], Any]) -> Any:
        started_at, device = time.perf_counter(), trainer.strategy.root_device
        before = random_state(device)
        results = original()
        set_random_state(before, device)  # or a run that resumes past this validation would get other dropout
        window = getattr(fit_loop._data_fetcher, "window", None)
        if window is not None:  # validation inside a window is not training time
            window.started_at += time.perf_counter() - started_at
        return results

    updater = Updater(run, bookmark)
    patches.wrap(fit_loop, "setup_data", setup_data)
    patches.wrap(fit_loop, "on_save_checkpoint", bookmark.save_loop)
    patches.watch(fit_loop, "load_state_dict", bookmark.load_loops)
    patches.wrap(fit_loop, "on_advance_end", bookmark.leave_epoch)
    patches.watch(epoch_loop, "reset", bookmark.enter_epoch)
    patches.watch(epoch_loop, "_num_ready_batches_reached", is_epoch_over)
    patches.watch(epoch_loop, "_should_check_val_fx", should_validate)
    patches.wrap(epoch_loop.val_loop, "run", validate)
    patches.wrap(epoch_loop.automatic_optimization, "_optimizer_step", updater.run_optimizer_hook)
    patches.wrap(trainer.strategy, "training_step", updater.training_step)
    patches.wrap(trainer.strategy, "backward", updater.backward)
    patches.wrap(trainer.strategy, "optimizer_step", updater.optimizer_step)
    _guard_logged_values(run, epoch_loop._results)


def _attach_to_evaluation(run: Run, loop: Any, stage: str, step_name: str) -> None:
    logs = Logs(run, stage)

    def reset(original: Callable[[], None]) -> None:
        run.patches.require_call(run.trainer.strategy, "setup")
        run.patches.require_call(loop, "setup_data")
        without_fetching(loop._combined_loader, original)
        loop._data_fetcher = EvaluationReader(run, loop, logs, stage, step_name)

    def step(*args: Any, **kwargs: Any) -> Any:
        if not isinstance(loop._data_fetcher, EvaluationReader):
            raise not_called(loop, "reset")
        return loop._data_fetcher.step(*args, **kwargs)

    run.patches.watch(loop, "setup_data", lambda original: set_up_data(run, loop, original))
    run.patches.wrap(loop, "reset", reset)
    run.patches.wrap(run.trainer.strategy, step_name, step)
    _guard_logged_values(run, loop._results)
