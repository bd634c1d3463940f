"""A run's start and end: refusing what cannot be exact, setting the objective up, and putting the Trainer back."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lit_loss.loops.compat.packages import refuse_other_package
from lit_loss.loops.precision import convert_input
from lit_loss.loops.resume.progress import progress_of
from lit_loss.loops.run import Run


def refuse_unsupported(run: Run) -> None:
    trainer, module = run.trainer, run.module
    sources = [loop._data_source.instance for loop in (trainer.fit_loop, trainer.validate_loop, trainer.test_loop)]
    refuse_other_package(trainer, [module, *sources, *trainer.callbacks, *trainer.loggers])
    if trainer.state.fn == TrainerFn.FITTING and module.automatic_optimization == run.is_manual:
        raise ValueError("`automatic_optimization` changed after the run had started. Set it in `__init__`.")
    for name in ("training_step", "validation_step", "test_step"):
        step = getattr(module, name)
        if step is not None and "dataloader_iter" in inspect.signature(step).parameters:
            raise ValueError(
                f"`{name}` takes `dataloader_iter`, so its batches cannot be read ahead. "
                "Take `batch` instead, and use `prepare_window` to see several microbatches at once."
            )


def refuse_for_manual_optimization(run: Run) -> None:
    """Before Lightning's own check, whose advice is to do without accumulation."""
    run.engine.check_manual_optimization()
    if (accumulation := run.trainer.accumulate_grad_batches) != 1 and run.objective is not None:
        raise ValueError(
            f"Lightning allows no accumulate_grad_batches under manual optimization. Remove it from the Trainer, give "
            f"the mixin microbatches_per_window={accumulation}, and step the optimizers only `if self.ends_window`."
        )


def set_up(run: Run, original: Callable[[Trainer], None], trainer: Trainer) -> None:
    refuse_unsupported(run)  # again, since `configure_callbacks` and the user's `setup` have run by now
    run.set_up()
    if run.objective is not None:
        progress_of(trainer)
        if trainer.precision_plugin.convert_input(torch.zeros(1, dtype=torch.float32)).dtype.itemsize < 4:
            run.patches.wrap(trainer.precision_plugin, "convert_input", partial(convert_input, run))
    original(trainer)


def tear_down(run: Run, original: Callable[[], None]) -> None:
    with run.patches:
        original()


def refuse_nested_run(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    raise RuntimeError(
        "This Trainer is already running, and a second run inside the first would tear down its windows. "
        "Call it from `on_fit_end` or after the run, or use another Trainer."
    )


def has_unused_validation_step(run: Run) -> bool:
    """Whether the step is a mixin's own, in a fit without validation data."""
    is_provided = getattr(run.module.validation_step, "is_default", False)
    return is_provided and not run.trainer.fit_loop.epoch_loop.val_loop._data_source.is_defined()
