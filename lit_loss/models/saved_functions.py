"""Functions among a shipped module's arguments, which a checkpoint can't hold as they are.

Lightning drops a lambda, so the module would come back with the default in its place. It pickles any other function,
and the checkpoint then no longer loads with ``weights_only``.
"""

import math
import pkgutil
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

from lit_loss.functional.diffusion.schedules import Schedule, TabulatedSchedule, rate_grid, schedule_of
from lit_loss.mixins.wrapped import option_names
from lit_loss.models.optimization.recipe import UNSAVED, path_of

_TABLE_STEPS = 1000
_TABLE_TOLERANCE = 1e-3


def make_options_plain(module: LightningModule, saved: MutableMapping[str, Any]) -> None:
    """Replace each function among the mixins' options by what reloads it, or by what is refused when it is needed."""
    for name in option_names(type(module)) & saved.keys():
        value = saved[name]
        if name == "schedule" and callable(value):
            saved[name] = _plain_schedule(value, getattr(module, "time_steps", None))
        elif name == "head_kernel" or (isinstance(value, Mapping) and any(map(callable, value.values()))):
            del saved[name]  # our own kernel gives the same results, and a run without its rewards is refused
        elif callable(value):
            saved[name] = UNSAVED


def _plain_schedule(schedule: Schedule, time_steps: Any) -> str | list[float]:
    """Its import path or, if it has none, a table that holds every time of ``estimator="discrete"``."""
    with suppress(ImportError, AttributeError, ValueError):
        if (path := path_of(schedule)) is not None and pkgutil.resolve_name(path) is schedule:
            return path
    try:
        schedule, steps = schedule_of(schedule, 1), math.ceil(_TABLE_STEPS / (time_steps or 1)) * (time_steps or 1)
        table = rate_grid(schedule, steps).tolist()
        error = (rate_grid(TabulatedSchedule(table), 4 * steps) - rate_grid(schedule, 4 * steps)).abs().max().item()
    except Exception:  # the options' checks will say what is wrong with it
        return UNSAVED
    if error > _TABLE_TOLERANCE:
        rank_zero_warn(
            f"Checkpoints will hold this schedule as a table of {steps} steps, which misses its rates by up to "
            f"{error:.2g}. To reload the function itself, define it in a module that can be imported, or give it as "
            "schedule=... to `load_from_checkpoint`."
        )
    return table
