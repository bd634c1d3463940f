"""Letting a module fit its optimizer to the checkpoint that a run resumes."""

import traceback
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from lit_loss.loops.run import Run


@runtime_checkable
class _TakesUpOptimizers(Protocol):
    def _take_up_optimizers(self, checkpoint: dict[str, Any]) -> None:
        """Change the checkpoint or the optimizers, which are about to load it."""


def resumed_path(trainer: Any) -> Any:
    """The checkpoint that the running fit resumes, if any.

    Under DeepSpeed, ``trainer.ckpt_path`` is set only after the optimizer has been built. Until then the path is
    nothing but an argument of ``Trainer._run``, which has begun before lit_loss can wrap it.
    """
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "_run")
    return next((frame.f_locals.get("ckpt_path") for frame in frames if frame.f_locals.get("self") is trainer), None)


def restore(run: Run, original: Callable[[], None]) -> None:
    checkpoint = run.trainer._checkpoint_connector._loaded_checkpoint
    if checkpoint and isinstance(run.module, _TakesUpOptimizers):
        run.module._take_up_optimizers(checkpoint)
    original()
