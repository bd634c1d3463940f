"""The forms that optimizers and their saved states take, and how often their schedulers step."""

import math
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from lit_loss.loops.compat.packages import package_of
from lit_loss.patches import Patches, require


def optimizers_in(configured: Any, trainer: Any) -> list[Optimizer]:
    """The optimizers, from any of the forms that Lightning takes."""
    return list(require(package_of(trainer).core.optimizer, "_configure_optimizers")(configured)[0])


def regrouped(saved: dict[str, Any], before: list[dict[str, Any]], after: list[dict[str, Any]]) -> dict[str, Any]:
    """A saved state for other groups. An optimizer matches saved keys to parameters by order, so only the keys move."""
    keys = {
        id(parameter): key
        for group, saved_group in zip(before, saved["param_groups"], strict=True)
        for parameter, key in zip(group["params"], saved_group["params"], strict=True)
    }
    return saved | {"param_groups": with_keys(saved, after, [[keys[id(p)] for p in g["params"]] for g in after])}


def with_keys(saved: dict[str, Any], groups: list[dict[str, Any]], keys: list[list[Any]]) -> list[dict[str, Any]]:
    """Saved groups that hold these keys, for groups that differ only in their decay."""
    return [
        saved["param_groups"][0] | {"params": of_group, "weight_decay": group.get("weight_decay", 0.0)}
        for group, of_group in zip(groups, keys, strict=True)
    ]


def step_schedulers(
    trainer: Any, original: Callable[..., None], interval: str, update_plateau_schedulers: bool
) -> None:
    """Lightning tests a step scheduler's ``frequency`` against the number of microbatches in the epoch so far."""
    with Patches() as patches:
        for config in trainer.lr_scheduler_configs:
            if interval == config.interval == "step" and config.frequency > 1:
                patches.set(config, "frequency", math.inf if trainer.global_step % config.frequency else 1)
        original(interval, update_plateau_schedulers)
