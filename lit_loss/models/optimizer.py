"""The optimizer of the shipped models."""

import inspect
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.rank_zero import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.types import OptimizerLRScheduler

from lit_loss.models.optimization.building import WARMUP_ARGUMENTS, build_optimizer, build_scheduler
from lit_loss.models.optimization.groups import Groups, muon_groups
from lit_loss.models.optimization.recipe import UNSAVED, Given, Recipe
from lit_loss.models.optimization.saved import groups_for, take_up
from lit_loss.models.optimization.schedule import WarmupSchedule
from lit_loss.models.saved_functions import make_options_plain

_ADAMW = Recipe(torch.optim.AdamW, {"betas": (0.9, 0.95)})
_COSINE = Recipe(WarmupSchedule)


class OptimizedModule(LightningModule):
    """Gives the shipped modules their optimizer, which decays matrices only, and its schedule.

    Args:
        optimizer: In place of AdamW: the name of a class of ``torch.optim``, a config's ``class_path`` and
            ``init_args``, or a function of the parameter groups, such as a class or a ``functools.partial`` of one.
            ``"Muon"`` takes the hidden layers' matrices, and leaves the rest to AdamW.
        lr_scheduler: In place of the cosine: ``"constant"``, ``"linear"``, ``"cosine"`` or ``"warmup_stable_decay"``,
            or a scheduler in any form that ``optimizer`` takes. It steps with each update.
    """

    learning_rate: float
    weight_decay: float
    warmup_steps: int
    optimizer_recipe: Recipe | None = None
    scheduler_recipe: Recipe | None = None
    _has_built_optimizer = False  # a subclass may build its own instead

    def __init__(self, *, optimizer: Given = None, lr_scheduler: Given = None) -> None:
        super().__init__()
        self.optimizer_recipe = Recipe.of("optimizer", optimizer)
        self.scheduler_recipe = Recipe.of("lr_scheduler", lr_scheduler)
        is_chosen = optimizer is not None or lr_scheduler is not None
        if is_chosen and not builds_from_recipes(type(self)):
            rank_zero_warn(
                f"{type(self).__name__} has its own `configure_optimizers`. Unless that calls the base class's, "
                "`optimizer` and `lr_scheduler` are not used."
            )

    def save_hyperparameters(self, *args: Any, frame: Any = None, **kwargs: Any) -> None:
        super().save_hyperparameters(*args, frame=frame or inspect.currentframe().f_back, **kwargs)  # type: ignore[union-attr]
        self._save_functions()

    def configure_optimizers(self) -> OptimizerLRScheduler:
        schedule = self.scheduler_recipe or _COSINE
        optimizers = [self._build_optimizer(*part) for part in self._recipes_and_groups()]
        rate = optimizers[-1].param_groups[0].get("lr")  # before a warm-up lowers it
        schedulers = [build_scheduler(schedule, each, self.trainer, self.warmup_steps) for each in optimizers]
        last = optimizers[-1]  # beside Muon, which may have settings of its own, AdamW uses the module's
        used = {"learning_rate": rate, "weight_decay": last.defaults.get("weight_decay", 0)}
        if schedule.arguments.get("max_lr") is not None:
            used["learning_rate"] = schedule.arguments["max_lr"]
        warmups = [schedule.arguments.get(name) for name in WARMUP_ARGUMENTS if schedule.takes(name)] or [0]
        used["warmup_steps"] = self.warmup_steps if warmups[0] is None else warmups[0]
        self._report(used, f"{type(last).__name__} with {type(schedulers[-1]['scheduler']).__name__}")
        self._has_built_optimizer = True
        configured: Any = [{"optimizer": o, "lr_scheduler": s} for o, s in zip(optimizers, schedulers, strict=True)]
        return configured if len(configured) > 1 else configured[0]

    def _recipes_and_groups(self) -> list[tuple[Recipe, Groups]]:
        recipe = self.optimizer_recipe or _ADAMW
        if not recipe.is_a(torch.optim.Muon):
            return [(recipe, groups_for(self))]
        hidden, rest = muon_groups(self)
        if not hidden:
            raise ValueError("Muon is for the matrices of hidden layers, and none is trained. Choose AdamW instead.")
        return [(recipe, hidden), (_ADAMW, rest)] if rest else [(recipe, hidden)]

    def _build_optimizer(self, recipe: Recipe, groups: Groups) -> torch.optim.Optimizer:
        others: dict[str, Any] = {"lr": self.learning_rate}
        # The default is meant for these two. Other optimizers add it to the gradient, where it is far too strong.
        if recipe.is_a(torch.optim.AdamW) or recipe.is_a(torch.optim.Muon) or self._is_set("weight_decay"):
            others["weight_decay"] = self.weight_decay
        others = {name: value for name, value in others.items() if recipe.leaves_open(name)}
        return build_optimizer(recipe, groups, self.trainer, **others)

    def _take_up_optimizers(self, checkpoint: dict[str, Any]) -> None:
        if self._has_built_optimizer and len(self.trainer.optimizers) == 1:
            take_up(self, checkpoint, self.scheduler_recipe or _COSINE)

    def _save_functions(self) -> None:
        """As plain values, since a function would keep the checkpoint from loading."""
        for saved in (self.hparams, vars(self).get("_hparams_initial", {})):
            make_options_plain(self, saved)
            for key, recipe in (("optimizer", self.optimizer_recipe), ("lr_scheduler", self.scheduler_recipe)):
                if recipe is not None and key in saved:
                    saved[key] = recipe.as_config() or UNSAVED

    def _report(self, used: dict[str, Any], builder: str) -> None:
        """What the optimizer or the scheduler was given itself wins over the module's settings, but never silently."""
        for name, value in used.items():
            if value == (own := getattr(self, name)):
                continue
            if self._is_set(name):
                rank_zero_warn(f"The model's {name}={own} is not used: {builder} has {value}. Set it in one place.")
            else:
                rank_zero_info(f"{builder} has {name}={value}, in place of the model's default of {own}.")

    def _is_set(self, name: str) -> bool:
        """Whether a setting differs from its default. A saved config spells out every default."""
        signatures = (
            inspect.signature(vars(kind)["__init__"]) for kind in type(self).__mro__ if "__init__" in vars(kind)
        )
        defaults = (signature.parameters[name].default for signature in signatures if name in signature.parameters)
        return bool(getattr(self, name) != next(defaults, None))


def adamw_with_cosine(
    module: LightningModule, learning_rate: float, weight_decay: float, warmup_steps: int
) -> OptimizerLRScheduler:
    """The shipped modules' default, for a module that is none of them. Version 0.1.0 has it under this name."""
    optimizer = build_optimizer(_ADAMW, groups_for(module), module.trainer, lr=learning_rate, weight_decay=weight_decay)
    scheduler: Any = build_scheduler(_COSINE, optimizer, module.trainer, warmup_steps)
    return {"optimizer": optimizer, "lr_scheduler": scheduler}


def builds_from_recipes(kind: Any) -> bool:
    """Whether a class has not replaced ``configure_optimizers``."""
    return getattr(kind, "configure_optimizers", None) is OptimizedModule.configure_optimizers


def give_recipes(module: OptimizedModule, optimizer: Recipe | None, lr_scheduler: Recipe | None) -> None:
    """As if they had been the module's arguments, so that its checkpoints remember them."""
    module.optimizer_recipe = optimizer or module.optimizer_recipe
    module.scheduler_recipe = lr_scheduler or module.scheduler_recipe
    module._save_functions()
