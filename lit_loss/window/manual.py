"""A window under manual optimization, where the user's step runs the backward passes and the optimizers.

A step may run several backward passes, each for other parameters. Each is scaled as in ``life.py``, and the gradients
add up on each rank. In the window's last microbatch they are averaged over the ranks after every pass, so the user's
code finds the window's gradient there, to clip it or to step on it. Averaging is linear, so a gradient may be averaged,
added to and averaged again.

What the user's code could do to make the result depend on the split is refused here.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from lit_loss.window.gradient_watch import GradientWatch
from lit_loss.window.life import OpenWindow
from lit_loss.window.numbers import Maxima, Message
from lit_loss.window.objective import WHOLE_TERM
from lit_loss.window.step import Step
from lit_loss.window.sums import to_host
from lit_loss.window.worker import Worker

_ONLY_AT_THE_END = "Put `optimizer.step()`, clipping and `zero_grad()` under `if self.ends_window:`"


class ManualWindow(OpenWindow):
    """Call ``forward``, and from inside the step ``backward`` and ``before_optimizer_step``. Then ``close``."""

    _is_manual = True
    _USE_OF_LOSS = "pass the result of `normalized_loss(terms)` to `manual_backward`"

    def __init__(self, worker: Worker, *, index: int, accumulation: int) -> None:
        super().__init__(worker, index=index, accumulation=accumulation)
        self.is_skipped = False  # whether its gradient is dropped, for being empty or not finite
        self.last_norm: float | None = None  # of all gradients, after the last backward pass
        self._gradients = GradientWatch(worker.module)
        self._is_in_step = self._is_watched = False
        self._terms_at_optimizer_steps: list[int] = []  # how often `normalized_loss` had been called by each

    def forward(self, step_method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._is_in_step, self._is_watched = True, False
        try:
            with self._gradients.during_step():
                output = super().forward(step_method, *args, **kwargs)
        finally:
            self._is_in_step = False
        self._refuse_foreign_gradients()
        self._step = Step(self._scales, precomputed=self._step.precomputed)  # which lets go of the graph
        return output

    def _finish_step(self, step: Step, output: Any) -> Any:
        """A term that is computed again after an optimizer has stepped, as a critic's may be, is reported once."""
        for calls in self._terms_at_optimizer_steps:
            seen = {name for terms in step.terms[:calls] for name in terms}
            step.terms[calls:] = [{n: t for n, t in terms.items() if n not in seen} for terms in step.terms[calls:]]
        for terms in [terms for terms in step.terms if WHOLE_TERM in terms][1:]:
            step.terms[step.terms.index(terms)] = {n: t for n, t in terms.items() if n != WHOLE_TERM}
        if self._worker.objective is not None and not step.terms:
            self._refuse_other_loss()
        self._require_whole_term()
        return output

    def backward(self, loss: Tensor, backward: Callable[..., Any]) -> Any:
        """Scale a loss that the user's step has passed to ``manual_backward``, and run ``backward`` on it."""
        step = self._step
        self._check_backward()
        if not self.on_filler:
            self._losses.append(loss.detach().sum())
        self._is_watched |= step.is_loss_unused
        step.is_loss_unused = self._is_watched  # every pass must reach a normalized loss
        with self._gradients.backward_pass():
            result = backward(loss * (0.0 if self.on_filler else self._worker.ranks.size / self.global_real))
        if self._worker.objective is not None and (step.is_loss_unused or not step.terms):
            self._refuse_other_loss()
        if self.on_last:
            self._average()
        if self.length > 1:
            self._gradients.note_values()
        return result

    def before_optimizer_step(self) -> None:
        """Afterwards the gradients are the window's, or ``is_skipped`` is set and there are none."""
        if not self._is_in_step:
            raise RuntimeError("An optimizer stepped outside `training_step`. Step it there, if `self.ends_window`.")
        if not self.on_last:
            raise RuntimeError(
                f"An optimizer stepped after {self.position + 1} of the window's {self.length} microbatches, on part "
                f"of its gradient. {_ONLY_AT_THE_END}."
            )
        self._refuse_foreign_gradients()
        if self._gradients.unaveraged:  # the last microbatch has had no backward pass
            self._average()
        self._terms_at_optimizer_steps.append(len(self._step.terms))

    def _check_backward(self) -> None:
        if not self._is_in_step:
            raise RuntimeError("`manual_backward` was called outside `training_step`, where no loss is normalized.")
        if self._terms_at_optimizer_steps and self.accumulation > 1:
            raise RuntimeError(
                "`manual_backward` was called after an optimizer had stepped, so the window's last microbatch would "
                "see other weights than its first. Run all backward passes first, and then step all optimizers. "
                "To step in between, leave microbatches_per_window at 1."
            )
        self._refuse_foreign_gradients()
        if self.position > 0:
            self._gradients.compare_values()

    def _refuse_foreign_gradients(self) -> None:
        if foreign := self._gradients.foreign():
            raise RuntimeError(
                f"{foreign[0]} got a gradient outside `manual_backward`, so it is not normalized over the window. "
                "Call `self.manual_backward(loss)` instead of `loss.backward()`."
            )

    def _average(self) -> None:
        """Make the gradients the window's, and decide alike on every rank whether they may be used."""
        worker, gradients = self._worker, self._gradients

        def report() -> Message:
            if errors := self.results.errors + self._step.errors:
                raise errors[0]
            if (
                edited := gradients.edited_too_early()
            ):  # one that is complete may be clipped before the next loss's pass
                raise RuntimeError(
                    f"The gradient of {edited[0]} was cleared or changed inside a window, before it was complete. "
                    f"{_ONLY_AT_THE_END}. To keep a loss from another optimizer's parameters, use "
                    "`optimizer.toggle_model()`."
                )
            sparse = gradients.sparse()
            # The parameters whose gradients are yet to be averaged, and whether each is sparse.
            changed = Maxima({name: (name in sparse,) for name in gradients.unaveraged})
            return {"changed": changed, "non-finite": self._non_finite(to_host(self._losses))}

        agreed = worker.ranks.reduce("ending `manual_backward`", report)
        changed = agreed["changed"]
        worker.engine.average_gradients(
            [(p, changed[name][0]) for name, p in gradients.parameters.items() if name in changed]
        )
        gradients.note_average()
        if not self.is_skipped:
            norm = worker.engine.gradient_norm()
            self.last_norm = None if norm is None else norm.item()
            non_finite_ranks = sorted(agreed["non-finite"])
            self.is_skipped = not self._accepts(non_finite_ranks, self.last_norm, self._has_nothing_to_score())
        if self.is_skipped:  # an optimizer passes over a parameter without a gradient
            worker.module.zero_grad()

    def _has_nothing_to_score(self) -> bool:
        if self._worker.objective is None or (self._cache is not None and not self._cache.is_empty):
            return False
        return all(term.is_empty for term in self._counts.values())

    def _norm_at_close(self) -> None:
        """The step has cleared the gradients by then."""
