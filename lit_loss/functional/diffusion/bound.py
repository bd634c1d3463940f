"""The bound of masked diffusion, and the draws that estimate it without bias.

A *unit* is a document, or one block of it. It has L positions that may be masked, and ``loss(M)`` is the sum of the
cross-entropies at M when the set M is masked. With a masking rate m(t) that rises from 0 to 1::

    NELBO = ∫ (m'(t) / m(t)) · E[loss(M)] dt     each position in M with probability m(t)         the time form
          = E[(L / k) · loss(M)]                 k uniform on 1..L, M a uniform subset of size k   the count form

Each position gets a uniform *level*, and is masked at every rate from that level on. So the k lowest levels are a
uniform subset, and the k-th lowest is the Beta(k, L - k + 1) rate that a time-conditioned network must be given for the
two forms to agree. Discrete time weighs the step from s to t, one of T, by T · (m(t) - m(s)) / m(t).

Sources: Sahoo et al. 2024 (MDLM), Shi et al. 2024 (MD4), Nie et al. 2025 (LLaDA).
"""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from lit_loss.functional.diffusion.schedules import Schedule, rate_grid, rates_and_slopes
from lit_loss.functional.keys import key_of, uniform

EstimatorName = Literal["count", "time", "discrete"]


@dataclass(frozen=True, eq=False)
class Draw:
    """One mask for each of n units, which hold E positions in all. Σ weight · loss(M) estimates their NELBO."""

    masked: Tensor  # [E], unit after unit
    weights: Tensor  # [n]
    rates: Tensor  # [n]


class Levels:
    """The levels of units with these ``[n]`` lengths, each at least 1, drawn from ``[n]`` seeds."""

    def __init__(self, lengths: Tensor, seeds: Tensor) -> None:
        self.lengths = lengths
        self.units = torch.repeat_interleave(lengths)
        self._starts = lengths.cumsum(0) - lengths
        self.places = torch.arange(len(self.units), device=lengths.device) - self._starts[self.units]
        self.values = uniform(key_of(seeds[self.units], self.places))

    def lowest(self, k: Tensor) -> tuple[Tensor, Tensor]:
        """``[E]``, whether a position is among its unit's k lowest; and ``[n]``, the k-th lowest level."""
        order = self.values.argsort(stable=True)
        order = order[self.units[order].argsort(stable=True)]
        is_low = torch.empty_like(order, dtype=torch.bool).scatter(0, order, self.places < k[self.units])
        return is_low, self.values[order[self._starts + k - 1]]


@dataclass(frozen=True)
class Estimator:
    """Turns each unit's uniform number into a draw. The last two fields give up the bound for another objective."""

    name: EstimatorName
    schedule: Schedule
    time_steps: int | None = None
    rate_range: tuple[float, float] = (0.0, 1.0)
    has_flat_weights: bool = False

    def draw(self, levels: Levels, uniforms: Tensor) -> Draw:
        lowest, highest = self.rate_range
        if self.name == "count":
            draw = count_draw(levels, lowest + (highest - lowest) * uniforms)
        else:
            rates, slopes = self._rates_and_slopes(uniforms)
            rates = lowest + (highest - lowest) * rates
            draw = Draw(levels.values <= rates[levels.units], slopes / rates, rates)
        return replace(draw, weights=torch.ones_like(draw.weights)) if self.has_flat_weights else draw

    def _rates_and_slopes(self, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        if self.time_steps is None:
            return rates_and_slopes(self.schedule, uniforms)
        grid, step = rate_grid(self.schedule, self.time_steps), _one_of(self.time_steps, uniforms)
        return grid[step], self.time_steps * (grid[step] - grid[step - 1])


def count_draw(levels: Levels, uniforms: Tensor) -> Draw:
    """The count form. It needs no smallest time, and its mask is never empty."""
    k = _one_of(levels.lengths, uniforms)
    masked, rates = levels.lowest(k)
    return Draw(masked, levels.lengths.double() / k, rates)


def subset_draw(levels: Levels, subsets: Tensor) -> Draw:
    """Masks the positions that the bits of ``[n]`` subsets name. Summed over 1..2^L - 1, the draws give the NELBO."""
    masked = (subsets[levels.units] >> levels.places.clamp(max=63)) & 1
    k = torch.zeros_like(subsets).index_add(0, levels.units, masked)
    size, length = k.double(), levels.lengths.double()
    # The count form gives a subset probability 1 / (L · C(L, k)) and weight L / k.
    subsets_of_size = ((length + 1).lgamma() - (size + 1).lgamma() - (length - size + 1).lgamma()).exp().round()
    return Draw(masked.bool(), 1 / (size * subsets_of_size), levels.lowest(k)[1])


def _one_of(number: Tensor | int, uniforms: Tensor) -> Tensor:
    """Uniform on 1..number. Rounding instead of the floor would favour some values."""
    return ((uniforms * number).long() + 1).clamp(max=number)  # a stratum's upper end can round to 1
