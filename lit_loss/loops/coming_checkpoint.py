"""The checkpoint that a run is about to load."""

import inspect
from typing import Any

from lightning.pytorch import Trainer


def coming_checkpoint(trainer: Trainer) -> Any:
    """Its path or None, for a ``setup`` hook. Until it loads one, Lightning has that only as an argument of ``_run``."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "_run" and frame.f_locals.get("self") is trainer:
            return frame.f_locals.get("ckpt_path")
        frame = frame.f_back
    return None
