"""What every mixin offers for manual optimization."""

import warnings
from typing import Any

import torch
from lightning.pytorch.trainer.states import TrainerFn

from lit_loss.loops.attach import trainer_of
from lit_loss.mixins.wrapped import WrappingMixin, share_option
from lit_loss.window.objective import Objective


class ManualOptimization(Objective, WrappingMixin):
    """A base of ``NormalizedLossMixin``.

    Args:
        microbatches_per_window: Under manual optimization, the number of microbatches that each rank accumulates. By
            default 1, or what the global batch of a ``TextDataModule`` gives.
    """

    def __init__(self, *args: Any, microbatches_per_window: int | None = None, **kwargs: Any) -> None:
        given = microbatches_per_window
        # Under its own name, since a wrapped class's `save_hyperparameters` reads this frame too.
        microbatches_per_window, shared = share_option("microbatches_per_window", type(self), given, args)
        super().__init__(*args, **kwargs, **shared)
        if not hasattr(self, "microbatches_per_window") or (given is not None and not shared):
            self.microbatches_per_window = 1 if microbatches_per_window is None else microbatches_per_window
        self._was_given_accumulation = given is not None and not shared

    @property
    @torch.jit.unused
    def ends_window(self) -> bool:
        """Whether the current training batch is its window's last, after which the optimizers step.

        It is the same on every rank, and also True at the end of a window that the epoch has cut short.
        """
        return self._ends_window

    def _manual_accumulation(self) -> int:
        count = getattr(self, "microbatches_per_window", 1)  # a module that an earlier release has pickled has none
        if not isinstance(count, int) or count < 1:
            raise ValueError(f"microbatches_per_window must be a whole number, at least 1, but is {count!r}.")
        return count

    def _set_up_loss(self) -> None:
        count, trainer = getattr(self, "microbatches_per_window", 1), trainer_of(self)
        if trainer is None or trainer.state.fn != TrainerFn.FITTING or not self.automatic_optimization:
            return
        if isinstance(count, int) and count not in (1, trainer.accumulate_grad_batches):
            message = (
                f"microbatches_per_window={count} is for manual optimization, and this module's is automatic. Set "
                f"Trainer(accumulate_grad_batches={count}) instead, or `self.automatic_optimization = False`."
            )
            if getattr(self, "_was_given_accumulation", False):
                raise ValueError(message)
            warnings.warn(message, stacklevel=1)  # the attribute may be the user's own
