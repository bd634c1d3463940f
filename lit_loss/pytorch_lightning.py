"""The strategy classes for a Trainer of ``pytorch_lightning``. The mixins and the ``exact_`` names need no twin."""

from lit_loss.strategies.standalone import ExactDDPStrategy, ExactDeepSpeedStrategy, ExactModelParallelStrategy

__all__ = ["ExactDDPStrategy", "ExactDeepSpeedStrategy", "ExactModelParallelStrategy"]
