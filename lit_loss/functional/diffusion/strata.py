"""Stratification: spreading the draws evenly over the masking rates, while each stays uniform.

Training spreads them over a window's units. Evaluation spreads them over one unit's draws, so that a sequence's value
never depends on its batch mates, and takes two in each stratum, so that their difference gives a standard error.
"""

import numpy as np
import torch
from torch import Tensor

from lit_loss.functional.diffusion.bound import Draw, Levels, count_draw, subset_draw
from lit_loss.functional.keys import key_of, uniform

_TRAINING, _EVALUATION, _STRATUM, _JITTER, _LEVELS = range(5)
_LONGEST_ENUMERATED = 60  # its subsets must fit an int64
_HASHED_AT_ONCE = 2**15  # so that a hash's many passes stay in the cache


def window_strata(keys: Tensor, tiebreaks: Tensor, *, seed: int, step: int) -> tuple[Tensor, Tensor]:
    """For each of a window's ``[n]`` units, the seed of its levels and a uniform number, one in each of n strata.

    The order of the units does not matter. Those that share a key are told apart by their occurrence, counted in the
    order of ``tiebreaks``. This is for the host, where NumPy sorts several times faster than torch.
    """
    keys = keys.cpu().contiguous()
    occurrences = torch.from_numpy(_occurrences(keys.numpy(), tiebreaks.cpu().numpy()))
    seeds, lots, jitters = torch.empty_like(keys), torch.empty_like(keys), torch.empty_like(keys, dtype=torch.float64)
    for start in range(0, len(keys), _HASHED_AT_ONCE):
        part = slice(start, start + _HASHED_AT_ONCE)
        names = key_of(_TRAINING, seed, step, keys[part], occurrences[part])
        seeds[part], lots[part] = key_of(names, _LEVELS), key_of(names, _STRATUM)
        jitters[part] = uniform(key_of(names, _JITTER))
    strata = np.empty(len(keys))
    strata[lots.numpy().argsort()] = np.arange(len(keys))
    return seeds, jitters.add_(torch.from_numpy(strata)).div_(len(keys))


def _occurrences(keys: np.ndarray, tiebreaks: np.ndarray) -> np.ndarray:
    """For each unit, how many with its key come before it: by their tiebreaks, and then by their places."""
    occurrences, ordered = np.zeros(len(keys), np.int64), np.sort(keys)
    is_repeat = ordered[1:] == ordered[:-1]
    if not is_repeat.any():
        return occurrences
    # Only the units that share a key need a stable sort, which is far slower.
    shares_key = np.append(is_repeat, False) | np.append(False, is_repeat)
    places, ordered = np.sort(keys.argsort()[shares_key]), ordered[shares_key]
    places = places[np.lexsort((tiebreaks[places], keys[places]))]
    occurrences[places] = np.arange(len(places)) - ordered.searchsorted(ordered)
    return occurrences


def evaluation_draw(keys: Tensor, lengths: Tensor, *, seed: int, index: int, draws: int) -> Draw:
    """One of ``draws`` draws of the count form, whose mean estimates each unit's NELBO.

    Draws 0 and 1 share the first stratum, 2 and 3 the second, and an odd one joins the last. Where a unit has no more
    non-empty subsets than there are strata, the subsets are its strata, and the mean is exact.
    """
    strata = max(draws // 2, 1)
    stratum = min(index // 2, strata - 1)
    in_last_stratum = draws - 2 * (strata - 1)
    names = key_of(_EVALUATION, seed, index, keys)
    levels = Levels(lengths, key_of(names, _LEVELS))
    width = in_last_stratum if stratum == strata - 1 else 2
    sampled = count_draw(levels, (2 * stratum + width * uniform(key_of(names, _JITTER))) / draws)

    subsets = 2 ** lengths.clamp(max=_LONGEST_ENUMERATED) - 1
    is_enumerated = subsets <= strata
    if not is_enumerated.any():
        return sampled
    subset = stratum % subsets  # the strata go round the subsets
    times_drawn = 2 * ((strata - 1 - subset) // subsets + 1) + (in_last_stratum - 2) * (
        (strata - 1) % subsets == subset
    )
    enumerated = subset_draw(levels, torch.where(is_enumerated, subset + 1, 1))
    return Draw(
        torch.where(is_enumerated[levels.units], enumerated.masked, sampled.masked),
        torch.where(is_enumerated, enumerated.weights * draws / times_drawn, sampled.weights),
        torch.where(is_enumerated, enumerated.rates, sampled.rates),
    )


def draws_to_enumerate(length: int) -> int:
    """The fewest draws with which :func:`evaluation_draw` enumerates a unit of this length."""
    return 2 * max(2**length - 1, 1)


def variance_of_mean(values: Tensor) -> Tensor:
    """An unbiased estimate of the variance of ``values.mean(0)``, for evaluation's ``[draws, ...]``. NaN for one draw.

    Only differences within a stratum count. The spread of all draws would be far too large.
    """
    if len(values) < 2:
        return torch.full_like(values[0], torch.nan)
    last = 2 * (len(values) // 2 - 1)
    in_pairs = (values[0:last:2] - values[1:last:2]).square().sum(0)
    return (in_pairs + (len(values) - last) * values[last:].var(0)) / len(values) ** 2
