"""The forward passes of ``log_likelihood``: one for each draw, unless the draws only repeat each other's masks."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from lit_loss.functional.diffusion.noise import Noise, NoiseSource
from lit_loss.functional.diffusion.strata import draws_to_enumerate, stratum_of, subset_counts

_LONGEST_EXACT = 16
# Near both ends, where a network that bins the rate must differ too, and not symmetric, as t · (1 - t) is.
_TRIAL_RATES = (0.001, 0.9995)


def enumerating_draws(source: NoiseSource) -> int:
    """What ``draws="exact"`` stands for."""
    longest = _longest_unit(source)
    if longest > _LONGEST_EXACT:
        raise ValueError(
            f"draws=\"exact\" tries every subset of a document's or block's targets, so it takes at most "
            f"{_LONGEST_EXACT}, but one has {longest}. Give a number of draws, and read the standard error."
        )
    return draws_to_enumerate(longest)


def scored_draws(
    source: NoiseSource, run: Callable[[Noise], Tensor], *, seed: int, draws: int
) -> Iterator[tuple[Noise, Tensor]]:
    """Each draw, with the losses at its masked positions. ``run`` makes a forward pass to find such losses.

    Once every unit is enumerated, further draws repeat its masks at other rates. If the network ignores the rate, each
    mask is therefore run once and looked up afterwards. The losses are the same, so no row depends on its batch mates.
    """
    needed = draws_to_enumerate(_longest_unit(source))
    known = _losses_by_mask(source, run, seed, draws) if draws >= max(needed, 3) else None
    subsets = subset_counts(source.units.lengths).repeat_interleave(source.units.lengths)
    for index, noise in enumerate(source.for_evaluation(seed, draws)):
        if known is None:
            yield noise, run(noise)
        else:
            places = source.places_of(noise)
            masks = stratum_of(index, draws) % subsets[places]
            yield noise, known[masks.to(known.device), places.to(known.device)]


def _losses_by_mask(source: NoiseSource, run: Callable[[Noise], Tensor], seed: int, draws: int) -> Tensor | None:
    """``[masks, targets]``: the losses under each unit's subsets in turn. None if they depend on the masking rate."""
    units, first = source.units, source.evaluation_draw(seed, 0, draws)
    in_unit = units.of_position < len(units.lengths)
    low, high = (run(replace(first, rates=first.rates.masked_fill(in_unit, rate))) for rate in _TRIAL_RATES)
    if not torch.equal(low, high):
        return None
    known = low.new_zeros(draws_to_enumerate(_longest_unit(source)) // 2, int(units.lengths.sum()))
    for stratum in range(len(known)):
        noise = source.evaluation_draw(seed, 2 * stratum, draws)
        known[stratum, source.places_of(noise).to(known.device)] = run(noise) if stratum else low
    return known


def _longest_unit(source: NoiseSource) -> int:
    return max([0, *source.units.lengths.tolist()])
