"""The trials that run in the user's layout."""

import math
from dataclasses import dataclass, replace
from itertools import chain

import torch.distributed as dist

from lit_loss.verification.rows import Microbatch, Pooled, pool
from lit_loss.verification.subject import Builder
from lit_loss.verification.trial import Outcome, Trial, gathered, run_trial
from lit_loss.verification.weights import norm

FULL, SHORT, CLIPPED = "full window", "short window", "clipped window"

_STEP_SHARE = (0.3, 30.0)  # of the weights' norm: large, so that rounding the weights hides nothing, even in bfloat16
_ATTEMPTS, _MAX_RATE_GROWTH = 3, 1000


@dataclass
class RankResult:
    trial: Trial
    outcome: Outcome  # only the first rank's has weights
    update_norms: list[float]


def run_layout(build: Builder, seed: int) -> dict[str, RankResult]:
    """Run each trial in the user's layout. Every rank must call this."""
    trial, full = _with_large_step(build, Trial(seed))
    short = replace(trial, is_short=True)
    results = {FULL: _result(trial, full), SHORT: _result(short, run_trial(build, short))}
    largest = max([0, *(change.abs().max().item() for change in full.update.values() if change.numel())])
    clipping, sizes = gathered((full.clipping, {"norm": norm(full.update), "value": largest}))[0]
    if clipping and 0 < sizes["norm"] < math.inf:
        limit = sizes[clipping] / trial.learning_rate / 2 if clipping in sizes else None  # so that it is active
        results[CLIPPED] = _result(*_with_large_step(build, replace(trial, clips=True, clip_limit=limit)))
    return results


def _with_large_step(build: Builder, trial: Trial) -> tuple[Trial, Outcome]:
    for attempts_left in reversed(range(_ATTEMPTS)):
        outcome = run_trial(build, trial)
        share = gathered(norm(outcome.update) / (norm({name: outcome.start[name] for name in outcome.update}) or 1))[0]
        if not attempts_left or not math.isfinite(share) or _STEP_SHARE[0] <= share <= _STEP_SHARE[1]:
            break
        trial = replace(trial, learning_rate=trial.learning_rate / (share or 1 / _MAX_RATE_GROWTH))
    return trial, outcome


def _result(trial: Trial, outcome: Outcome) -> RankResult:
    is_first = not dist.is_initialized() or dist.get_rank() == 0
    norms = [norm({name: change}) for name, change in outcome.update.items()]
    return RankResult(trial, outcome if is_first else replace(outcome, start={}, update={}, features=None), norms)


def _in_data_order(pooled: Pooled, shards: list[list[Microbatch]]) -> Pooled:
    """As if the rows were dealt to the ranks in turn, as samplers do. A loss over groups of rows depends on it."""
    places = {id(row): (i, rank) for rank, shard in enumerate(shards) for i, row in enumerate(chain(*shard))}
    return replace(pooled, distinct=sorted(pooled.distinct, key=lambda row: places[id(row)]))


class LayoutResult:
    """One trial, over all ranks."""

    def __init__(self, by_rank: list[RankResult]) -> None:
        self.trial, self.first = by_rank[0].trial, by_rank[0].outcome
        self.update_norms = [result.update_norms for result in by_rank]
        self.validations = [result.outcome.validation for result in by_rank]
        rows = {result.outcome.data_rank: result.outcome.rows for result in reversed(by_rank)}  # of one replica each
        self.ranks = len(rows)
        self.split = self.first.accumulation, self.ranks  # K and W
        self.warm_up: dict[tuple[str, int], Pooled] = {}  # the full window before a short one, at rate 0
        self.window: dict[tuple[str, int], Pooled] = {}
        self.validation: dict[tuple[str, int], Pooled] = {}
        for key in self.first.rows:
            shards = [rows[rank][key] for rank in sorted(rows)]
            if key[0] == "val":
                self.validation[key] = _in_data_order(pool(shards)[0], shards)
            elif self.trial.is_short:
                self.warm_up[key], self.window[key] = pool(shards, head=self.first.accumulation)
            else:
                self.window[key] = pool(shards)[0]
