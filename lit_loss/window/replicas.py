"""Telling by one sum over all processes whether replicas disagree, without sending each one's values to the others.

Each process multiplies its value by a weight, and the weights of a rank's replicas add up to 0. So do the products, if
the replicas agree. The weights look random, so that one rank's difference does not cancel another's.
Totals can still cancel by chance, since they are compared within a tolerance. So they are spread over several sums:
among a few processes no two differences share one, and among many, all of the sums would have to cancel at once.
"""

import math
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence

from lit_loss.window.numbers import Sums
from lit_loss.window.results import REPLICA_TOLERANCE, WindowSums

_LEAST_WEIGHT = 1024
_SUMS_OF_A_TOTAL = 8
_UNITS = 2**16  # in a difference of 100%


def weight_of(process: int, group_size: int) -> int:
    """For groups of neighbouring processes. It is 0 in a group of one."""
    if process % group_size:
        return _LEAST_WEIGHT + zlib.crc32(str(process).encode()) % _LEAST_WEIGHT
    return -sum(weight_of(process + offset, group_size) for offset in range(1, group_size))


def spread_weights(process: int, group_size: int) -> dict[int, int]:
    """:func:`weight_of`, by the sum that it goes into. A first replica has a part in the sum of each other one."""
    if process % group_size:
        return {process % _SUMS_OF_A_TOTAL: weight_of(process, group_size)}
    weights: Counter[int] = Counter()
    for other in range(process + 1, process + group_size):
        weights.subtract(spread_weights(other, group_size))
    return weights


def weighted_results(
    sums: WindowSums, norms: Sequence[float], *, weights: Mapping[int, int], norms_weight: int
) -> Sums:
    """A process's totals and gradient norms, on a scale where a step is the same share of a value of any size."""
    weighted = Sums()
    for name, term in sums.terms.items():
        total = _level(term.total, REPLICA_TOLERANCE)
        weighted[name] = tuple(weights.get(index, 0) * total for index in range(_SUMS_OF_A_TOTAL))
    if largest := max(norms, default=0):  # far below it, a gradient may be all rounding
        levels = [_level(largest, 1e-30), *(_level(norm, REPLICA_TOLERANCE * largest) for norm in norms)]
        weighted[None] = tuple(norms_weight * level for level in levels)
    return weighted


def may_differ(weighted: Sums) -> bool:
    """Whether the sums of :func:`weighted_results` call for a closer look. Half the tolerance is enough for that."""
    limit = REPLICA_TOLERANCE / 2 * _UNITS * _LEAST_WEIGHT
    return any(abs(value) > limit for values in weighted.values() for value in values)


def _level(value: float, floor: float) -> int:
    """Logarithmic above the floor, and linear below."""
    level = math.asinh(value / floor) if floor else 0.0
    return round(_UNITS * level) if math.isfinite(level) else 0
