"""Taking up a checkpoint's optimizer, whose groups or settings may not be this run's."""

import math
from collections.abc import Iterable
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.rank_zero import rank_zero_warn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from lit_loss.loops.coming_checkpoint import coming_checkpoint
from lit_loss.loops.joint import separate, separate_states
from lit_loss.loops.optimizers import for_new_groups
from lit_loss.models.optimization.building import learned_lengths
from lit_loss.models.optimization.groups import Groups, decay_groups, released_groups
from lit_loss.models.optimization.recipe import Recipe
from lit_loss.strategies.deepspeed.parameter_groups import move_state_on_load, saved_group_sizes

# The keys of a group that come and go with torch's version, or with DeepSpeed's Adam.
_SWITCHES = {"amsgrad", "capturable", "decoupled_weight_decay", "differentiable", "foreach", "fused", "maximize"}
_NOW_DECAYED = "Version 0.1.0 did not decay all of this model's matrices."


def groups_for(module: LightningModule) -> Groups:
    """The groups to build the optimizer on. DeepSpeed flattens them at once, before it reads the checkpoint."""
    groups, strategy, path = decay_groups(module), module.trainer.strategy, coming_checkpoint(module.trainer)
    saved = saved_group_sizes(strategy, path)
    if saved is None or saved == _sizes(groups):
        return groups
    if saved != _sizes(released := released_groups(module)):
        return _one_group(module, saved) or groups
    if move_state_on_load(strategy, path, released, groups):
        _say_moved(module)
        return groups
    rank_zero_warn(
        f"{_NOW_DECAYED} The state of this DeepSpeed optimizer cannot be moved, so the run goes on without that "
        "decay. To get it, start a new run from the checkpoint's weights."
    )
    return released


def take_up(module: LightningModule, checkpoint: dict[str, Any], schedule: Recipe) -> None:
    """Make the checkpoint and the Trainer's one optimizer fit each other, or say why they don't."""
    trainer = module.trainer
    if checkpoint.get("optimizer_states"):  # DeepSpeed has loaded its own
        optimizers = separate(trainer.optimizers[0])
        if len(optimizers) == 1:  # as in every checkpoint of version 0.1.0
            _take_up_groups(module, optimizers[0], checkpoint)
        states = separate_states(checkpoint["optimizer_states"][0], trainer.optimizers[0])
        for optimizer, saved in zip(optimizers, states, strict=True) if checkpoint["global_step"] else ():
            _compare_settings(optimizer, saved["param_groups"][0])
    if "lr_schedulers" not in checkpoint or not trainer.lr_scheduler_configs:
        return
    if not checkpoint["lr_schedulers"]:
        rank_zero_warn("The run that saved this checkpoint had no schedule, so its learning rate stays as it is.")
        trainer.lr_scheduler_configs.clear()
        return
    # Beside Muon, AdamW has a second scheduler of the same kind and length.
    scheduler, (saved, *_) = trainer.lr_scheduler_configs[0].scheduler, checkpoint["lr_schedulers"]
    if isinstance(scheduler, LambdaLR) != ("lr_lambdas" in saved):
        raise ValueError(
            f"The checkpoint was saved with another kind of scheduler than {type(scheduler).__name__}. "
            "Give the lr_scheduler of the run that saved it, or none if version 0.1.0 had it without an optimizer."
        )
    is_by_updates = trainer.lr_scheduler_configs[0].interval == "step" and not trainer.lr_scheduler_configs[0].monitor
    if is_by_updates and saved.get("last_epoch", math.inf) <= checkpoint["epoch"] + 1 < checkpoint["global_step"]:
        rank_zero_warn(f"{schedule.name} was stepped once an epoch in the saved run, and now steps with each update.")
    count = len(scheduler.optimizer.param_groups)
    if isinstance(scheduler, LambdaLR) and len(saved["base_lrs"]) != count:  # a group was added or emptied
        saved.update({name: saved[name][:1] * count for name in ("base_lrs", "_last_lr", "lr_lambdas")})
    for name in learned_lengths(schedule):
        if name in saved and saved[name] != getattr(scheduler, name):
            rank_zero_warn(
                f"{schedule.name} goes on with the checkpoint's {name}={saved[name]}, but this run is planned for "
                f"{getattr(scheduler, name)} updates. Only lit_loss's own schedules follow such a change."
            )


def _take_up_groups(module: LightningModule, optimizer: Optimizer, checkpoint: dict[str, Any]) -> None:
    (saved, *others), released = checkpoint["optimizer_states"], released_groups(module)
    sizes = _sizes(saved["param_groups"])
    if sizes == _sizes(optimizer.param_groups):
        return
    if sizes == _sizes(released):
        checkpoint["optimizer_states"] = [for_new_groups(saved, released, optimizer.param_groups), *others]
        _say_moved(module)
    elif one := _one_group(module, sizes):
        optimizer.param_groups[:] = [optimizer.param_groups[0] | one[0]]


def _one_group(module: LightningModule, sizes: list[int]) -> Groups | None:
    """What version 0.1.0 made of a config's ``optimizer``, if it has these sizes. ZeRO leaves frozen parameters out."""
    everything = list(module.parameters())
    if sizes not in ([len(everything)], [sum(p.requires_grad for p in everything)]):
        return None
    rank_zero_warn("The checkpoint's optimizer has one group, so any weight decay goes on reaching biases and norms.")
    return [{"params": everything}]


def _compare_settings(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    own = optimizer.param_groups[0]
    if missing := sorted(optimizer.defaults.keys() - saved.keys() - _SWITCHES):
        raise ValueError(
            f"The checkpoint was saved with another optimizer than {type(optimizer).__name__}: it has no "
            f"{missing[0]!r}. Give the optimizer of the run that saved it."
        )
    for key, name in (("initial_lr", "learning rate"), ("weight_decay", "weight decay")):
        if key in own and key in saved and own[key] != saved[key]:
            rank_zero_warn(f"A resumed optimizer keeps its saved {name} of {saved[key]}, so {own[key]} is not used.")


def _say_moved(module: LightningModule) -> None:
    if getattr(module, "weight_decay", 0):
        rank_zero_warn(f"{_NOW_DECAYED} They keep their optimizer state, and are decayed from here on.")


def _sizes(groups: Iterable[dict[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]
