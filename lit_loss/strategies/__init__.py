"""Strategies whose gradient is the mean of what ``training_step`` returned over the window's real microbatches."""

from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, StrategyRegistry

from lit_loss.strategies.ddp import ExactDDPStrategy
from lit_loss.strategies.deepspeed import ExactDeepSpeedStrategy

__all__ = ["ExactDDPStrategy", "ExactDeepSpeedStrategy"]


def _register() -> None:
    """Give each of Lightning's DDP and DeepSpeed names an ``exact_`` twin with the same arguments."""
    twins = {DDPStrategy: ExactDDPStrategy, DeepSpeedStrategy: ExactDeepSpeedStrategy}
    for name, entry in list(StrategyRegistry.items()):
        if entry["strategy"] in twins:
            StrategyRegistry.register(
                f"exact_{name}",
                twins[entry["strategy"]],
                description=f"{entry['description']}, exact for any split",
                override=True,
                **entry["init_params"],
            )


_register()
