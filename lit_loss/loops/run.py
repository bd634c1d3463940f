"""What the parts of the window share during one call of ``fit``, ``validate`` or ``test``."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lit_loss.patches import NoneWhenPickled, Patches
from lit_loss.window.batches import tensors_in
from lit_loss.window.engine import Engine
from lit_loss.window.fillers import FillerGuard
from lit_loss.window.ranks import Ranks
from lit_loss.window.step import Objective, Step


@dataclass
class Run(NoneWhenPickled):
    trainer: Any  # not `Trainer`, whose private parts are typed as optional throughout
    module: Any
    objective: Objective | None  # the module again, if it has a mixin
    engine: Engine
    ranks: Ranks
    fillers: FillerGuard
    patches: Patches

    def call_step(self, step: Step, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call one of the strategy's step methods, with ``step`` in the mixin's reach."""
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
