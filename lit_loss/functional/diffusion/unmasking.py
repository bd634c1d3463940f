"""Sampling by unmasking: which of the masked positions each forward pass reveals. Everything here is on the host."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from lit_loss.functional.diffusion.noise import CLEAN_RATE
from lit_loss.functional.diffusion.planner import likeliest
from lit_loss.functional.diffusion.schedules import Schedule, rate_grid
from lit_loss.functional.keys import key_of, uniform
from lit_loss.functional.options import check_choice

SamplerName = Literal["ancestral", "confidence", "threshold", "planner"]

_DEFAULT_THRESHOLD = 0.9
_LEVEL, _TOKEN, _REVEAL = range(3)


class Proposal(NamedTuple):
    """A token for each of n positions."""

    tokens: Tensor
    probabilities: Tensor  # at temperature 1
    log_probs: Tensor  # as they were drawn
    planner_logits: Tensor | None  # [rows, length], for the planner's sampler alone


# From the ids, the masking rates, the n positions to draw and n uniform numbers.
Propose = Callable[[Tensor, Tensor, Tensor, Tensor], Proposal]


class Pass(NamedTuple):
    ids: Tensor  # afterwards
    eligible: Tensor
    revealed: Tensor
    proposal: Proposal  # for the eligible positions


class Frontier:
    """Each row's first unfinished block, from what is masked now and what was at first."""

    def __init__(self, masked: Tensor, at_first: Tensor, blocks: Tensor) -> None:
        self._masked, self._at_first = masked, at_first
        self._in_block = blocks == blocks.masked_fill(~masked, blocks.max()).amin(1, keepdim=True)
        self.eligible = masked & self._in_block
        self.left, self.size = (part.sum(1, keepdim=True) for part in (self.eligible, at_first & self._in_block))

    def rates(self, is_block_causal: bool, rate: Tensor | None = None) -> Tensor:
        """What the network is told, where the block has this ``[rows, 1]`` rate: by default, its share of masks."""
        rate = self.left.double() / self.size.clamp(min=1) if rate is None else rate
        if is_block_causal:
            return (rate * self._in_block).clamp(min=CLEAN_RATE)
        later = (self._masked & ~self._in_block).sum(1, keepdim=True)  # it also sees these, which are masked whole
        overall = (rate * self.size + later) / self._at_first.sum(1, keepdim=True).clamp(min=1)
        return overall.clamp(min=CLEAN_RATE).expand_as(self._masked)


@dataclass(frozen=True)
class Unmasker:
    """Reveals each row's first unfinished block, in at most ``steps`` passes, or by default one token a pass.

    ``ancestral`` runs the masking process backwards, in an order that no prediction affects. ``confidence`` reveals
    the likeliest draws first (Nie et al. 2025, LLaDA). ``threshold`` reveals every draw that is at least that likely,
    and always the likeliest (Wu et al. 2025, Fast-dLLM). ``planner`` reveals each position with the probability that
    a head gives it, or if that reaches a ``threshold``, and otherwise the likeliest (dUltra).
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

    def run(
        self, propose: Propose, ids: Tensor, masked: Tensor, blocks: Tensor, keys: Tensor, *, is_block_causal: bool
    ) -> Iterator[Pass]:
        """Each pass. Every tensor is ``[rows, length]``, and ``keys`` names each position's noise.

        Rows advance on their own, so each gets what it would get alone.
        """
        at_first = masked
        levels = self._levels(keys)
        while masked.any():
            frontier = Frontier(masked, at_first, blocks)
            eligible, rate = frontier.eligible, None
            if self.sampler == "ancestral":
                rate = (levels * eligible).amax(1, keepdim=True)
                eligible = eligible & (levels == rate)

            left = masked.sum(1, keepdim=True)
            uniforms = uniform(key_of(keys[eligible], _TOKEN, left.expand_as(keys)[eligible]))
            proposal = propose(ids, frontier.rates(is_block_causal, rate), eligible, uniforms)
            if proposal.planner_logits is None:
                confidence = torch.full_like(levels, -1).masked_scatter(eligible, proposal.probabilities.double())
                revealed = eligible & self._chosen(confidence, frontier.left, frontier.size)
            else:
                revealed = self._planned(proposal.planner_logits, eligible, key_of(keys, _REVEAL, left))
            ids = torch.where(revealed, ids.masked_scatter(eligible, proposal.tokens), ids)
            masked = masked & ~revealed
            yield Pass(ids, eligible, revealed, proposal)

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

    def _chosen(self, confidence: Tensor, left: Tensor, size: Tensor) -> Tensor:
        if self.sampler == "ancestral":
            return confidence >= 0
        places = confidence.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
        if self.sampler == "threshold":
            return (places == 0) | (confidence >= (_DEFAULT_THRESHOLD if self.threshold is None else self.threshold))
        done, size = size - left, size.clamp(min=1)
        steps = size if self.steps is None else size.clamp(max=self.steps)
        return (done + places) * steps // size == done * steps // size  # equal shares of the block, as near as may be
