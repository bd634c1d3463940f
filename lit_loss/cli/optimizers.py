"""A config's ``optimizer`` and ``lr_scheduler``.

LightningCLI would build them before the model is sharded, ignore a scheduler that comes alone, and step it by epochs.
"""

import json
import pkgutil
from collections.abc import Mapping
from functools import partial
from typing import Any, get_args

import yaml
from jsonargparse import Namespace
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningArgumentParser, ReduceLROnPlateau
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.rank_zero import rank_zero_warn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lit_loss.loops.optimizers import unpacked
from lit_loss.models.optimization.building import LENGTH_ARGUMENTS, build_optimizer, build_scheduler
from lit_loss.models.optimization.recipe import Recipe
from lit_loss.models.optimization.schedule import ScheduleName
from lit_loss.models.optimizer import OptimizedModule, builds_from_recipes, give_recipes

KEYS = ("optimizer", "lr_scheduler")

_ADVICE = {
    "optimizer": "Name a class, and then its arguments, as in --optimizer AdamW --optimizer.eps 1e-6.",
    "lr_scheduler": (
        f"Give one of {', '.join(get_args(ScheduleName))}, or a class. Only a class takes arguments, as in "
        "--lr_scheduler WarmupSchedule --lr_scheduler.name cosine --lr_scheduler.final_fraction 0."
    ),
}


def add_arguments(parser: LightningArgumentParser) -> None:
    parser.add_optimizer_args((Optimizer,))
    scheduler: Any = parser.add_argument(
        "--lr_scheduler",
        type=ScheduleName | LRScheduler | ReduceLROnPlateau | None,
        sub_configs=True,
        help="A name or a class to use in place of the model's schedule. It steps with each update.",
    )
    scheduler.sub_add_kwargs = {
        "instantiate": False,
        "fail_untyped": False,
        "skip": {"optimizer", "trainer"},
        "linked_targets": {*LENGTH_ARGUMENTS, "max_lr", "monitor"},  # optional, since the run can fill them in
    }


def with_advice(message: str) -> str:
    """The parser's error. Of a name such as transformers' ``adamw_torch`` it says only which types it has tried."""
    advice = [text for key, text in _ADVICE.items() if f'Parser key "{key}"' in message and text not in message]
    return "\n".join([message, *advice])


def drop_defaults(config: Namespace, given: Namespace) -> None:
    """Take out the optimizer's defaults for what a shipped model sets too. ``given`` is the config without defaults."""
    for name in ("lr", "weight_decay"):
        key = f"optimizer.init_args.{name}"
        if key in config and key not in given and _is_shipped(config):
            config.pop(key)


def without_tuples(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A model's saved arguments, with its recipes as YAML would give them. The parser warns of each tuple in one."""
    recipes = [key for key in KEYS if isinstance(saved.get(key), dict) and "class_path" in saved[key]]
    return {**saved, **{key: _with_lists(saved[key]) for key in recipes}}


def read_recipes(parser: LightningArgumentParser, config: Namespace, saved: Mapping[str, Any]) -> list[Recipe | None]:
    """The two keys' recipes. They replace a checkpoint's ``saved`` arguments, but not others of the model."""
    of_model = {key: config.get(f"model.init_args.{key}") if _is_shipped(config) else None for key in KEYS}
    # Built here too, since the parser would bury an error of the model's under its own.
    own = {key: Recipe.of(key, given) for key, given in of_model.items() if isinstance(given, str | dict)}
    if all(config.get(key) is None for key in KEYS):
        return [None, None]
    as_yaml = yaml.safe_load(parser.dump(config, skip_none=False, skip_validation=True))
    recipes = [Recipe.of(key, as_yaml.get(key)) for key in KEYS]
    for key, recipe in zip(KEYS, recipes, strict=True):
        if recipe is None or key not in own:
            continue
        as_given, as_saved = (json.dumps(of.get(key), sort_keys=True, default=str) for of in (of_model, saved))
        if own[key] != recipe and as_given != as_saved:
            raise ValueError(f"`{key}` and `model.{key}` differ. Give only one of them.")
        config[f"model.init_args.{key}"] = None
    return recipes


def use_recipes(module: LightningModule, optimizer: Recipe | None, scheduler: Recipe | None) -> None:
    if optimizer is None and scheduler is None:
        return
    if isinstance(module, OptimizedModule) and builds_from_recipes(type(module)):
        give_recipes(module, optimizer, scheduler)
        return
    name, has_own = type(module).__name__, is_overridden("configure_optimizers", module)
    if optimizer is None and not has_own:
        raise ValueError(f"{name} has no `configure_optimizers`, so `lr_scheduler` needs an `optimizer` too.")
    if optimizer is not None and has_own:
        rank_zero_warn(f"The config's `optimizer` replaces `{name}.configure_optimizers`, with any scheduler in it.")
    vars(module).update(optimizer_recipe=optimizer, scheduler_recipe=scheduler)
    vars(module)["configure_optimizers"] = partial(_configure, module, optimizer, scheduler)


def _with_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_lists(item) for key, item in value.items()}
    return [_with_lists(item) for item in value] if isinstance(value, list | tuple) else value


def _is_shipped(config: Namespace) -> bool:
    """Whether the model builds its optimizer as the shipped ones do."""
    return config.model is not None and builds_from_recipes(pkgutil.resolve_name(config.model.class_path))


def _configure(module: LightningModule, optimizer: Recipe | None, scheduler: Recipe | None) -> Any:
    """For a user's own module. As in LightningCLI, a config's optimizer gets all parameters in one group."""
    if optimizer is not None:
        optimizers = [build_optimizer(optimizer, [{"params": list(module.parameters())}], module.trainer)]
    else:
        optimizers = unpacked(type(module).configure_optimizers(module), module.trainer)[0]
        for group in (group for each in optimizers for group in each.param_groups):
            group["lr"] = group.pop("initial_lr", group["lr"])  # the module's own scheduler has set its first rate
    return optimizers, [build_scheduler(scheduler, each, module.trainer) for each in optimizers if scheduler]
