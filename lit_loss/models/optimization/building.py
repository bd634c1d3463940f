"""Building a run's optimizer and scheduler, for a shipped module or any other."""

import math
from typing import Any

from lightning.pytorch import Trainer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lit_loss.loops.plan import plan_of
from lit_loss.loops.validation import updates_between_validations
from lit_loss.models.optimization.groups import Groups
from lit_loss.models.optimization.recipe import Recipe
from lit_loss.strategies.deepspeed.cpu_adam import for_offload

LENGTH_ARGUMENTS = ("T_max", "total_steps", "num_training_steps")  # as torch and transformers call the run's length
WARMUP_ARGUMENTS = ("warmup_steps", "num_warmup_steps")


def build_optimizer(recipe: Recipe, groups: Groups, trainer: Trainer, **others: Any) -> Optimizer:
    return for_offload(recipe.build(groups, **others), trainer.strategy)


def build_scheduler(recipe: Recipe, optimizer: Optimizer, trainer: Trainer, warmup_steps: int = 0) -> dict[str, Any]:
    """Lightning's entry for it. The arguments that the recipe leaves open are taken from the run."""
    known = {"trainer": trainer, "max_lr": [group["lr"] for group in optimizer.param_groups], "monitor": "val_loss"}
    known |= dict.fromkeys(WARMUP_ARGUMENTS, warmup_steps)
    known |= {name: _length_for(recipe, name, trainer) for name in learned_lengths(recipe)}
    scheduler = recipe.build(optimizer, **{name: value for name, value in known.items() if recipe.leaves_open(name)})
    if not isinstance(scheduler, ReduceLROnPlateau):
        return {"scheduler": scheduler, "interval": "step"}
    # Between two validations it would see the same value again and again, and lose its patience.
    updates = updates_between_validations(trainer)
    return {
        "scheduler": scheduler,
        "monitor": getattr(scheduler, "monitor", "val_loss"),
        "interval": "step" if updates else "epoch",
        "frequency": updates or trainer.check_val_every_n_epoch or 1,
    }


def learned_lengths(recipe: Recipe) -> list[str]:
    """The scheduler's arguments that are set to the run's number of updates."""
    is_given_by_epochs = recipe.arguments.get("steps_per_epoch") is not None  # OneCycleLR's other way
    return [name for name in LENGTH_ARGUMENTS if recipe.leaves_open(name) and not is_given_by_epochs]


def _length_for(recipe: Recipe, name: str, trainer: Trainer) -> int:
    if (total := plan_of(trainer).total()) == math.inf:
        raise ValueError(
            f"{recipe.name} needs the number of updates in this run, which is not known. Set the Trainer's max_steps, "
            f"or the scheduler's {name}."
        )
    return max(int(total), 1)
