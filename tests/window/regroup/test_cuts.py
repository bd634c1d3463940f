"""The plan: which rows share a microbatch, and which rank runs it."""

import itertools
import math

import numpy as np

from lit_loss.window.regroup.cuts import plan_microbatches
from lit_loss.window.regroup.neighbours import groups_of


def sizes_of(plan, lengths):
    return [[len(rows) * lengths[rows].max(0).sum() for rows in rank] for rank in plan]


def shuffled(rng, counts, rows, parts=1):
    """Lengths with a long tail, and ``counts[rank]`` microbatches of ``rows()`` rows."""
    numbers = itertools.count()
    given = [[np.array([next(numbers) for _ in range(rows())]) for _ in range(count)] for count in counts]
    lengths = 1 + rng.exponential(40, (next(numbers), parts)).astype(int)
    return lengths, given, max(itertools.chain(*sizes_of(given, lengths)))


def test_one_rank_gets_the_least_padding_of_any_assignment_within_the_limit():
    rng = np.random.default_rng(0)
    for _ in range(25):
        lengths, given, limit = shuffled(rng, [3], lambda: rng.integers(1, 3))
        least = math.inf
        for homes in itertools.product(range(3), repeat=len(lengths)):
            groups = [[n for n, at in zip(lengths[:, 0].tolist(), homes, strict=True) if at == i] for i in range(3)]
            sizes = [len(group) * max(group, default=0) for group in groups]
            least = min(least, sum(sizes)) if max(sizes) <= limit else least
        assert sum(sizes_of(plan_microbatches(lengths, given, limit), lengths)[0]) == least


def test_a_large_window_is_within_a_percent_of_the_best_cuts():
    lengths, given, limit = shuffled(np.random.default_rng(0), [40], lambda: 8)
    widths, ends = np.sort(lengths[:, 0])[::-1], np.arange(len(lengths) + 1)
    sizes = (ends - ends[:-1, None]) * widths[:, None]
    sizes, totals = np.where((sizes > 0) & (sizes <= limit), sizes, np.inf), np.where(ends, np.inf, 0)
    for _ in range(40):
        totals = (totals[:-1, None] + sizes).min(0)
    assert sum(sizes_of(plan_microbatches(lengths, given, limit), lengths)[0]) <= 1.01 * totals[-1]


def test_every_plan_keeps_the_rows_the_counts_and_the_limit_and_is_never_slower():
    def time_of(sizes):
        return sum(map(max, itertools.zip_longest(*sizes, fillvalue=0)))

    rng = np.random.default_rng(1)
    for _ in range(150):
        counts = [rng.integers(1, 5), *rng.integers(0, 5, rng.integers(0, 4))]
        lengths, given, limit = shuffled(rng, counts, lambda: rng.integers(1, 7), parts=rng.integers(1, 3))
        plan = plan_microbatches(lengths, given, limit)
        assert list(map(len, plan)) == counts
        assert sorted(np.concatenate([*itertools.chain(*plan)])) == list(range(len(lengths)))
        assert max(itertools.chain(*sizes_of(plan, lengths))) <= limit
        assert time_of(sizes_of(plan, lengths)) <= time_of(sizes_of(given, lengths))


def test_ranks_get_nearly_equal_work_even_if_one_was_given_all_the_long_rows():
    lengths, given, _ = shuffled(np.random.default_rng(2), [4] * 8, lambda: 8)
    lengths = np.sort(lengths, 0)
    before = np.sum(sizes_of(given, lengths), 1)
    after = np.sum(sizes_of(plan_microbatches(lengths, given, np.max(sizes_of(given, lengths))), lengths), 1)
    assert before.max() > 3 * before.mean()
    assert after.max() < 1.1 * after.mean()


def test_a_rank_has_at_most_seven_neighbours_and_is_never_left_alone():
    for ranks in (2, 8, 9, 17, 100, 4096):
        groups = groups_of(ranks)
        assert [rank for group in groups for rank in group] == list(range(ranks))
        assert all(min(ranks, 4) <= len(group) <= 8 for group in groups)
