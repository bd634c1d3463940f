"""Passing Lightning's calls for one update on to the window: the steps, their backward passes, and the optimizer."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lit_loss.functional.floats import as_float64
from lit_loss.loops.call_order import CallOrder
from lit_loss.loops.logs import Logs
from lit_loss.loops.resume.bookmark import Bookmark
from lit_loss.loops.resume.progress import progress_of
from lit_loss.loops.run import Run
from lit_loss.window.life import OpenWindow


class Updater:
    """Each public method wraps one of Lightning's, which it takes as ``original``."""

    def __init__(self, run: Run, bookmark: Bookmark) -> None:
        self._run, self._bookmark = run, bookmark
        self._logs = Logs(run, "train")
        self._order = CallOrder(run)
        self._is_skipped = False

    def training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        window = self._order.window
        if self._run.trainer.accumulate_grad_batches != window.accumulation:
            raise RuntimeError(
                "`accumulate_grad_batches` changed inside a window, after its rows were counted. "
                "Change it in `on_train_epoch_start`, or in `on_train_batch_end` after an optimizer step."
            )
        self._order.before_step(window)
        output = window.forward(original, *args, **kwargs)
        self._order.after_step(window, output)
        return output

    def backward(self, original: Callable[..., Tensor], loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        window = self._order.window
        self._order.before_backward(window, loss)
        return window.backward(loss, lambda scaled, **options: original(scaled, *args, **kwargs, **options))

    def run_optimizer_hook(self, original: Callable[..., None], batch_idx: int, closure: Callable[[], Any]) -> None:
        """Wraps the call of ``LightningModule.optimizer_step``, whose closure runs the window's last microbatch."""
        run, window = self._run, self._order.window

        def last_microbatch() -> Any:
            if window.is_closed and window.length > 1:
                raise RuntimeError(
                    "The optimizer evaluates its closure more than once, which repeats only a window's last "
                    "microbatch. Set Trainer(accumulate_grad_batches=1)."
                )
            loss = closure()
            if not window.is_closed:
                self._order.before_update(window)
                window.close()
                self._is_skipped = not window.should_step()
                progress_of(run.trainer).is_inside_update = True
            return loss

        with self._order.inside("_optimizer_step"):
            original(batch_idx, last_microbatch)
        self._bookmark.note_update()
        if not window.is_closed:  # the user's hook has not called the closure
            return
        values = run.update_metrics(None if self._is_skipped else window.seconds)
        if not self._is_skipped:
            values = window.values | self._gradient_norm_to_log() | values
        self._logs.log_update(values)

    def optimizer_step(
        self, original: Callable[..., Any], optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Run the closure before the optimizer sees it, since only then is it known whether to step."""
        refuse_split_closure(optimizer, self._run, self._order.window, "accumulate_grad_batches")
        with self._order.inside("optimizer_step"):
            results = [closure()]
        if self._is_skipped:
            self._run.engine.skip_step()
            return results[0]
        return original(optimizer, lambda: results.pop() if results else closure(), *args, **kwargs)

    def _gradient_norm_to_log(self) -> dict[str, Tensor]:
        window = self._order.window
        norm = window.gradient_norm
        if norm is None:  # ZeRO finds it in its own step, which it skips if the norm is not finite
            norm = self._run.engine.stepped_gradient_norm()
            window.accepts_gradient(norm)
        return {"grad_norm": as_float64(norm)} if norm is not None and math.isfinite(norm) else {}


def refuse_split_closure(optimizer: Any, run: Run, window: OpenWindow, option: str) -> None:
    """``option`` is the one that sets the accumulation."""
    if isinstance(optimizer, torch.optim.LBFGS) and (window.accumulation > 1 or not run.ranks.is_alone):
        raise ValueError(f"LBFGS needs the whole loss in one closure. Use one device and {option}=1.")
