"""Schedules: the masking rate m(t), which rises from m(0) = 0 to m(1) = 1."""

import math
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

Schedule = Callable[[Tensor], Any]  # with `Tensor`, YAML would take only a function that is annotated so
ScheduleName = Literal["linear", "cosine", "polynomial"]

_CHECKED_STEPS = 20_000
_END_TOLERANCE = 1e-9
_JUMP_TOLERANCE = 1e-3
_NEAR_THE_ENDS = (1e-300, 1 - 1e-15)


@dataclass(frozen=True, eq=False)
class TabulatedSchedule:
    """Straight lines between the rates at evenly spaced times from 0 to 1."""

    rates: Sequence[float]

    def __call__(self, times: Tensor) -> Tensor:
        rates, steps = times.new_tensor(self.rates), len(self.rates) - 1
        before = (times.detach() * steps).long().clamp(0, steps - 1)
        return rates[before].lerp(rates[before + 1], times * steps - before)


def as_function(schedule: Any) -> Any:
    """The function that an import path or a list of rates stands for. Anything else is returned as it is."""
    if isinstance(schedule, list | tuple):
        return TabulatedSchedule(schedule)
    if not (isinstance(schedule, str) and "." in schedule):
        return schedule
    try:
        return pkgutil.resolve_name(schedule)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"The schedule {schedule} cannot be imported: {error}. Make it importable, or give the function itself as "
            "schedule=..., also to `load_from_checkpoint`."
        ) from error


def schedule_of(schedule: ScheduleName | Schedule | list[float], power: float) -> Schedule:
    """The function that a name stands for. The cosine is that of Shi et al. 2024 (MD4)."""
    if isinstance(schedule := as_function(schedule), nn.Module):
        return partial(_on_its_device, schedule)
    if callable(schedule):
        return schedule
    if schedule not in get_args(ScheduleName):
        raise ValueError(f"schedule must be one of {get_args(ScheduleName)} or a function, but is {schedule!r}.")
    if not 0 < power < math.inf:
        raise ValueError(f"schedule_power must be above 0, but is {power}.")
    return {"linear": lambda t: t, "cosine": lambda t: (t * math.pi / 2).sin(), "polynomial": lambda t: t**power}[
        schedule
    ]


def _on_its_device(schedule: nn.Module, times: Tensor) -> Tensor:
    """A schedule that is a module moves with the model, while times and rates stay on the host."""
    device = next(chain(schedule.parameters(), schedule.buffers()), times).device
    return schedule(times.to(device)).to(times.device)


def rates_and_slopes(schedule: Schedule, times: Tensor) -> tuple[Tensor, Tensor]:
    """m(t) and its derivative, which is 0 wherever autograd cannot follow the function."""
    with torch.inference_mode(False), torch.enable_grad():
        times = times.clone().requires_grad_()
        rates = schedule(times)
        slopes = torch.autograd.grad(rates.sum(), times)[0] if rates.requires_grad else torch.zeros_like(times)
    return rates.detach(), slopes


def rate_grid(schedule: Schedule, steps: int) -> Tensor:
    """``[steps + 1]``: m(0), m(1 / steps), ..., m(1), in float64 on the host."""
    return schedule(torch.arange(steps + 1, dtype=torch.float64, device="cpu") / steps)


def has_parameters(schedule: Schedule) -> bool:
    """Whether the rates depend on a tensor that requires a gradient, be it in a module or a closure."""
    with torch.inference_mode(False), torch.enable_grad():
        return rate_grid(schedule, 2).requires_grad


def check_schedule(schedule: Schedule, *, needs_slopes: bool) -> None:
    """Refuse a user's function under which the estimators would not give the bound."""
    try:
        grid = rate_grid(schedule, _CHECKED_STEPS).reshape(_CHECKED_STEPS + 1)
        middles = (torch.arange(_CHECKED_STEPS, dtype=torch.float64, device="cpu") + 0.5) / _CHECKED_STEPS
        slopes = rates_and_slopes(schedule, middles)[1] if needs_slopes else torch.zeros_like(middles)
    except Exception as error:
        raise ValueError(
            f"schedule must map a tensor of times to a tensor of masking rates, by torch operations: {error}"
        ) from error
    if not (abs(grid[0]) <= _END_TOLERANCE and abs(grid[-1] - 1) <= _END_TOLERANCE and (grid.diff() >= 0).all()):
        raise ValueError(
            f"schedule must rise from 0 at t=0 to 1 at t=1, but goes from {grid[0]:g} to {grid[-1]:g}"
            f"{'' if (grid.diff() >= 0).all() else ' and falls on the way'}. "
            "It gives the masking rate, not the share that is kept. To train on a part of it, set biased_rate_range."
        )
    # A slope may be infinite at an end, so the two end steps are only checked for a jump.
    lowest, highest = schedule(torch.tensor(_NEAR_THE_ENDS, dtype=torch.float64, device="cpu"))
    unexplained = (slopes / _CHECKED_STEPS - grid.diff())[1:-1].abs().sum() + lowest + 1 - highest
    if needs_slopes and not unexplained <= _JUMP_TOLERANCE:
        raise ValueError(
            'estimator="time" weighs a draw by the schedule\'s slope, but this one jumps, or autograd cannot follow '
            'it. Write it with differentiable torch operations, or set estimator="discrete" or biased_rate_range.'
        )
