"""Strategies whose gradient is the mean of what ``training_step`` returned over the window's real microbatches."""

from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, StrategyRegistry

from lit_loss.strategies.ddp import ExactDDPStrategy
from lit_loss.strategies.deepspeed import ExactDeepSpeedStrategy
from lit_loss.strategies.model_parallel import ExactModelParallelStrategy

__all__ = ["ExactDDPStrategy", "ExactDeepSpeedStrategy", "ExactModelParallelStrategy"]


def _register() -> None:
    """Give each of Lightning's DDP and DeepSpeed names an ``exact_`` twin with the same arguments, and FSDP2 a name."""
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
    description = "FSDP2 over all ranks, exact for any split"
    StrategyRegistry.register("exact_fsdp", ExactModelParallelStrategy, description=description, override=True)


_register()
