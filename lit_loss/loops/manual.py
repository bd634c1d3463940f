"""Manual optimization: passing on to the window the calls that the user's own step makes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lit_loss.functional.floats import as_float64
from lit_loss.loops.call_order import CallOrder
from lit_loss.loops.logs import Logs
from lit_loss.loops.resume.bookmark import Bookmark
from lit_loss.loops.resume.progress import progress_of
from lit_loss.loops.run import Run
from lit_loss.loops.update import refuse_split_closure
from lit_loss.window.manual import ManualWindow


class ManualAccumulation:
    """Lightning forbids ``accumulate_grad_batches`` here, but its loops go by it. So it is set after that check."""

    def __init__(self, run: Run) -> None:
        self._run, self._given = run, 1

    def before_setup(self, original: Callable[[], None]) -> None:
        """A DataModule reads it in its ``setup``, or derives it from a global batch."""
        self._given = self._run.microbatches_per_window
        self._run.patches.set(self._run.trainer, "accumulate_grad_batches", self._given)
        original()

    def after_setup(self, original: Callable[[Any], None], trainer: Any) -> None:
        """The module's ``setup`` may have changed the option."""
        wanted, current = self._run.microbatches_per_window, trainer.accumulate_grad_batches
        if wanted != self._given:
            if current not in (self._given, wanted):
                raise ValueError(
                    f"microbatches_per_window is {wanted}, but the data's global batch gives {current}. "
                    "Set it in one place only."
                )
            trainer.accumulate_grad_batches = wanted
        original(trainer)


class ManualUpdater:
    """Each public method wraps one of Lightning's, which it takes as ``original``."""

    def __init__(self, run: Run, bookmark: Bookmark) -> None:
        self._run, self._bookmark = run, bookmark
        self._logs, self._order = Logs(run, "train"), CallOrder(run)
        self._update_loss_scale: Callable[[], None] | None = None

    def set_up(self, original: Callable[[Any], None], trainer: Any) -> None:
        original(trainer)
        patches = self._run.patches
        for optimizer in trainer.optimizers:  # a user may step one without Lightning's wrapper
            patches.callback(optimizer.register_step_pre_hook(lambda *_: self._before_step()).remove)
        if (scaler := getattr(trainer.precision_plugin, "scaler", None)) is not None:
            patches.wrap(scaler, "update", self._postpone)

    def training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        run, window = self._run, self._window
        run.patches.require_call(run.trainer.strategy, "setup")
        schedules = self._schedulers_steps()
        output = window.forward(original, *args, **kwargs)
        if not window.on_last and self._schedulers_steps() != schedules:
            raise RuntimeError(
                "A scheduler stepped inside a window, so the learning rate would depend on the number of microbatches. "
                "Step it `if self.ends_window`."
            )
        self._catch_up_with_loss_scale()
        if window.on_last:
            window.close()
            window.add_up()
            self._bookmark.note_update()
            self._log(window)
        return output

    @torch.compiler.disable
    def backward(self, original: Callable[..., Tensor], loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self._catch_up_with_loss_scale()
        return self._window.backward(loss, lambda scaled: original(scaled, *args, **kwargs))

    @torch.compiler.disable
    def optimizer_step(
        self, original: Callable[..., Any], optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Run the closure before the optimizer sees it, since only then is it known whether to step."""
        window = self._window
        refuse_split_closure(optimizer, self._run, window, "microbatches_per_window")
        results = [closure()]
        self._before_step()
        if window.is_skipped:
            return results[0]
        return original(optimizer, lambda: results.pop() if results else closure(), *args, **kwargs)

    @property
    def _window(self) -> ManualWindow:
        window = self._order.window
        assert isinstance(window, ManualWindow)
        return window

    def _schedulers_steps(self) -> list[Any]:
        return [getattr(config.scheduler, "last_epoch", None) for config in self._run.trainer.lr_scheduler_configs]

    @torch.compiler.disable
    def _before_step(self) -> None:
        self._window.before_optimizer_step()
        progress_of(self._run.trainer).is_inside_update = True

    def _postpone(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Lightning updates float16's scale after each optimizer, although the next one's gradients have the old."""
        self._update_loss_scale = partial(original, *args, **kwargs)

    def _catch_up_with_loss_scale(self) -> None:
        update, self._update_loss_scale = self._update_loss_scale, None
        if update is not None:
            update()

    def _log(self, window: ManualWindow) -> None:
        values = self._run.update_metrics(None if window.is_skipped else window.seconds)
        if not window.is_skipped:
            norm = window.last_norm if len(self._run.trainer.optimizers) == 1 else None
            of_gradient = {"grad_norm": as_float64(norm)} if norm is not None and math.isfinite(norm) else {}
            values = window.values | of_gradient | values
        self._logs.log_update(values)
