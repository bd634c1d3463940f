"""From a clean batch to its noise, on the host."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_loss.functional.diffusion.blocks import logit_columns
from lit_loss.functional.diffusion.bound import Draw
from lit_loss.functional.diffusion.strata import evaluation_draw
from lit_loss.functional.diffusion.units import find_units, kept_of
from lit_loss.functional.documents import document_offsets
from lit_loss.functional.floats import sent_to
from lit_loss.functional.targets import Targets

# What a network is told where nothing is masked: above 0, so that it may take the logarithm.
CLEAN_RATE = torch.finfo(torch.float32).tiny
UNCHANGED = -1


def highest_rate(dtype: torch.dtype) -> float:
    """What a network is told in place of 1, so that it may take the logarithm of 1 - rate, as MDLM's does."""
    return 1 - torch.finfo(dtype).eps / 2


@dataclass(frozen=True, eq=False)
class Noise:
    """One draw for a batch. Its m masked positions are listed, so that a device never has to search for them."""

    masked: Tensor  # [rows, length]
    rates: Tensor  # [rows, length]
    rows: Tensor  # [m]
    columns: Tensor  # [m]
    logit_columns: Tensor  # [m]
    weights: Tensor  # [m]
    document_keys: Tensor  # [m]
    replacements: Tensor | None = None  # [rows, length]: other ids for the network to see, or UNCHANGED

    def within(self, start: int, width: int) -> "Noise":
        """The same masks, listing only the positions that these columns of the network's output predict."""
        is_inside = (self.logit_columns >= start) & (self.logit_columns < start + width)
        listed = self.rows, self.columns, self.logit_columns, self.weights, self.document_keys
        replacements = [] if self.replacements is None else [self.replacements]
        return Noise(self.masked, self.rates, *(part[is_inside] for part in listed), *replacements)

    def to(self, device: torch.device, rate_dtype: torch.dtype) -> "Noise":
        """A copy on the device, made without waiting for it."""
        weights = sent_to(self.weights, device)
        rates = self.rates.to(rate_dtype).clamp(max=highest_rate(rate_dtype))
        parts = self.masked, rates, self.rows, self.columns, self.logit_columns, weights
        replacements = [] if self.replacements is None else [self.replacements]
        return Noise(*(part.to(device, non_blocking=True) for part in (*parts, self.document_keys, *replacements)))


class NoiseSource:
    """Draws the noise of one batch on the host."""

    def __init__(self, batch: Mapping[str, Any], targets: Targets, block_size: int | None, shift_logits: bool) -> None:
        self.units = find_units(batch, targets, block_size)
        self.scored, self.kept, self._documents = targets.scored, kept_of(targets), targets.documents
        self._logit_columns = logit_columns(targets, block_size, shift_logits)

    @cached_property
    def offsets(self) -> Tensor:
        return document_offsets(self.kept, self._documents)

    def for_evaluation(self, seed: int, draws: int) -> Iterator[Noise]:
        """Draws whose mean estimates the bound."""
        return (self.evaluation_draw(seed, index, draws) for index in range(draws))

    def evaluation_draw(self, seed: int, index: int, draws: int) -> Noise:
        return self.place(evaluation_draw(self.units.keys, self.units.lengths, seed=seed, index=index, draws=draws))

    def places_of(self, noise: Noise) -> Tensor:
        """``[m]``: the place of each masked position among the batch's targets."""
        return noise.masked[self.scored].nonzero()[:, 0]

    def place(self, draw: Draw) -> Noise:
        masked = torch.zeros_like(self.scored).masked_scatter(self.scored, draw.masked)
        rows, columns = masked.nonzero(as_tuple=True)
        units = self.units.of_position[masked]
        weights, document_keys = draw.weights[units], self.units.document_keys[units]
        return Noise(masked, self.rates_of(draw), rows, columns, self._logit_columns[masked], weights, document_keys)

    def rates_of(self, draw: Draw) -> Tensor:
        return self.at_positions(draw.rates).clamp(min=CLEAN_RATE)

    def at_positions(self, of_units: Tensor) -> Tensor:
        """``[rows, length]`` from ``[n]``, with 0 where there is no unit."""
        return F.pad(of_units, (0, 1))[self.units.of_position]
