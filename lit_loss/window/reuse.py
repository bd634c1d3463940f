"""Serving a prepared window for several updates, as reinforcement learning does with its rollouts.

To Lightning each use is a window like any other, so its counters, hooks and schedulers need to know nothing.
"""

import copy
import math
from dataclasses import dataclass
from typing import Any

from lit_loss.window.run import Run


def uses_of(run: Run) -> int:
    """The number of updates that each window serves."""
    return 1 if run.trainer.fast_dev_run else getattr(run.objective, "_window_uses", 1)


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
        reuse = cls(uses_of(run), trainer.accumulate_grad_batches, trainer.num_training_batches)
        if reuse.uses > 1 and 0 < reuse.loader_batches < math.inf:
            windows = math.ceil(reuse.loader_batches / reuse.accumulation)
            trainer.fit_loop.max_batches = windows * reuse.accumulation * reuse.uses
            if isinstance(share := getattr(trainer, "val_check_interval", None), float):
                trainer.val_check_batch = max(int(share * trainer.num_training_batches), 1)
        return reuse

    def check_unchanged(self, run: Run) -> None:
        if uses_of(run) != self.uses or (self.uses > 1 and run.trainer.accumulate_grad_batches != self.accumulation):
            raise ValueError(
                f"The epoch was planned for {self.uses} updates on each window of {self.accumulation} microbatches, "
                f"but these are now {uses_of(run)} and {run.trainer.accumulate_grad_batches}. With updates_per_rollout "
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

    def filled(self, batches: list[Any]) -> list[Any]:
        """A short window with fillers, since Lightning lets only an epoch's very last update come early."""
        missing = self.accumulation - len(batches) if self.uses > 1 else 0
        return batches + [copy.deepcopy(batches[-1]) for _ in range(missing)]
