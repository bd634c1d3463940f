"""Sampling by unmasking: which of the masked positions each forward pass reveals. Everything here is on the host."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_loss.functional.diffusion.planner import likeliest
from lit_loss.functional.diffusion.progress import Frontier, Pass, Progress, Proposal, Propose
from lit_loss.functional.diffusion.schedules import Schedule, rate_grid
from lit_loss.functional.floats import widest
from lit_loss.functional.keys import key_of, uniform
from lit_loss.functional.options import check_choice

SamplerName = Literal["ancestral", "confidence", "entropy", "margin", "threshold", "planner"]

_DEFAULT_THRESHOLD = 0.9
_LEVEL, _TOKEN, _REVEAL = range(3)


@dataclass(frozen=True)
class Unmasker:
    """Reveals each row's first unfinished block, in at most ``steps`` passes, or by default one token a pass.

    ``ancestral`` runs the masking process backwards, in an order that no prediction affects. ``confidence`` reveals
    the likeliest draws first (Nie et al. 2025, LLaDA). ``entropy`` starts where the prediction has the lowest entropy,
    and ``margin`` where its likeliest token is furthest ahead of the next (both as in Dream). ``threshold`` reveals
    every draw that is at least that likely, and always the likeliest (Wu et al. 2025, Fast-dLLM). ``planner`` reveals
    each position with the probability that a head gives it, or if that reaches a ``threshold``, and otherwise the
    likeliest (dUltra).
    """

    sampler: SamplerName
    schedule: Schedule
    steps: int | None = None
    threshold: float | None = None

    def __post_init__(self) -> None:
        check_choice("sampler", self.sampler, SamplerName)
        is_adaptive = self.sampler in ("threshold", "planner")
        if self.steps is not None and (self.steps < 1 or is_adaptive):
            raise ValueError(
                f'steps must be at least 1, and sampler="threshold" takes none, nor does "planner", but steps is '
                f"{self.steps} and sampler is {self.sampler!r}."
            )
        if self.threshold is not None and not (0 <= self.threshold <= 1 and is_adaptive):
            raise ValueError(
                f'threshold is a probability and goes with sampler="threshold" or "planner", but it is '
                f"{self.threshold} and sampler is {self.sampler!r}."
            )

    def advance(self, progress: Progress, propose: Propose) -> Pass:
        """Make one pass."""
        masked, keys = progress.pending, progress.keys
        frontier = Frontier(masked, progress.at_first, progress.blocks)
        eligible, rate = frontier.eligible, None
        if self.sampler == "ancestral":
            levels = _spread(self._levels(keys[eligible]), eligible, 0)
            rate = levels.amax(1, keepdim=True)
            eligible = eligible & (levels == rate)

        left = masked.sum(1, keepdim=True)
        uniforms = uniform(key_of(keys[eligible], _TOKEN, left.expand_as(keys)[eligible]))
        proposal = propose(progress.ids, frontier.rates(progress.is_block_causal, rate), eligible, uniforms)
        if self.sampler == "ancestral":
            revealed = eligible
        elif proposal.planner_logits is None:
            certainty = _spread(self._certainty(proposal), eligible, -torch.inf)
            revealed = eligible & self._chosen(certainty, frontier.left, frontier.size)
        else:
            revealed = self._planned(proposal.planner_logits, eligible, key_of(keys, _REVEAL, left))
        progress.ids = torch.where(revealed, progress.ids.masked_scatter(eligible, proposal.tokens), progress.ids)
        progress.pending = masked & ~revealed
        return Pass(progress.ids, eligible, revealed, proposal)

    def _certainty(self, proposal: Proposal) -> Tensor:
        """``[n]``, at temperature 1. The highest is revealed first."""
        if self.sampler not in ("entropy", "margin"):
            return proposal.probabilities
        probabilities = widest(proposal.logits).softmax(-1)
        if self.sampler == "entropy":
            return -torch.special.entr(probabilities).sum(-1).cpu()
        first, second = F.pad(probabilities, (0, 1)).topk(2).values.T
        return (first - second).cpu()

    def _planned(self, logits: Tensor, eligible: Tensor, keys: Tensor) -> Tensor:
        if logits[eligible].isnan().any():
            raise FloatingPointError("The planner gave logits that are NaN, so no position can be chosen.")
        drawn = eligible & (logits.double().sigmoid() >= (uniform(keys) if self.threshold is None else self.threshold))
        return torch.where(drawn.any(1, keepdim=True), drawn, likeliest(logits, eligible))

    def _levels(self, keys: Tensor) -> Tensor:
        """The rate at which the ancestral sampler reveals each position. Steps that reveal none cost no pass."""
        levels = uniform(key_of(keys, _LEVEL))
        if self.steps is None:
            return levels
        grid = rate_grid(self.schedule, self.steps)
        return grid[torch.searchsorted(grid[:-1], levels)]

    def _chosen(self, certainty: Tensor, left: Tensor, size: Tensor) -> Tensor:
        places = certainty.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
        if self.sampler == "threshold":
            return (places == 0) | (certainty >= (_DEFAULT_THRESHOLD if self.threshold is None else self.threshold))
        done, size = size - left, size.clamp(min=1)
        steps = size if self.steps is None else size.clamp(max=self.steps)
        return (done + places) * steps // size == done * steps // size  # equal shares of the block, as near as may be


def _spread(values: Tensor, positions: Tensor, elsewhere: float) -> Tensor:
    return torch.full_like(positions, elsewhere, dtype=torch.float64).masked_scatter(positions, values.double())
