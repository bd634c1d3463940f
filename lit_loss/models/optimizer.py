"""The optimizer of the shipped models."""

import math
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.rank_zero import rank_zero_warn
from lightning.pytorch.utilities.types import OptimizerLRScheduler

from lit_loss.loops.plan import Plan, Resumption, plan_of

_MIDDLE, _AMPLITUDE = 0.55, 0.45  # of the cosine, which so falls from 1 to a tenth


class OptimizedModule(LightningModule):
    """Gives the shipped modules their optimizer and its schedule."""

    learning_rate: float
    weight_decay: float
    warmup_steps: int

    def __init__(self) -> None:
        super().__init__()

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return adamw_with_cosine(self, self.learning_rate, self.weight_decay, self.warmup_steps)


def adamw_with_cosine(
    module: LightningModule, learning_rate: float, weight_decay: float, warmup_steps: int
) -> OptimizerLRScheduler:
    """AdamW that decays matrices only. Its rate warms up, then falls to a tenth by the run's last update."""
    # By module rather than by shape, because ZeRO-3 may have emptied the parameters already.
    matrices = {id(m.weight) for m in module.modules() if isinstance(m, torch.nn.Linear | torch.nn.Embedding)}
    trained = [p for p in module.parameters() if p.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in trained if id(p) in matrices]},
        {"params": [p for p in trained if id(p) not in matrices], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]  # DeepSpeed drops empty ones behind the scheduler's back
    optimizer = torch.optim.AdamW(groups, lr=learning_rate, betas=(0.9, 0.95), weight_decay=weight_decay)
    plan = plan_of(module.trainer)
    if plan.total() == math.inf:
        rank_zero_warn(
            "The number of updates in this run is not known, so the learning rate will not decay. "
            "Set the Trainer's max_steps, and it falls to a tenth by then."
        )
    scheduler = WarmupThenCosine(optimizer, warmup_steps, plan)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class WarmupThenCosine(torch.optim.lr_scheduler.LambdaLR):
    """After a resume that changes the number of updates, the rest of the cosine is fitted to those that are left."""

    def __init__(self, optimizer: torch.optim.Optimizer, warmup_steps: int, plan: Plan) -> None:
        self._warmup_steps, self._plan = warmup_steps, plan
        self._saved_per_epoch: dict[int, float] | None = None
        self.surplus = 0.0  # the updates that the run has over its plan, since it began in another layout
        self.fitted_at = (0, 0.0)  # a step, and the share of the cosine that had passed by then
        super().__init__(optimizer, self._factor)

    def state_dict(self) -> dict[str, Any]:
        """Without what a resumed run sets anew, such as its limits."""
        own = ("_warmup_steps", "_plan", "_saved_per_epoch")
        state = {name: value for name, value in super().state_dict().items() if name not in own}
        return state | {"per_epoch": self._saved_per_epoch or self._plan.per_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict({name: value for name, value in state_dict.items() if name != "per_epoch"})
        self._saved_per_epoch = state_dict.get("per_epoch", {0: math.inf})  # unknown, as for a loader with no length

    def follow_resumption(self, resumption: Resumption) -> None:
        """Go on from the rate that was reached. A run that only has other limits moves to their curve instead."""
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
        if base and not fits:
            cosine = (reached / base / self._warmup(step) - _MIDDLE) / _AMPLITUDE
            self.fitted_at = step, math.acos(min(max(cosine, -1.0), 1.0)) / math.pi

    def _warmup(self, step: int) -> float:
        return min((step + 1) / max(self._warmup_steps, 1), 1.0)

    def _factor(self, step: int) -> float:
        (start, passed), end = self.fitted_at, self._plan.total(self.surplus)
        share = min((step - start) / (end - start), 1.0) if end > start else 0.0
        return self._warmup(step) * (_MIDDLE + _AMPLITUDE * math.cos(math.pi * (passed + (1 - passed) * share)))
