"""Letting a module fit its optimizer to the checkpoint that a run resumes."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from lit_loss.loops.joint import separate_states
from lit_loss.loops.run import Run


@runtime_checkable
class _TakesUpOptimizers(Protocol):
    def _take_up_optimizers(self, checkpoint: dict[str, Any]) -> None:
        """Change the checkpoint or the optimizers, which are about to load it."""


def restore(run: Run, original: Callable[[], None]) -> None:
    checkpoint = run.trainer._checkpoint_connector._loaded_checkpoint
    for saved, optimizer in zip(checkpoint.get("optimizer_states", ()), run.trainer.optimizers, strict=False):
        separate_states(saved, optimizer)  # a single optimizer would take the groups of several for its own
    if checkpoint and isinstance(run.module, _TakesUpOptimizers):
        run.module._take_up_optimizers(checkpoint)
    original()
