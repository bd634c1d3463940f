"""From a microbatch of rollouts to its counts and terms."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lit_loss.functional.floats import sent_to, widest
from lit_loss.functional.policy import clipped_loss, kl_estimate
from lit_loss.functional.reductions import group_totals, reduction_count, reduction_factors
from lit_loss.functional.targets import Targets
from lit_loss.functional.terms import Count, LossTerm
from lit_loss.mixins.diffusion.prediction import has_planner
from lit_loss.mixins.grpo.options import GRPOOptions
from lit_loss.mixins.grpo.replay import Replay, padded_to_passes
from lit_loss.window.numbers import Maxima
from lit_loss.window.objective import Precomputation


def passes_of(record: Mapping[str, Any]) -> int:
    """The steps of its longest row. The network runs at least once, so that every rank has gradients to reduce."""
    return max(int(record["reveal_step"].max()) + 1, 1)


@dataclass(frozen=True, eq=False)
class StepRecord:
    """A step reads its record here, on the host, where no precision plugin has rounded the old log-probabilities."""

    record: Mapping[str, Any]
    passes: int  # the same on every rank

    def counts(self, module: GRPOOptions) -> dict[str, Count]:
        units = self._units(torch.device("cpu"))
        count = reduction_count(units, module.reduction, module.fixed_length)
        counts = {name: term.count for name, term in statistics(self.record, torch.float64).items()}
        if self._is_empty:
            return counts
        if self.record["is_warm_start"]:
            return counts | {"planner": count}
        has_kl = "reference_log_probs" in self.record
        return counts | {"policy": count, "clipped": units.scored.sum()} | ({"kl": count} if has_kl else {})

    def terms(self, module: GRPOOptions, inputs: Mapping[str, Tensor]) -> dict[str, LossTerm]:
        terms, logged = self._losses(module, inputs), statistics(self.record, module._rate_dtype())
        if self._is_empty:  # nothing is counted, but a loss of 0 must still reach the network's weights
            zero = torch.stack([term.total.sum() for term in terms.values()]).sum()
            return logged | {"passes": LossTerm(zero, 0, 0.0)}
        return terms | logged

    @property
    def _is_empty(self) -> bool:
        return bool((self.record["reveal_step"] < 0).all())

    def _losses(self, module: GRPOOptions, inputs: Mapping[str, Tensor]) -> dict[str, LossTerm]:
        record, device, dtype = self.record, module.device, module._rate_dtype()
        replay, units = Replay(module, module, record, inputs), self._units(device)
        factors = reduction_factors(units, module.reduction)
        count = reduction_count(units, module.reduction, module.fixed_length)

        def term(losses: Tensor, coefficient: float = 1.0) -> LossTerm:
            losses = losses * factors
            total = group_totals(losses, units) if module.reduction == "group_mean" else losses.sum()
            return LossTerm(total.to(dtype), count, coefficient)

        def recorded(key: str) -> Tensor:
            values = record[key][:, None] if key == "advantages" else padded_to_passes(record[key], factors.shape[1])
            return sent_to(values, device)

        if record["is_warm_start"]:
            return {"planner": term(replay.imitation(self.passes))}
        if "hidden_prompt" in record:
            log_probs = compared = widest(replay.one_pass(record["hidden_prompt"]))
        else:
            tokens, positions = widest(replay.steps(self.passes, is_forced=record["is_forced"]))
            log_probs, compared = tokens + positions, tokens
        old = recorded("old_log_probs")
        losses, is_clipped = clipped_loss(log_probs - old, recorded("advantages"), module.clip_low, module.clip_high)
        terms = {"policy": term(losses), "clipped": LossTerm(is_clipped.sum().to(dtype), units.scored.sum(), 0.0)}
        if "reference_log_probs" in record:
            reference = recorded("reference_log_probs")
            model = module.reference_model()
            if model is not None and not has_planner(model):  # use the policy's positions for both, which then cancel
                reference = reference + (log_probs - compared)
            terms["kl"] = term(kl_estimate(log_probs, old, reference), module.kl_coefficient)
        return terms

    def _units(self, device: torch.device) -> Targets:
        """What has a loss of its own: the generated tokens under the surrogate, and otherwise the steps."""
        reveal_step = self.record["reveal_step"]
        scored = reveal_step >= 0
        if "hidden_prompt" not in self.record:
            scored = torch.arange(self.passes, device="cpu") <= reveal_step.amax(1, keepdim=True)
        scored, groups = (part.to(device, non_blocking=True) for part in (scored, self.record["group_id"][:, None]))
        return Targets(scored.long(), scored, None, None, groups, None, None)


class EqualPasses(Precomputation):
    """Makes the microbatches that run side by side take equally many passes."""

    def __init__(self, records: list[Mapping[str, Any]]) -> None:
        self._records = records
        self.shared = Maxima({place: (passes_of(record),) for place, record in enumerate(records)})

    def for_each_microbatch(self, shared: Any, *, index: int, fillers: list[Any]) -> Iterator[StepRecord]:
        for place, record in enumerate([*self._records, *fillers]):
            yield StepRecord(record, *shared.get(place, (1,)))


def statistics(record: Mapping[str, Any], dtype: torch.dtype, *, is_objective: bool = False) -> dict[str, LossTerm]:
    """Terms that are only logged. With ``is_objective``, as in evaluation, they make a loss of minus the reward."""
    passes = record["reveal_step"].amax(1) + 1
    rows, total_passes = int((passes > 0).sum()), int(passes.sum())
    totals = {f"reward_{name}": values.sum() for name, values in record["rewards"].items()} | {"passes": passes.sum()}
    return {name: LossTerm(total.to(dtype), rows, 0.0) for name, total in totals.items()} | {
        "reward": LossTerm(record["reward"].sum().to(dtype), rows, -1.0 if is_objective else 0.0),
        "tokens_per_pass": LossTerm((record["reveal_step"] >= 0).sum().to(dtype), total_passes, 0.0),
    }
