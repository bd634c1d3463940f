"""Telling an engine's hooks on a module from a user's."""

from collections.abc import Callable
from typing import Any

from torch import nn

from lit_loss.patches import Patches

# These are often on one rank only, which must not take a path of its own.
_WATCHING_HOOKS = ("lightning.pytorch.profilers", "pytorch_lightning.profilers", "wandb.")
_OWN_HOOKS = ("lit_loss.parallel.stand_ins",)  # they gather, as an engine's do


def has_users_hooks(module: nn.Module) -> bool:
    """Whether anything but an engine or a profiler may change the module's inputs or outputs."""
    return not has_only_hooks_from(module, ("deepspeed.", "torch.distributed."))


def drop_hooks(module: nn.Module, patches: Patches, is_unwanted: Callable[[Any], bool]) -> None:
    """Take forward hooks off a module until ``patches`` are undone."""
    for name in ("_forward_pre_hooks", "_forward_hooks"):
        hooks = getattr(module, name)
        if any(map(is_unwanted, hooks.values())):
            patches.set(module, name, type(hooks)(item for item in hooks.items() if not is_unwanted(item[1])))


def has_only_hooks_from(module: nn.Module, packages: tuple[str, ...]) -> bool:
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values(), *module._backward_hooks.values()]
    return all(comes_from(hook, packages + _WATCHING_HOOKS + _OWN_HOOKS) for hook in hooks)


def comes_from(hook: Any, packages: tuple[str, ...]) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(packages)
