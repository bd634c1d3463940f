"""Which lengths go together into a pack."""

from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable

import numpy as np

_GOOD_FILL = 0.995
_CHUNK = 1 << 16


def plan_packs(lengths: np.ndarray, max_tokens: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Every length once, pack after pack, and where each pack starts, with the end of the last.

    A pack is a random mix, topped up with whatever fits best. Only where that wastes room are lengths sorted, which
    fills better but puts alike documents together.
    """
    shuffled = np.random.RandomState(seed).permutation(lengths)
    chunks = (shuffled[start : start + _CHUNK].tolist() for start in range(0, len(lengths), _CHUNK))
    plan = _fill(lengths, max_tokens, (length for chunk in chunks for length in chunk))
    if lengths.sum() < _GOOD_FILL * max_tokens * (len(plan[1]) - 2):  # the last pack may be nearly empty
        plan = min(plan, _fill(lengths, max_tokens, ()), key=lambda candidate: len(candidate[1]))
    return plan


def _fill(lengths: np.ndarray, max_tokens: int, offers: Iterable[int]) -> tuple[np.ndarray, np.ndarray]:
    """Each pack takes the longest that is left, then offers until one is too long, then the longest that fit."""
    distinct, counts = (part.tolist() for part in np.unique(lengths, return_counts=True))
    left = Counter(dict(zip(distinct, counts, strict=True)))
    slots, starts = array("i"), array("q", [0])
    offered = (length for length in offers if left[length])

    def take(length: int) -> int:
        slots.append(length)
        left[length] -= 1
        if not left[length]:
            distinct.pop(bisect_right(distinct, length) - 1)
        return length

    waiting = None
    while distinct:
        room = max_tokens - take(distinct[-1])
        if waiting is None or not left[waiting]:
            waiting = next(offered, None)
        while waiting is not None and waiting <= room:
            room -= take(waiting)
            waiting = next(offered, None)
        while fitting := bisect_right(distinct, room):
            room -= take(distinct[fitting - 1])
        starts.append(len(slots))
    return np.frombuffer(slots, np.int32), np.frombuffer(starts, np.int64)
