"""A window under manual optimization, where the user's step runs the backward passes and the optimizers.

A step may run several backward passes, each for other parameters. Each is scaled as in ``life.py``, and the gradients
add up on each rank. In the window's last microbatch they are averaged over the ranks after every pass, so the user's
code finds the window's gradient there, to clip it or to step on it. Averaging is linear, so a gradient may be averaged,
added to and averaged again.

What the user's code could do to make the result depend on the split is refused here.
"""

import math
import weakref
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from torch import Tensor, nn

from lit_loss.patches import require
from lit_loss.window.life import OpenWindow
from lit_loss.window.step import Step
from lit_loss.window.sums import to_host
from lit_loss.window.worker import Worker

_ONLY_AT_THE_END = "Put `optimizer.step()`, clipping and `zero_grad()` under `if self.ends_window:`"


class _Pass(NamedTuple):
    """What one rank tells the others after a backward pass of the last microbatch."""

    losses_are_finite: bool
    changed: dict[str, bool]  # the parameters whose gradients are yet to be averaged, and whether each is sparse


class ManualWindow(OpenWindow):
    """Call ``forward``, and from inside the step ``backward`` and ``before_optimizer_step``. Then ``close``."""

    _USE_OF_LOSS = "pass the result of `normalized_loss(terms)` to `manual_backward`"

    def __init__(self, worker: Worker, *, index: int, accumulation: int) -> None:
        super().__init__(worker, index=index, accumulation=accumulation)
        self.is_skipped = False  # whether its gradient is dropped, for being empty or not finite
        self.last_norm: float | None = None  # of all gradients, after the last backward pass
        self._gradients = _Gradients(worker.module)
        self._edited: set[str] = set()  # the parameters whose gradients the user's code has changed inside the window
        self._is_in_step = self._is_watched = False
        self._passes = 0  # backward passes of this microbatch
        self._terms_at_optimizer_steps: list[int] = []  # how often `normalized_loss` had been called by each

    def forward(self, step_method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.position == 0:
            self._gradients.note()
        self._is_in_step, self._is_watched, self._passes = True, False, 0
        try:
            output = super().forward(step_method, *args, **kwargs)
        finally:
            self._is_in_step = False
        self._step = Step(self._scales, precomputed=self._step.precomputed)  # which lets go of the graph
        return output

    def _finish_step(self, step: Step, output: Any) -> Any:
        """A term that is computed again after an optimizer has stepped, as a critic's may be, is reported once."""
        for calls in self._terms_at_optimizer_steps:
            seen = {name for terms in step.terms[:calls] for name in terms}
            step.terms[calls:] = [{n: t for n, t in terms.items() if n not in seen} for terms in step.terms[calls:]]
        if self._worker.objective is not None and not step.terms:
            self._refuse_other_loss()
        return output

    def backward(self, loss: Tensor, backward: Callable[..., Any]) -> Any:
        """Scale a loss that the user's step has passed to ``manual_backward``, and run ``backward`` on it."""
        step = self._step
        self._check_backward()
        if not self.on_filler:
            self._losses.append(loss.detach().sum())
        self._is_watched |= step.is_loss_unused
        step.is_loss_unused = self._is_watched  # every pass must reach a normalized loss
        result = backward(loss * (0.0 if self.on_filler else self._worker.ranks.size / self.global_real))
        if self._worker.objective is not None and (step.is_loss_unused or not step.terms):
            self._refuse_other_loss()
        self._passes += 1
        _refuse_edits(self._edited & self._gradients.note_backward())  # one that is complete may have been clipped
        if self.on_last:
            self._average()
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
        if not self._passes and self._gradients.unaveraged:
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
            _refuse_edits(self._gradients.cleared())
            self._edited.update(self._gradients.changed())
        self._gradients.note()

    def _refuse_foreign_gradients(self) -> None:
        if appeared := self._gradients.appeared():
            raise RuntimeError(
                f"{appeared[0]} got a gradient outside `manual_backward`, so it is not normalized over the window. "
                "Call `self.manual_backward(loss)` instead of `loss.backward()`."
            )

    def _average(self) -> None:
        """Make the gradients the window's, and decide alike on every rank whether they may be used."""
        worker, gradients = self._worker, self._gradients

        def report() -> _Pass:
            if errors := self.results.errors + self._step.errors:
                raise errors[0]
            sparse = gradients.sparse()
            changed = {name: name in sparse for name in gradients.unaveraged}
            return _Pass(all(map(math.isfinite, to_host(self._losses))), changed)

        passes = worker.ranks.gather("ending `manual_backward`", report)
        changed = {name: is_sparse for rank in passes for name, is_sparse in rank.changed.items()}
        worker.engine.average_gradients([(p, changed[name]) for name, p in gradients.parameters if name in changed])
        gradients.unaveraged.clear()
        if not self.is_skipped:
            norm = worker.engine.gradient_norm()
            self.last_norm = None if norm is None else norm.item()
            are_finite = [rank.losses_are_finite for rank in passes]
            self.is_skipped = not self._accepts(are_finite, self.last_norm, self._has_nothing_to_score())
        if self.is_skipped:  # an optimizer passes over a parameter without a gradient
            worker.module.zero_grad()
        gradients.note()

    def _has_nothing_to_score(self) -> bool:
        if self._worker.objective is None or (self._cache is not None and not self._cache.is_empty):
            return False
        return all(term.is_empty for rank in self._counts for term in rank.terms.values())

    def _norm_at_close(self) -> None:
        """The step has cleared the gradients by then."""


def _refuse_edits(names: Collection[str]) -> None:
    if names:
        raise RuntimeError(
            f"The gradient of {min(names)} was cleared or changed inside a window, before it was complete. "
            f"{_ONLY_AT_THE_END}. To keep a loss from another optimizer's parameters, use `optimizer.toggle_model()`."
        )


class _Gradients:
    """Tells what has happened to a module's gradients since they were last noted. It reads no device."""

    def __init__(self, module: nn.Module) -> None:
        self.parameters = list(module.named_parameters())
        self.unaveraged: set[str] = set()
        self._noted: dict[str, tuple[weakref.ref[Tensor], int]] = {}

    def note(self) -> None:
        self._noted = {name: (weakref.ref(grad), _changes_to(grad)) for name, grad in self._present().items()}

    def note_backward(self) -> set[str]:
        """The parameters that the backward pass since :meth:`note` has reached."""
        reached = {*self.appeared(), *self.changed()}
        self.unaveraged |= reached
        self.note()
        return reached

    def appeared(self) -> list[str]:
        return [name for name in self._present() if name not in self._noted]

    def cleared(self) -> list[str]:
        present = self._present()
        return [name for name in self._noted if name not in present]

    def changed(self) -> list[str]:
        present = self._present()
        return [
            name
            for name, (noted, version) in self._noted.items()
            if name in present and (present[name] is not noted() or _changes_to(present[name]) != version)
        ]

    def sparse(self) -> set[str]:
        return {name for name, gradient in self._present().items() if gradient.is_sparse}

    def _present(self) -> dict[str, Tensor]:
        return {name: parameter.grad for name, parameter in self.parameters if parameter.grad is not None}


def _changes_to(tensor: Tensor) -> int:
    """Torch counts the changes that are made to a tensor in place."""
    return require(tensor, "_version")
