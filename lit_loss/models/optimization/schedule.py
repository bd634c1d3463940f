"""Learning-rate schedules that end with the run."""

import math
from typing import Any, Literal

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

from lit_loss.functional.options import check_choice, check_whole_number
from lit_loss.loops.plan import Resumption, plan_of

ScheduleName = Literal["constant", "linear", "cosine", "warmup_stable_decay"]

_COSINE_FINAL_FRACTION = 0.1
_DECAY_FRACTION = 0.2


class WarmupSchedule(torch.optim.lr_scheduler.LambdaLR):
    """A rate that warms up, and then falls until the run's last update. It is stepped after each update.

    After a resume that changes the number of updates, the rest of the fall is fitted to those that are left.

    Args:
        optimizer: Its groups' rates are the peak.
        trainer: The Trainer, whose limits and loader give the run's length.
        name: The shape of the fall. ``"warmup_stable_decay"`` holds the peak, and then falls in a straight line.
        warmup_steps: The number of updates over which the rate rises. By default 0, or a shipped module's own.
        final_fraction: The rate at the end, as a fraction of the peak. By default 0.1 for the cosine, and otherwise 0.
        decay_fraction: For ``"warmup_stable_decay"``, the fraction of the run that the fall takes. By default 0.2.
        warmup_from_zero: As in transformers, the first update has a rate of 0, and the fall starts after the warm-up.
            Otherwise the first has ``1 / warmup_steps`` of the peak, and the warm-up multiplies a fall that has
            started already. By default True, except for the cosine.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        trainer: Trainer,
        name: ScheduleName = "cosine",
        *,
        warmup_steps: int | None = None,
        final_fraction: float | None = None,
        decay_fraction: float | None = None,
        warmup_from_zero: bool | None = None,
    ) -> None:
        check_schedule(name, warmup_steps, final_fraction, decay_fraction)
        self._name, self._warmup_steps = name, warmup_steps or 0
        usual_final = {"constant": 1.0, "cosine": _COSINE_FINAL_FRACTION}.get(name, 0.0)
        self._final = usual_final if final_fraction is None else final_fraction
        self._decay_fraction = decay_fraction or _DECAY_FRACTION
        self._is_from_zero = name != "cosine" if warmup_from_zero is None else warmup_from_zero
        self._plan = plan_of(trainer)
        if self._plan.total() == math.inf and self._final < 1:
            rank_zero_warn(
                "The number of updates in this run is not known, so the learning rate will not decay. "
                f"Set the Trainer's max_steps, and it falls to {self._final:g} of its peak by then."
            )
        self._saved_per_epoch: dict[int, float] | None = None
        self.surplus = 0.0  # the updates that the run has over its plan, since it began in another layout
        self.fitted_at = (0, 0.0)  # a step, and the share of the fall that had passed by then
        super().__init__(optimizer, self._factor)

    def state_dict(self) -> dict[str, Any]:
        """Without what a resumed run sets anew, such as its limits and the shape."""
        own = ("_name", "_warmup_steps", "_final", "_decay_fraction", "_is_from_zero", "_plan", "_saved_per_epoch")
        state = {name: value for name, value in super().state_dict().items() if name not in own}
        return state | {"per_epoch": self._saved_per_epoch or self._plan.per_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict({name: value for name, value in state_dict.items() if name != "per_epoch"})
        self._saved_per_epoch = state_dict.get("per_epoch", {0: math.inf})  # unknown, as for a loader with no length

    def follow_resumption(self, resumption: Resumption) -> None:
        """Go on from the rate that was reached. A run that only has other limits moves to their curve instead.

        Args:
            resumption: Where the run has taken up its checkpoint. lit_loss calls this itself.
        """
        plan, saved, self._saved_per_epoch = self._plan, self._saved_per_epoch, None
        if saved is None:
            return
        is_known = plan.per_epoch[0] < math.inf
        surplus = resumption.step_at_epoch_end - plan.in_epochs(resumption.epoch + 1) if is_known else 0.0
        if is_known and saved[0] < math.inf:
            has_moved = resumption.is_inside_epoch and not resumption.is_same_layout and surplus != self.surplus
            has_changed = has_moved or saved != plan.per_epoch
        else:
            has_changed = not resumption.is_same_layout or plan.is_scheduled or self.fitted_at[0] > 0
        if not has_changed:
            return
        step, reached, base = self.last_epoch, float(self.get_last_lr()[0]), float(self.base_lrs[0])
        fits = plan.total(surplus) == plan.total(self.surplus) and reached == base * self._factor(step)
        self.surplus = surplus
        if base and self._warmup(step) and self._final < 1 and not fits:
            self.fitted_at = step, self._share_at(reached / base / self._warmup(step))

    def _factor(self, step: int) -> float:
        (start, passed), end = self.fitted_at, self._plan.total(self.surplus)
        if not passed:
            start = max(start, self._start_of_fall(end))
        share = min(max(step - start, 0) / (end - start), 1.0) if end > start else 0.0
        return self._warmup(step) * self._level_at(passed + (1 - passed) * share)

    def _warmup(self, step: int) -> float:
        return min((step + (not self._is_from_zero)) / self._warmup_steps, 1.0) if self._warmup_steps else 1.0

    def _start_of_fall(self, end: float) -> int:
        earliest = self._warmup_steps if self._is_from_zero else 0
        if self._name != "warmup_stable_decay" or end == math.inf:
            return earliest
        return max(earliest, int(end) - max(round(self._decay_fraction * end), 1))

    def _level_at(self, share: float) -> float:
        """The fraction of the peak that is left when this share of the fall has passed."""
        if self._name == "cosine":
            return (1 + self._final) / 2 + (1 - self._final) / 2 * math.cos(math.pi * share)
        return 1 - (1 - self._final) * share

    def _share_at(self, level: float) -> float:
        """The inverse of ``_level_at``."""
        if math.isclose(level, 1, rel_tol=1e-12):
            return 0.0
        fallen = min(max((1 - level) / (1 - self._final), 0.0), 1.0)
        return math.acos(1 - 2 * fallen) / math.pi if self._name == "cosine" else fallen


def check_schedule(
    name: str = "cosine",
    warmup_steps: int | None = None,
    final_fraction: float | None = None,
    decay_fraction: float | None = None,
    **others: Any,
) -> None:
    """Raise if ``WarmupSchedule`` cannot honour these arguments."""
    check_choice("The schedule's name", name, ScheduleName)
    check_whole_number("warmup_steps", warmup_steps or 0, 0)
    if final_fraction is not None and (name == "constant" or not 0 <= final_fraction <= 1):
        raise ValueError(f"final_fraction={final_fraction} must be from 0 to 1, and needs a schedule that falls.")
    if decay_fraction is not None and (name != "warmup_stable_decay" or not 0 < decay_fraction <= 1):
        raise ValueError(
            f'decay_fraction={decay_fraction} must be above 0 and at most 1, and needs name="warmup_stable_decay".'
        )
