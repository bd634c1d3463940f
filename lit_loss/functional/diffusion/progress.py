"""How far each row of a sample has come. Everything here is on the host."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from lit_loss.functional.diffusion.noise import CLEAN_RATE


class Proposal(NamedTuple):
    """A token for each of n positions."""

    tokens: Tensor
    probabilities: Tensor  # at temperature 1
    log_probs: Tensor  # as they were drawn
    planner_logits: Tensor | None  # [rows, length], for the planner's sampler alone
    logits: Tensor  # [n, real columns] on the device, without the mask's column


# From the ids, the masking rates, the n positions to draw and n uniform numbers.
Propose = Callable[[Tensor, Tensor, Tensor, Tensor], Proposal]


class Pass(NamedTuple):
    ids: Tensor  # afterwards
    eligible: Tensor
    revealed: Tensor
    proposal: Proposal  # for the eligible positions


@dataclass(eq=False)
class Progress:
    """Each tensor is ``[rows, length]``. Rows advance on their own, so each gets what it would get alone."""

    ids: Tensor
    pending: Tensor  # the positions whose tokens are not final yet
    at_first: Tensor  # the positions that were masked at the start
    blocks: Tensor
    keys: Tensor  # these name each position's noise
    is_block_causal: bool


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
