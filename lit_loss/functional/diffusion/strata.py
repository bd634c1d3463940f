"""Stratification: spreading the draws evenly over the masking rates, while each stays uniform.

Training spreads them over a window's units. Evaluation spreads them over one unit's draws, so that a sequence's value
never depends on its batch mates, and takes two in each stratum, so that their difference gives a standard error.
"""

import numpy as np
import torch
from torch import Tensor

from lit_loss.functional.diffusion.bound import Draw, Levels, count_draw, subset_draw
from lit_loss.functional.keys import array_key_of, key_of, uniform

_TRAINING, _EVALUATION, _STRATUM, _JITTER, _LEVELS = range(5)
_LONGEST_ENUMERATED = 60  # its subsets must fit an int64
_HASHED_AT_ONCE = 2**15  # so that a hash's many passes stay in the cache


def window_strata(keys: Tensor, tiebreaks: Tensor, *, seed: int, step: int) -> tuple[Tensor, Tensor]:
    """For each of a window's ``[n]`` units, the seed of its levels and a uniform number, one in each of n strata.

    The order of the units does not matter. Those that share a key are told apart by their occurrence, counted in the
    order of ``tiebreaks``. It runs on the host, and sorts the window only once, which is most of its time.
    """
    all_keys, size = keys.cpu().numpy(), len(keys)
    # Each unit draws a lot, and its stratum is the lot's place among all. At first, take each for a first occurrence.
    lots, seeds, jitters = _drawn(all_keys, np.zeros(size, np.int64), seed, step)
    lots, order = _sorted(lots)
    strata = np.empty(size, np.int32)
    # The hash is one to one, so units that share a key are now side by side. All but the first of them draw again.
    repeats = np.flatnonzero(lots[1:] == lots[:-1]) + 1
    if len(repeats):
        occurrences = _number_repeats(order, repeats, tiebreaks.cpu().numpy())
        units = order[repeats]
        new_lots, seeds[units], jitters[units] = _drawn(all_keys[units], occurrences, seed, step)
        new_lots, new_order = _sorted(new_lots)
        slots = lots.searchsorted(new_lots)
        # A lot moves up by the new lots before it, and down by the withdrawn ones.
        steps = np.bincount(slots, minlength=size + 1)[:size]
        steps[repeats] -= 1
        steps[1:] += 1
        strata[order] = steps.cumsum(dtype=np.int32)
        strata[units[new_order]] = slots - repeats.searchsorted(slots) + np.arange(len(slots))
    else:
        strata[order] = np.arange(size, dtype=np.int32)
    jitters += strata
    return torch.from_numpy(seeds).to(keys.device), torch.from_numpy(jitters).div_(size).to(keys.device)


def one_of_several(seeds: Tensor, uniforms: Tensor, *, index: int, draws: int) -> tuple[Tensor, Tensor]:
    """What :func:`window_strata` gave, for one of several draws. Each has its own masks and part of the rates."""
    return key_of(_LEVELS, seeds, index) if index else seeds, (index + uniforms) / draws


def _drawn(keys: np.ndarray, occurrences: np.ndarray, seed: int, step: int) -> tuple[np.ndarray, ...]:
    """Each unit's lot, the seed of its levels, and where in its stratum it falls."""
    lots, seeds, jitters = np.empty(len(keys), np.int64), np.empty(len(keys), np.int64), np.empty(len(keys))
    uses = np.array([[_STRATUM], [_LEVELS], [_JITTER]], np.int64)
    for start in range(0, len(keys), _HASHED_AT_ONCE):
        part = slice(start, start + _HASHED_AT_ONCE)
        names = array_key_of(_TRAINING, seed, step, keys[part], occurrences[part])
        lots[part], seeds[part], jitter = array_key_of(names, uses)
        jitters[part] = uniform(torch.from_numpy(jitter)).numpy()
    return lots, seeds, jitters


def _sorted(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """By torch, whose stable sort of integers is a radix sort."""
    values_in_order, order = torch.from_numpy(values).sort(stable=True)
    return values_in_order.numpy(), order.numpy()


def _number_repeats(order: np.ndarray, repeats: np.ndarray, tiebreaks: np.ndarray) -> np.ndarray:
    """Each repeat's occurrence, from 1. ``order`` is changed, so that each run of one key follows its tiebreaks."""
    firsts = np.maximum.accumulate(np.where(np.diff(repeats, prepend=-1) > 1, repeats - 1, 0))
    if (tiebreaks[order[repeats]] < tiebreaks[order[repeats - 1]]).any():  # never among true copies
        starts = np.unique(firsts)
        places, runs = np.concatenate([starts, repeats]), np.concatenate([starts, firsts])
        units = order[places]
        order[np.sort(places)] = units[np.lexsort((tiebreaks[units], runs))]
    return repeats - firsts


def evaluation_draw(keys: Tensor, lengths: Tensor, *, seed: int, index: int, draws: int) -> Draw:
    """One of ``draws`` draws of the count form, whose mean estimates each unit's NELBO.

    Draws 0 and 1 share the first stratum, 2 and 3 the second, and an odd one joins the last. Where a unit has no more
    non-empty subsets than there are strata, the subsets are its strata, and the mean is exact.
    """
    strata = max(draws // 2, 1)
    stratum = stratum_of(index, draws)
    in_last_stratum = draws - 2 * (strata - 1)
    names = key_of(_EVALUATION, seed, index, keys)
    levels = Levels(lengths, key_of(names, _LEVELS))
    width = in_last_stratum if stratum == strata - 1 else 2
    sampled = count_draw(levels, (2 * stratum + width * uniform(key_of(names, _JITTER))) / draws)

    subsets = subset_counts(lengths)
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


def stratum_of(index: int, draws: int) -> int:
    """The stratum of one of evaluation's draws."""
    return min(index // 2, max(draws // 2, 1) - 1)


def subset_counts(lengths: Tensor) -> Tensor:
    """How many non-empty subsets each unit's targets have, or a number too large to enumerate."""
    return 2 ** lengths.clamp(max=_LONGEST_ENUMERATED) - 1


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
