"""What the parts of this package share during one call of ``fit``, ``validate`` or ``test``."""

from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.trainer.states import TrainerFn

from lit_loss.loops.engine import TrainerEngine
from lit_loss.patches import NoneWhenPickled, Patches
from lit_loss.window.ranks import Ranks
from lit_loss.window.worker import Worker


class Run(NoneWhenPickled, Worker):
    module: LightningModule
    engine: TrainerEngine

    def __init__(self, engine: TrainerEngine) -> None:
        trainer: Any = engine.trainer  # not `Trainer`, whose private parts are typed as optional throughout
        self.trainer = trainer
        self.patches = Patches()
        self.is_manual = trainer.state.fn == TrainerFn.FITTING and not trainer.lightning_module.automatic_optimization
        super().__init__(trainer.lightning_module, engine, Ranks(trainer.strategy))
