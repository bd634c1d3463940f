"""One update: the steps of a window, the factor around their backward passes, and the verdict before the optimizer."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch.utilities.rank_zero import rank_zero_warn
from torch import Tensor

from lit_loss.functional.floats import as_float64
from lit_loss.loops.call_order import CallOrder, check_division
from lit_loss.loops.logs import Logs
from lit_loss.loops.resume.bookmark import Bookmark
from lit_loss.loops.resume.progress import progress_of
from lit_loss.loops.run import Run
from lit_loss.loops.training import OpenWindow
from lit_loss.window.step import Step, attached_zero
from lit_loss.window.tally import RankSums, Tally, Totals


@dataclass
class _Report:
    sums: RankSums
    losses_are_finite: bool
    gradient_norm: float | None
    seconds: float
    engine: Any


class Updater:
    """Its public methods wrap Lightning's of the same name, and take the original first."""

    def __init__(self, run: Run, bookmark: Bookmark) -> None:
        self._run, self._bookmark = run, bookmark
        self._logs = Logs(run, "train")
        self._order = CallOrder(run)
        self._totals = Totals()
        self._tally = Tally()
        self._step: Step | None = None  # between its forward and backward passes
        self._losses: list[Tensor] = []
        self._values: dict[str, Tensor] = {}
        self._must_skip = False
        self._norm_is_known = False

    @property
    def _window(self) -> OpenWindow:
        return self._order.window

    def training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        run, window = self._run, self._window
        if run.trainer.accumulate_grad_batches != window.accumulation:
            raise RuntimeError(
                "`accumulate_grad_batches` changed inside a window, after its rows were counted. "
                "Change it in `on_train_epoch_start`, or in `on_train_batch_end` after an optimizer step."
            )
        self._order.before_step(window)
        if window.position == 0:
            self._tally, self._losses = Tally(), []
        announced = None if window.on_filler else window.announced[window.position]
        is_empty = announced is None or all(term.is_empty for term in announced.values())
        step = self._step = Step(window.scales, is_empty=is_empty, plan=window.plan)
        run.engine.start_microbatch(is_first=window.position == 0, is_last=window.on_last)
        output = run.call_step(step, original, *args, **kwargs)
        if run.objective is not None and (output is None or not step.terms):
            self._refuse_other_loss()
            if output is None:
                totals = [term.total for terms in step.terms for term in terms.values()]
                output = attached_zero(totals or run.module.parameters())
        if not window.on_filler:
            self._tally.add(step, announced)
        self._order.after_step(window, output)
        return output

    def backward(self, original: Callable[..., Tensor], loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        window = self._window
        self._order.before_backward()
        if not window.on_filler:
            self._losses.append(loss.detach())
        # Lightning has divided by the accumulation and the engine will divide by the ranks, however short the window.
        factor = 0.0 if window.on_filler else window.accumulation * self._run.ranks.size / window.global_real
        result = self._run.engine.backward(
            lambda scaled, **options: original(scaled, *args, **kwargs, **options),
            loss * factor,
            is_last=window.on_last,
        )
        step, self._step = self._step, None
        if step is not None and step.is_loss_unused:
            self._refuse_other_loss()
        return result

    def run_optimizer_hook(self, original: Callable[..., None], batch_idx: int, closure: Callable[[], Any]) -> None:
        """Wraps the call of ``LightningModule.optimizer_step``, whose closure runs the window's last microbatch."""
        window = self._window

        def last_microbatch() -> Any:
            if window.is_closed and window.length > 1:
                raise RuntimeError(
                    "The optimizer evaluates its closure more than once, which repeats only a window's last "
                    "microbatch. Set Trainer(accumulate_grad_batches=1)."
                )
            loss = closure()
            if not window.is_closed:
                self._order.before_update(window)
                self._close(window)
            return loss

        with self._order.inside("_optimizer_step"):
            original(batch_idx, last_microbatch)
        self._bookmark.note_update(window.loader_states, ends_epoch=window.ends_epoch)
        if not self._must_skip and not self._norm_is_known:
            norm = self._run.engine.stepped_gradient_norm()
            if self._accept_gradient(window, norm):
                self._values |= _norm_to_log(norm)
        self._logs.log_update(self._values)

    def optimizer_step(
        self, original: Callable[..., Any], optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Run the closure before the optimizer sees it, since only then is it known whether to step."""
        if isinstance(optimizer, torch.optim.LBFGS) and (self._window.accumulation > 1 or not self._run.ranks.is_alone):
            raise ValueError("LBFGS needs the whole loss in one closure. Use one device and accumulate_grad_batches=1.")
        with self._order.inside("optimizer_step"):
            results = [closure()]
        if self._must_skip:
            self._run.engine.skip_step()
            return results[0]
        return original(optimizer, lambda: results.pop() if results else closure(), *args, **kwargs)

    def _refuse_other_loss(self) -> None:
        error = RuntimeError(
            f"`{type(self._run.module).__name__}.training_step` must return the result of `normalized_loss(terms)` "
            "for every batch, empty ones included. Any other loss would be averaged per microbatch."
        )
        if self._run.ranks.is_alone:
            raise error
        self._tally.fail(error)  # this rank keeps in step with the others, and all raise before the update

    def _close(self, window: OpenWindow) -> None:
        """The window's one read from the device and its last collective."""
        run = self._run

        def report() -> _Report:
            others = run.engine.gradient_norm(), self._order.first_loss, *self._losses
            sums, (norm, returned, *losses) = self._tally.drain(*others)
            if returned is not None:
                check_division(float(returned), float(losses[0]), window.accumulation)
            is_finite = all(math.isfinite(loss) for loss in losses)
            seconds = time.perf_counter() - window.started_at
            return _Report(sums, is_finite, None if norm is None else norm.item(), seconds, run.engine.report())

        def compare(first: _Report, other: _Report) -> None:
            first.sums.check_replica(other.sums)
            run.engine.check_replica(first.engine, other.engine)

        reports = run.ranks.gather("closing a window", report, compare=compare)
        window.is_closed = True
        run.engine.reconcile([report.engine for report in reports])
        self._totals.reset()
        self._totals.update([report.sums for report in reports])
        values, norm = self._totals.values(), reports[0].gradient_norm
        self._norm_is_known = norm is not None
        self._must_skip = not (
            self._accept_losses(window, reports)
            and self._accept_terms(window, values)
            and self._accept_gradient(window, norm)
        )
        self._values = {} if self._must_skip else values | _norm_to_log(norm)
        if self._totals.tokens is not None:
            progress = progress_of(run.trainer)
            progress.tokens_seen += self._totals.tokens
            self._values["tokens_seen"] = as_float64(progress.tokens_seen)
            if not self._must_skip:
                self._values["tokens_per_second"] = as_float64(self._totals.tokens / max(r.seconds for r in reports))

    def _accept_losses(self, window: OpenWindow, reports: list[_Report]) -> bool:
        ranks = [str(rank) for rank, report in enumerate(reports) if not report.losses_are_finite]
        if ranks:
            self._refuse_nonfinite(f"The loss of update {window.index} is non-finite on rank {', '.join(ranks)}")
        return not ranks

    def _accept_terms(self, window: OpenWindow, values: dict[str, Tensor]) -> bool:
        if values or self._run.objective is None:
            return True
        rank_zero_warn(
            f"The window of update {window.index} is empty: no rank has anything to score. "
            "The weights and the optimizer's state stay as they are."
        )
        return False

    def _accept_gradient(self, window: OpenWindow, norm: float | None) -> bool:
        if norm is None or math.isfinite(norm) or self._run.engine.scales_loss:
            return True
        self._refuse_nonfinite(f"The gradient of update {window.index} is non-finite, although its loss is finite")
        return False

    def _refuse_nonfinite(self, finding: str) -> None:
        if getattr(self._run.module, "on_nonfinite", "raise") != "skip":
            raise FloatingPointError(
                f'{finding} (NaN or inf). The weights are unchanged. To skip such windows, set on_nonfinite="skip".'
            )
        rank_zero_warn(f"{finding} (NaN or inf), so all ranks skip this update.")


def _norm_to_log(norm: float | None) -> dict[str, Tensor]:
    return {"grad_norm": as_float64(norm)} if norm is not None and math.isfinite(norm) else {}
