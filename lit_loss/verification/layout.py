"""The trials that run in the user's layout."""

import math
from dataclasses import dataclass, replace

import torch.distributed as dist

from lit_loss.verification.rows import Pooled, pool
from lit_loss.verification.subject import Builder
from lit_loss.verification.trial import Outcome, Trial, gathered, run_trial
from lit_loss.verification.weights import norm

FULL, SHORT, CLIPPED = "full window", "short window", "clipped window"

_STEP_SHARE = (0.3, 30.0)  # of the weights' norm: large, so that rounding the weights hides nothing, even in bfloat16
_ATTEMPTS, _MOST_GROWTH = 3, 1000


@dataclass
class RankResult:
    trial: Trial
    outcome: Outcome  # only the first rank's has weights
    update_norms: list[float]


def run_layout(build: Builder, seed: int) -> dict[str, RankResult]:
    """On every rank."""
    trial = Trial(seed)
    for attempts_left in reversed(range(_ATTEMPTS)):
        full = run_trial(build, trial)
        step = gathered(norm(full.update))[0]
        share = step / (norm({name: full.start[name] for name in full.update}) or 1.0)
        if not attempts_left or not math.isfinite(share) or _STEP_SHARE[0] <= share <= _STEP_SHARE[1]:
            break
        trial = replace(trial, learning_rate=trial.learning_rate / (share or 1 / _MOST_GROWTH))

    trials = {SHORT: replace(trial, is_short=True)}
    if full.clipping and 0 < step < math.inf:  # at half the gradient's size, so that it is active
        largest = gathered(max(change.abs().max().item() for change in full.update.values() if change.numel()))[0]
        trials[CLIPPED] = replace(trial, clip=(step if full.clipping == "norm" else largest) / trial.learning_rate / 2)
    results = {FULL: _result(trial, full)}
    return results | {name: _result(trial, run_trial(build, trial)) for name, trial in trials.items()}


def _result(trial: Trial, outcome: Outcome) -> RankResult:
    is_first = not dist.is_initialized() or dist.get_rank() == 0
    norms = [norm({name: change}) for name, change in outcome.update.items()]
    return RankResult(trial, outcome if is_first else replace(outcome, start={}, update={}), norms)


class LayoutResult:
    """One trial, over all ranks."""

    def __init__(self, by_rank: list[RankResult]) -> None:
        self.trial, self.first = by_rank[0].trial, by_rank[0].outcome
        self.update_norms = [result.update_norms for result in by_rank]
        self.validations = [result.outcome.validation for result in by_rank]
        rows = {result.outcome.data_rank: result.outcome.rows for result in reversed(by_rank)}  # of one replica each
        self.ranks = len(rows)
        self.lead: dict[tuple[str, int], Pooled] = {}  # the window at rate 0
        self.window: dict[tuple[str, int], Pooled] = {}
        self.validation: dict[tuple[str, int], Pooled] = {}
        for key in self.first.rows:
            shards = [rows[rank][key] for rank in sorted(rows)]
            if key[0] == "val":
                self.validation[key] = pool(shards)[0]
            elif self.trial.is_short:
                self.lead[key], self.window[key] = pool(shards, head=self.first.accumulation)
            else:
                self.window[key] = pool(shards)[0]
