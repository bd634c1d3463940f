"""The forms that optimizers and their saved states take, and how often their schedulers step."""

import math
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from lit_loss.loops.compat.packages import package_of
from lit_loss.loops.joint import JointOptimizer
from lit_loss.loops.plan import FollowsResumption
from lit_loss.patches import Patches, require


def unpacked(configured: Any, trainer: Any) -> tuple[list[Optimizer], list[Any]]:
    """The optimizers and the schedulers, from any of the forms that ``configure_optimizers`` may return."""
    optimizers, entries, _ = require(package_of(trainer).core.optimizer, "_configure_optimizers")(configured)
    return list(optimizers), [entry["scheduler"] if isinstance(entry, dict) else entry for entry in entries]


def set_up_jointly(trainer: Any, original: Callable[..., None], *args: Any) -> None:
    """Wraps a call in which the strategy builds the optimizers. Lightning's automatic loop takes only one."""
    module, core, configs = trainer.lightning_module, package_of(trainer).core.optimizer, []

    def configure(own: Callable[[], Any]) -> Any:
        configured = own()
        if configured is None or not module.automatic_optimization:
            return configured
        optimizers = unpacked(configured, trainer)[0]
        if len(optimizers) < 2:
            return configured
        # Of several dicts Lightning would drop each one's "monitor", so they are read one at a time.
        for part in configured if isinstance(configured[0], dict) else [configured]:
            _, entries, monitor = core._configure_optimizers(part)
            configs.extend(require(core, "_configure_schedulers_automatic_opt")(entries, monitor))
        require(core, "_validate_optimizers_attached")(optimizers, configs)
        require(core, "_validate_scheduler_api")(configs, module)
        return JointOptimizer(optimizers, {id(parameter): name for name, parameter in module.named_parameters()})

    with Patches() as patches:
        patches.wrap(module, "configure_optimizers", configure)
        original(*args)
    if configs:
        if trainer.lr_scheduler_configs:
            raise ValueError(
                "The schedulers of `configure_optimizers` conflict with the DeepSpeed config's. Remove either."
            )
        trainer.strategy.lr_scheduler_configs = configs


def for_new_groups(saved: dict[str, Any], before: list[dict[str, Any]], after: list[dict[str, Any]]) -> dict[str, Any]:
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
            if isinstance(config.scheduler, FollowsResumption) and config.interval != "step":
                raise ValueError(
                    f"{type(config.scheduler).__name__} counts updates, but Lightning would step it once an epoch. "
                    'Return it as {"scheduler": scheduler, "interval": "step"}.'
                )
            if interval == config.interval == "step" and config.frequency > 1:
                patches.set(config, "frequency", math.inf if trainer.global_step % config.frequency else 1)
        original(interval, update_plateau_schedulers)
