"""Rows that are withheld from training leave the order and the packs of the others as they were."""

import itertools
import tracemalloc

import numpy as np
import pytest

from lit_loss.data.samplers import PackedWindowSampler, WindowSampler


def microbatches_of(make, ranks, **options):
    """Those of all ranks, in turn, in the second epoch."""
    samplers = [make(num_replicas=ranks, rank=rank, **options) for rank in range(ranks)]
    for sampler in samplers:
        sampler.set_epoch(1)
    shards = [list(sampler) for sampler in samplers]
    assert len({*map(len, samplers), *map(len, shards)}) == 1
    return list(itertools.chain(*zip(*shards, strict=True)))


def case(seed):
    rng = np.random.RandomState(seed)
    lengths = rng.randint(1, 17, rng.choice([3, 40, 5000]))
    is_withheld = rng.rand(len(lengths)) < rng.choice([0, 0.1, 0.7])
    return lengths, np.flatnonzero(is_withheld), np.flatnonzero(~is_withheld), rng.randint(1, 4), [None, 5][seed % 2]


@pytest.mark.parametrize("seed", range(12))
def test_the_other_rows_keep_their_order_in_updates_that_stay_full(seed):
    lengths, withheld, kept, ranks, per_update = case(seed)

    def make(rows=len(lengths), **options):  # noqa: B008
        return WindowSampler(rows, per_microbatch=2, per_update=per_update, seed=seed, **options)

    found = microbatches_of(make, ranks, withheld=withheld)
    planned = np.concatenate(microbatches_of(make, ranks))
    assert kept[list(itertools.chain(*found))].tolist() == planned[np.isin(planned, kept)].tolist()
    assert list(map(len, found)) == list(map(len, microbatches_of(make, ranks, rows=len(kept))))


@pytest.mark.parametrize("seed", range(12))
def test_packs_only_lose_those_rows(seed):
    lengths, withheld, kept, ranks, per_update = case(seed)

    def make(**options):
        sampler = PackedWindowSampler(lengths, 16, per_update=per_update, seed=seed, **options)
        sampler._trainer_ranks = (sampler.rank, ranks) if ranks == 1 else None
        return sampler

    def updates(microbatches):
        size = -(-(per_update or 1) // ranks) * ranks
        return [set().union(*microbatches[start : start + size]) for start in range(0, len(microbatches), size)]

    found = [kept[pack] for pack in microbatches_of(make, ranks, withheld=withheld)]
    assert updates(found) == [rows - set(withheld) for rows in updates(microbatches_of(make, ranks))]
    assert make(withheld=withheld).fill == pytest.approx(make().fill * lengths[kept].sum() / lengths.sum())


def test_the_order_is_not_copied():
    sampler = WindowSampler(200_000, per_microbatch=2, withheld=np.arange(0, 200_000, 9))
    tracemalloc.start()
    next(iter(sampler))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak / 200_000 < 5
