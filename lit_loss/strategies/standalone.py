"""The same strategies on the classes of ``pytorch_lightning``."""

import pytorch_lightning as pl

from lit_loss.loops.compat.versions import check_version
from lit_loss.strategies.ddp import ExactDDP
from lit_loss.strategies.deepspeed.strategy import ExactDeepSpeed
from lit_loss.strategies.fsdp.strategy import ExactModelParallel
from lit_loss.strategies.names import register

check_version(pl)  # an old one lacks the base classes


# Only to the type checker do the first bases derive from `lightning.pytorch`.
class ExactDDPStrategy(ExactDDP, pl.strategies.DDPStrategy):  # type: ignore[misc]
    """:class:`lit_loss.ExactDDPStrategy` for a Trainer of ``pytorch_lightning``."""


class ExactDeepSpeedStrategy(ExactDeepSpeed, pl.strategies.DeepSpeedStrategy):  # type: ignore[misc]
    """:class:`lit_loss.ExactDeepSpeedStrategy` for a Trainer of ``pytorch_lightning``."""


class ExactModelParallelStrategy(ExactModelParallel, pl.strategies.ModelParallelStrategy):  # type: ignore[misc]
    """:class:`lit_loss.ExactModelParallelStrategy` for a Trainer of ``pytorch_lightning``."""


register(pl, ExactDDPStrategy, ExactDeepSpeedStrategy, ExactModelParallelStrategy)
