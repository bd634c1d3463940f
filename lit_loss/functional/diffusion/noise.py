"""From a clean batch to its noise, on the host."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_loss.functional.diffusion.blocks import logit_columns
from lit_loss.functional.diffusion.bound import Draw, Estimator, Levels
from lit_loss.functional.diffusion.strata import evaluation_draw
from lit_loss.functional.diffusion.units import find_units
from lit_loss.functional.floats import sent_to
from lit_loss.functional.targets import Targets

# What a network is told where nothing is masked: above 0, so that it may take the logarithm.
CLEAN_RATE = torch.finfo(torch.float32).tiny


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

    def within(self, start: int, width: int) -> "Noise":
        """The same masks, listing only the positions that these columns of the network's output predict."""
        is_inside = (self.logit_columns >= start) & (self.logit_columns < start + width)
        listed = self.rows, self.columns, self.logit_columns, self.weights, self.document_keys
        return Noise(self.masked, self.rates, *(part[is_inside] for part in listed))

    def to(self, device: torch.device, rate_dtype: torch.dtype) -> "Noise":
        """A copy on the device, made without waiting for it."""
        weights = sent_to(self.weights, device)
        parts = self.masked, self.rates.to(rate_dtype), self.rows, self.columns, self.logit_columns, weights
        return Noise(*(part.to(device, non_blocking=True) for part in (*parts, self.document_keys)))


class NoiseSource:
    """Draws the noise of one batch on the host."""

    def __init__(self, batch: Mapping[str, Any], targets: Targets, block_size: int | None, shift_logits: bool) -> None:
        self.units = find_units(batch, targets, block_size)
        self._scored = targets.scored
        self._logit_columns = logit_columns(targets, block_size, shift_logits)

    def for_training(self, estimator: Estimator, seeds: Tensor, uniforms: Tensor) -> Noise:
        """The draw that the units' share of ``window_strata`` stands for."""
        return self._place(estimator.draw(Levels(self.units.lengths, seeds), uniforms))

    def for_evaluation(self, seed: int, draws: int) -> Iterator[Noise]:
        """Draws whose mean estimates the bound."""
        return (self.evaluation_draw(seed, index, draws) for index in range(draws))

    def evaluation_draw(self, seed: int, index: int, draws: int) -> Noise:
        return self._place(evaluation_draw(self.units.keys, self.units.lengths, seed=seed, index=index, draws=draws))

    def places_of(self, noise: Noise) -> Tensor:
        """``[m]``: the place of each masked position among the batch's targets."""
        return noise.masked[self._scored].nonzero()[:, 0]

    def _place(self, draw: Draw) -> Noise:
        masked = torch.zeros_like(self._scored).masked_scatter(self._scored, draw.masked)
        rows, columns = masked.nonzero(as_tuple=True)
        units = self.units.of_position[masked]
        rates = F.pad(draw.rates, (0, 1)).clamp(min=CLEAN_RATE)[self.units.of_position]
        weights, document_keys = draw.weights[units], self.units.document_keys[units]
        return Noise(masked, rates, rows, columns, self._logit_columns[masked], weights, document_keys)
