"""How many updates a run is going to make."""

import math
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from lit_loss.loops.reuse import served_batches, uses_of


@dataclass(frozen=True)
class Plan:
    """The updates of a run that is never resumed. A number that is unknown, or has no limit, is infinite."""

    per_epoch: dict[int, float]  # updates per epoch, keyed by the first epoch that has this number
    max_epochs: float
    max_steps: float
    is_scheduled: bool  # whether a callback sets each epoch's accumulation

    def in_epochs(self, epochs: float) -> float:
        """The updates of the first ``epochs`` epochs, whatever ``max_steps`` says."""
        firsts = sorted(first for first in self.per_epoch if first < epochs)
        stretches = zip(firsts, [*firsts[1:], epochs], strict=False)
        return sum(self.per_epoch[first] * (end - first) for first, end in stretches if self.per_epoch[first])

    def total(self, surplus: float = 0) -> float:
        """The updates of the whole run, if its epochs have ``surplus`` more than were planned."""
        return min(self.in_epochs(self.max_epochs) + surplus, self.max_steps)


@dataclass(frozen=True)
class Resumption:
    """Where a run has taken up a checkpoint."""

    epoch: int
    is_inside_epoch: bool
    is_same_layout: bool
    step_at_epoch_end: float  # the number of updates that the run will have made by then


@runtime_checkable
class FollowsResumption(Protocol):
    """A learning-rate scheduler that is told of a resume, before the first update."""

    def _follow_resumption(self, resumption: Resumption) -> None: ...


def plan_updates(trainer: Any, microbatches: float) -> Plan:
    """The plan for a loader with this length on its longest rank, or ``math.inf``. No loader is built for it."""
    limit = trainer.limit_train_batches
    if isinstance(limit, int):
        microbatches = min(microbatches, limit)
    elif microbatches < math.inf:
        microbatches = int(microbatches * limit)
    return _plan(trainer, served_batches(microbatches, trainer.accumulate_grad_batches, uses_of(trainer)))


def plan_of(trainer: Any) -> Plan:
    """The plan for the Trainer's own loader. Unlike Lightning's estimate, it follows a scheduled accumulation."""
    _ = trainer.estimated_stepping_batches  # which builds the loader, if the number of epochs has a limit
    return _plan(trainer, math.inf if trainer.max_epochs == -1 else trainer.num_training_batches)


def accumulation_in(trainer: Any, epoch: int) -> int:
    """The accumulation in that epoch, as far as it can be known before the epoch's hooks have run."""
    scheduler = _accumulation_scheduler(trainer)
    return trainer.accumulate_grad_batches if scheduler is None else scheduler.get_accumulate_grad_batches(epoch)


def windows_in(batches: float, accumulation: int) -> float:
    return math.ceil(batches / accumulation) if batches < math.inf else math.inf


def _plan(trainer: Any, batches: float) -> Plan:
    scheduler = _accumulation_scheduler(trainer)
    changes = [0, *getattr(scheduler, "scheduling", ())]
    per_epoch = {epoch: windows_in(batches, accumulation_in(trainer, epoch)) for epoch in changes}
    limits = (math.inf if limit in (None, -1) else limit for limit in (trainer.max_epochs, trainer.max_steps))
    max_epochs, max_steps = limits
    return Plan(per_epoch, max_epochs, max_steps, is_scheduled=scheduler is not None)


def _accumulation_scheduler(trainer: Any) -> Any:
    return next((c for c in reversed(trainer.callbacks) if hasattr(c, "get_accumulate_grad_batches")), None)
