"""Sampling by unmasking: which of the masked positions each forward pass reveals. Everything here is on the host."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from lit_loss.functional.diffusion.noise import CLEAN_RATE
from lit_loss.functional.diffusion.schedules import Schedule, rate_grid
from lit_loss.functional.keys import key_of, uniform

SamplerName = Literal["ancestral", "confidence", "threshold"]
# From the ids, the masking rates, the n positions to draw and n uniform numbers, to n tokens and their probabilities.
Propose = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]

_DEFAULT_THRESHOLD = 0.9
_LEVEL, _TOKEN = range(2)


@dataclass(frozen=True)
class Unmasker:
    """Reveals each row's first unfinished block, in at most ``steps`` passes, or by default one token a pass.

    ``ancestral`` runs the masking process backwards, in an order that no prediction affects. ``confidence`` reveals
    the likeliest draws first (Nie et al. 2025, LLaDA). ``threshold`` reveals every draw that is at least that likely,
    and always the likeliest (Wu et al. 2025, Fast-dLLM).
    """

    sampler: SamplerName
    schedule: Schedule
    steps: int | None = None
    threshold: float | None = None

    def __post_init__(self) -> None:
        if self.sampler not in get_args(SamplerName):
            raise ValueError(f"sampler must be one of {get_args(SamplerName)}, but is {self.sampler!r}.")
        if self.steps is not None and (self.steps < 1 or self.sampler == "threshold"):
            raise ValueError(
                f'steps must be at least 1, and sampler="threshold" takes none, but steps is {self.steps} and sampler '
                f"is {self.sampler!r}."
            )
        if self.threshold is not None and not (0 <= self.threshold <= 1 and self.sampler == "threshold"):
            raise ValueError(
                f'threshold is a probability and goes with sampler="threshold", but it is {self.threshold} and sampler '
                f"is {self.sampler!r}."
            )

    def run(
        self, propose: Propose, ids: Tensor, masked: Tensor, blocks: Tensor, keys: Tensor, *, is_block_causal: bool
    ) -> Iterator[Tensor]:
        """The ids after each pass. Every tensor is ``[rows, length]``, and ``keys`` names each position's noise.

        Rows advance on their own, so each gets what it would get alone.
        """
        at_first = masked
        levels = self._levels(keys)
        while masked.any():
            in_block = blocks == blocks.masked_fill(~masked, blocks.max()).amin(1, keepdim=True)
            eligible = masked & in_block
            left, size = (part.sum(1, keepdim=True) for part in (eligible, at_first & in_block))
            rate = left.double() / size.clamp(min=1)
            if self.sampler == "ancestral":
                rate = (levels * eligible).amax(1, keepdim=True)
                eligible = eligible & (levels == rate)
            if is_block_causal:
                rates = rate * in_block
            else:  # the network also sees the later blocks, which are masked whole
                later = (masked & ~in_block).sum(1, keepdim=True)
                rates = ((rate * size + later) / at_first.sum(1, keepdim=True).clamp(min=1)).expand_as(ids)

            uniforms = uniform(key_of(keys, _TOKEN, masked.sum(1, keepdim=True)))
            tokens, probabilities = propose(ids, rates.clamp(min=CLEAN_RATE), eligible, uniforms[eligible])
            confidence = torch.full_like(levels, -1).masked_scatter(eligible, probabilities.double())
            revealed = eligible & self._chosen(confidence, left, size)
            ids = torch.where(revealed, ids.masked_scatter(eligible, tokens), ids)
            masked = masked & ~revealed
            yield ids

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
