"""The classes for a Trainer of ``pytorch_lightning``. The mixins and the ``exact_`` names need no twin."""

from pytorch_lightning import Callback

from lit_loss.loops.validation import UpdateInterval
from lit_loss.strategies.standalone import ExactDDPStrategy, ExactDeepSpeedStrategy, ExactModelParallelStrategy

__all__ = ["ExactDDPStrategy", "ExactDeepSpeedStrategy", "ExactModelParallelStrategy", "ValidateEvery"]


class ValidateEvery(UpdateInterval, Callback):
    """``lit_loss.ValidateEvery`` for ``pytorch_lightning``.

    Args:
        updates: The number of updates from one validation to the next, however many microbatches they take.
    """
