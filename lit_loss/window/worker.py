"""What one rank brings to every window, and how the window calls the user's module."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lit_loss.window.batches import tensors_in
from lit_loss.window.engine import Engine
from lit_loss.window.fillers import FillerGuard
from lit_loss.window.objective import Objective, WholeLoss
from lit_loss.window.prepare import Window
from lit_loss.window.ranks import Ranks
from lit_loss.window.regroup.padding import Padding
from lit_loss.window.results import Totals
from lit_loss.window.step import Step


class Worker:
    """A module, the engine that holds its gradients, and the ranks that it trains with."""

    def __init__(self, module: nn.Module, engine: Engine, ranks: Ranks) -> None:
        self.module, self.engine, self.ranks = module, engine, ranks
        self.objective = module if isinstance(module, Objective) else None
        self._hooks = Objective() if self.objective is None else self.objective  # the base class's hooks do nothing
        self.whole_loss: WholeLoss | None = None
        self._window_loss_modes: set[bool] = set()  # whether it has run with gradients, and without
        self.fillers = FillerGuard(module)
        self.padding = Padding(self._hooks, ranks)
        self.window_totals = Totals()  # kept between windows, since metrics are slow to build

    def set_up(self) -> None:
        self._hooks._set_up_loss()
        self.whole_loss = self._hooks._whole_loss()

    @property
    def microbatches_per_window(self) -> int:
        """On each rank, under manual optimization."""
        return self._hooks._manual_accumulation()

    def prepares(self, *, is_training: bool) -> bool:
        """Whether the module has a ``prepare_window`` of its own for this stage. It needs no mixin for that."""
        hook = getattr(self.module, "prepare_window", None)
        is_wanted = is_training or getattr(self.module, "prepares_evaluation_batches", False) is True
        return is_wanted and hook is not None and not getattr(hook, "is_default", False)

    def prepare(self, batches: list[Any], window: Window) -> list[Any]:
        """Call ``prepare_window`` as a step is called, but without gradients."""
        hook: Any = self.module.prepare_window
        prepared = self.engine.call_inside(lambda: hook(list(batches), window))
        if not isinstance(prepared, Sequence) or len(prepared) != len(batches):
            got = f"{len(prepared)}" if isinstance(prepared, Sequence) else f"a {type(prepared).__name__}"
            raise ValueError(
                f"`prepare_window` was given {len(batches)} microbatches and must return as many, not {got}."
            )
        return list(prepared)

    def call_step(self, step: Step, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call a step method, whose first argument is the batch. During the call, ``step_of`` returns ``step``."""
        if self.objective is None:
            return method(*args, **kwargs)
        step.sequence_mesh, step.inputs = self.engine.sequence_mesh, tensors_in(args[:1])
        self.objective._loss_step = step
        try:
            output = method(*args, **kwargs)
        finally:
            del self.objective._loss_step  # back to the class's None: TorchScript would try to compile an instance's
        if step.errors and self.ranks.is_alone:
            raise step.errors[0]
        return output

    def window_loss(self, features: Mapping[str, Tensor]) -> Any:
        """Call the module's, from inside the engine's forward."""
        assert self.whole_loss is not None
        if (is_training := torch.is_grad_enabled()) not in self._window_loss_modes:
            self._window_loss_modes.add(is_training)
            self.engine.expect_other_weights()
        return self.whole_loss.window_loss(features)

    def full_precision_tensors(self, batch: Any) -> list[Tensor]:
        return self._hooks._full_precision_tensors(batch)

    def update_metrics(self, seconds: float | None) -> dict[str, Tensor]:
        """What the objective reports of the last window beside its terms. Call it once: it adds to tokens_seen."""
        return self._hooks._metrics_of_window(self.window_totals.statistics, seconds)

    def evaluation_metrics(self, totals: Totals) -> dict[str, Tensor]:
        """The terms of an evaluation set, and what the objective reports beside them."""
        return totals.values() | self._hooks._metrics_of_evaluation_set(totals.statistics)
