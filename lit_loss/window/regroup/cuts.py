"""Choosing which rows share a microbatch, and which rank runs it. The same lengths always give the same choice.

A microbatch's size is its rows times its width, which is that of its longest row. Some best grouping always takes
neighbours in the order of length, so the rows are sorted, and only the places of the cuts are searched.
"""

from bisect import bisect_left
from itertools import pairwise, zip_longest

import numpy as np

Plan = list[list[np.ndarray]]  # for each rank and each of its microbatches, the indices of the rows

# One pass of the search moves each cut by at most so many rows: the more cuts, the fewer, to bound its time.
_LONGEST_MOVE, _SHORTEST_MOVE, _ALL_MOVES = 128, 16, 1024
_LEAST_GAIN = 0.01  # the share of the work that a pass must save for another to follow


def plan_microbatches(lengths: np.ndarray, given: Plan, limit: int) -> Plan:
    """The rows of ``given`` in as many microbatches on each rank, none of a size above ``limit``, the largest first.

    ``lengths`` is ``[rows, parts]``. The parts of a row, such as a pair's two answers, are padded separately.

    >>> given = [[np.array([0, 1]), np.array([2, 3])]]
    >>> plan_microbatches(np.array([[12], [2], [3], [2]]), given, limit=24)
    [[array([0]), array([2, 1, 3])]]
    """
    counts = [len(microbatches) for microbatches in given]
    order = np.lexsort((-lengths.sum(1), -lengths.max(1)))
    # For a microbatch that starts at each row. With several parts this is an upper bound.
    widths = np.maximum.accumulate(lengths[order][::-1])[::-1].sum(1)
    groupings = [[rows for microbatches in given for rows in microbatches]]
    tightest = _tightest_limit(widths, sum(counts), limit)
    if tightest <= limit:
        start = _filled_up(_greedy_cuts(widths, tightest), sum(counts))
        # Ranks wait for each other, so microbatches of equal size may be faster than those with the least padding.
        for most in [limit] if np.count_nonzero(counts) == 1 else [limit, tightest]:
            groupings.append([order[first:end] for first, end in pairwise(_best_cuts(widths, start, most))])
    return min((_dealt(grouping, lengths, counts) for grouping in groupings), key=lambda dealt: dealt[0])[1]


def deal_microbatches(lengths: np.ndarray, given: Plan) -> Plan:
    """Even out the ranks' work, but leave the rows of each microbatch together."""
    return _dealt([rows for microbatches in given for rows in microbatches], lengths, list(map(len, given)))[1]


def size_of(lengths: np.ndarray) -> int:
    """That of a microbatch with these ``[rows, parts]`` lengths."""
    return len(lengths) * int(lengths.max(0).sum())


def _greedy_cuts(widths: np.ndarray, limit: int) -> list[int]:
    """The fewest microbatches within a limit that is at least the first width. The cuts include both ends."""
    cuts = [0]
    while cuts[-1] < len(widths):
        cuts.append(min(cuts[-1] + limit // int(widths[cuts[-1]]), len(widths)))
    return cuts


def _tightest_limit(widths: np.ndarray, count: int, limit: int) -> int:
    """The lowest limit that ``count`` microbatches can keep. It is above ``limit`` if they cannot keep that."""
    lowest = max(int(widths[0]), int(widths.sum()) // count)
    limits = range(lowest, limit + 1)
    return lowest + bisect_left(limits, True, key=lambda most: len(_greedy_cuts(widths, most)) <= count + 1)


def _filled_up(cuts: list[int], count: int) -> list[int]:
    """Halve the microbatches with the most rows until there are ``count``. That never adds padding."""
    while len(cuts) <= count:
        place = int(np.diff(cuts).argmax()) + 1
        cuts.insert(place, (cuts[place - 1] + cuts[place]) // 2)
    return cuts


def _best_cuts(widths: np.ndarray, cuts: list[int], limit: int) -> list[int]:
    """Move the cuts for as long as that lowers the padding. Where a move can reach every row, one pass is optimal."""
    reach = min(max(_ALL_MOVES // (len(cuts) - 1), _SHORTEST_MOVE), _LONGEST_MOVE)
    total = np.inf
    while True:
        cuts, lower = _best_cuts_within(widths, cuts, limit, reach)
        if lower > (1 - _LEAST_GAIN) * total or reach >= len(widths):
            return cuts
        total = lower


def _best_cuts_within(widths: np.ndarray, cuts: list[int], limit: int, reach: int) -> tuple[list[int], float]:
    """Dynamic programming over the cuts in turn. Also returns the sum of the sizes."""
    inner = (np.arange(max(cut - reach, 1), min(cut + reach + 1, len(widths))) for cut in cuts[1:-1])
    places = [np.array(cuts[:1]), *inner, np.array(cuts[-1:])]
    totals, best_starts = np.zeros(1), []  # the least sum of sizes up to each place of the current cut
    for starts, ends in pairwise(places):
        sizes = (ends[:, None] - starts) * widths[starts]
        options = np.where((sizes > 0) & (sizes <= limit), sizes + totals, np.inf)
        best_starts.append(options.argmin(1))
        totals = options[np.arange(len(ends)), best_starts[-1]]
    chosen = [0]
    for best in reversed(best_starts):
        chosen.append(best[chosen[-1]])
    return [int(among[index]) for among, index in zip(places, reversed(chosen), strict=True)], totals[0]


def _dealt(microbatches: list[np.ndarray], lengths: np.ndarray, counts: list[int]) -> tuple[tuple[int, int], Plan]:
    """Deal from the largest down, in each round first to the rank with the least work. Also returns the plan's cost.

    That cost is the time of ranks that wait for each other in every microbatch, as sharding engines do, and then the
    sum of all sizes.
    """
    sizes = [size_of(lengths[rows]) for rows in microbatches]
    pile = sorted(range(len(sizes)), key=sizes.__getitem__)
    hands: list[list[int]] = [[] for _ in counts]
    work = [0] * len(counts)
    for position in range(max(counts)):
        for rank in sorted((rank for rank, count in enumerate(counts) if count > position), key=work.__getitem__):
            hands[rank].append(pile.pop())
            work[rank] += sizes[hands[rank][-1]]
    time = sum(map(max, zip_longest(*([sizes[index] for index in hand] for hand in hands), fillvalue=0)))
    return (time, sum(sizes)), [[microbatches[index] for index in hand] for hand in hands]
