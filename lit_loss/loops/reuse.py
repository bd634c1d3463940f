"""Serving a prepared window for several updates, as reinforcement learning does with its rollouts.

To Lightning each use is a window like any other, so its counters, hooks and schedulers need to know nothing.
"""

import math
from dataclasses import dataclass
from typing import Any

from lit_loss.loops.run import Run
from lit_loss.window.objective import updates_per_window


def uses_of(trainer: Any) -> int:
    """The number of updates that each window serves."""
    return 1 if trainer.fast_dev_run else updates_per_window(trainer.lightning_module)


def served_batches(loader_batches: float, accumulation: int, uses: int) -> float:
    """The microbatches that Lightning is served in an epoch, when the loader gives this many."""
    if uses == 1 or loader_batches == math.inf:
        return loader_batches
    return math.ceil(loader_batches / accumulation) * accumulation * uses


@dataclass(frozen=True)
class Reuse:
    """How the microbatches that Lightning is served relate to those that the loader gives."""

    uses: int
    accumulation: int
    loader_batches: int | float  # planned for an epoch, after any limit

    @classmethod
    def plan(cls, run: Run) -> "Reuse":
        """Lengthen the epoch that Lightning has just planned from the loader."""
        trainer = run.trainer
        reuse = cls(uses_of(trainer), trainer.accumulate_grad_batches, trainer.num_training_batches)
        if reuse.uses > 1 and 0 < reuse.loader_batches < math.inf:
            trainer.fit_loop.max_batches = served_batches(reuse.loader_batches, reuse.accumulation, reuse.uses)
            interval, batches = getattr(trainer, "val_check_interval", None), trainer.num_training_batches
            is_by_epoch = trainer.check_val_every_n_epoch is not None and trainer.limit_val_batches > 0
            if isinstance(interval, float):
                trainer.val_check_batch = max(int(interval * batches), 1)
            elif isinstance(interval, int) and interval > batches and is_by_epoch:
                raise ValueError(
                    f"val_check_interval={interval}, but an epoch has {batches} microbatches, every use included. "
                    "Lower it, or set check_val_every_n_epoch=None to count across epochs."
                )
        return reuse

    def check_unchanged(self, run: Run) -> None:
        uses, accumulation = uses_of(run.trainer), run.trainer.accumulate_grad_batches
        if uses != self.uses or (uses > 1 and accumulation != self.accumulation):
            raise ValueError(
                f"The epoch was planned for {self.uses} updates on each window of {self.accumulation} microbatches, "
                f"but these are now {uses} and {accumulation}. With updates_per_rollout "
                "above 1, keep both as they are, and don't use a GradientAccumulationScheduler."
            )

    def use_at(self, served: int) -> int:
        """How many updates the current window has served already."""
        return served // self.accumulation % self.uses

    def batches_read(self, served: int, *, is_held: bool) -> int:
        """How far the loader has got. A window that is partly used and not held must be read again."""
        if self.uses == 1:
            return served
        return (served // (self.accumulation * self.uses) + is_held) * self.accumulation
