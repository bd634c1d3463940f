"""Strategies whose gradient is the mean of what ``training_step`` returned over the window's real microbatches."""

import lightning.pytorch

from lit_loss.strategies.ddp import ExactDDPStrategy
from lit_loss.strategies.deepspeed.strategy import ExactDeepSpeedStrategy
from lit_loss.strategies.fsdp.strategy import ExactModelParallelStrategy
from lit_loss.strategies.names import register, register_with_standalone

__all__ = ["ExactDDPStrategy", "ExactDeepSpeedStrategy", "ExactModelParallelStrategy"]

register(lightning.pytorch, ExactDDPStrategy, ExactDeepSpeedStrategy, ExactModelParallelStrategy)
register_with_standalone()
