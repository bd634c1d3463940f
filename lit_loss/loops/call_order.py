"""The order in which Lightning must call what we replaced. A method may still exist, and no longer be called."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from lit_loss.loops.compat.packages import package_of
from lit_loss.loops.run import Run
from lit_loss.loops.training import window_of
from lit_loss.patches import not_called, unexpected
from lit_loss.window.life import OpenWindow

_DIVISION_TOLERANCE = {"rel_tol": 1e-2, "abs_tol": 1e-6}  # a loss may be in half precision


class CallOrder:
    """Raises before a window's optimizer step. It sets a few flags per microbatch, and reads no device."""

    def __init__(self, run: Run) -> None:
        self._run, self._strategy, self._fit_loop = run, run.trainer.strategy, run.trainer.fit_loop
        is_overridden = package_of(run.trainer).utilities.model_helpers.is_overridden
        self._may_bypass_strategy = is_overridden("optimizer_step", run.module)
        self._inside: set[str] = set()
        self._has_stepped = False
        self._awaits_backward = False
        self._first_loss: Tensor | None = None  # of the window, as `training_step` returned it, until its backward pass

    @property
    def window(self) -> OpenWindow:
        window = window_of(self._run)
        if window is None:
            raise unexpected("Lightning did not read its batches from the fetcher that `_FitLoop.setup_data` left")
        return window

    @contextmanager
    def inside(self, name: str) -> Iterator[None]:
        self._inside.add(name)
        try:
            yield
        finally:
            self._inside.discard(name)

    def before_step(self, window: OpenWindow) -> None:
        self._check_backward()
        if window.on_last != ("_optimizer_step" in self._inside):
            raise not_called(self._fit_loop.epoch_loop.automatic_optimization, "_optimizer_step")
        if window.position == 0:
            self._run.patches.require_call(self._strategy, "setup")

    def after_step(self, window: OpenWindow, output: Any) -> None:
        loss = output.get("loss") if isinstance(output, Mapping) else output
        self._has_stepped = True
        self._awaits_backward = isinstance(loss, Tensor) and not self._fit_loop._skip_backward  # as SWA does
        if self._awaits_backward and window.position == 0 and not window.on_filler:
            self._first_loss = loss.detach().clone()  # type: ignore[union-attr]

    def before_backward(self, window: OpenWindow, loss: Tensor) -> None:
        if not self._awaits_backward:
            raise not_called(self._strategy, "training_step")
        if self._first_loss is not None:
            window.results.call_later(_check_division, self._first_loss, loss, window.accumulation)
        self._awaits_backward, self._first_loss = False, None

    def before_update(self, window: OpenWindow) -> None:
        epoch_loop, require_call = self._fit_loop.epoch_loop, self._run.patches.require_call
        self._check_backward()
        if not self._has_stepped:
            raise not_called(self._strategy, "training_step")
        if "optimizer_step" not in self._inside and not self._may_bypass_strategy:
            raise not_called(self._strategy, "optimizer_step")
        require_call(epoch_loop, "_num_ready_batches_reached")
        if window.length > 1:  # these follow a batch
            require_call(self._run.trainer._logger_connector, "on_batch_end")
            require_call(epoch_loop, "_should_check_val_fx")

    def _check_backward(self) -> None:
        if self._awaits_backward:
            raise not_called(self._strategy, "backward")


def _check_division(from_step: Tensor, to_backward: Tensor, accumulation: int) -> None:
    """The window's factor undoes Lightning's division by the accumulation, so there must have been one."""
    returned, received = float(from_step), float(to_backward)
    if math.isfinite(returned) and not math.isclose(returned / accumulation, received, **_DIVISION_TOLERANCE):
        raise unexpected(
            f"Lightning turned a loss of {returned:.4g} into {received:.4g}, instead of dividing it by {accumulation}"
        )
