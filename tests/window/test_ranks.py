"""The collectives on real processes, both as a few of them make a round and as thousands do."""

import math
import pickle
import random
from fractions import Fraction
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist

from benchmarks import many_ranks
from lit_loss.window import wire
from lit_loss.window.numbers import Keys, Maxima, Slots, Sums
from lit_loss.window.prepare import Window
from lit_loss.window.ranks import Ranks
from lit_loss.window.replicas import may_differ, spread_weights, weight_of, weighted_results
from lit_loss.window.results import WindowSums
from lit_loss.window.sums import term_sums
from tests.harness.exactness import assert_updates
from tests.harness.launch import launch
from tests.harness.layouts import DDP, DDP_3
from tests.harness.pool import on_ranks
from tests.harness.reference import windows_of
from tests.harness.runs import loader_of, run
from tests.harness.tasks import Tokens, pad, ragged_shards

SIZE = 3
both_ways = pytest.mark.parametrize("few", [8, 0], ids=["all_gather", "all_reduce"])


def with_ranks(few, function, size=SIZE, **parallel):
    def script(rank):
        if not dist.is_initialized():
            dist.init_process_group("gloo")
        processes = SimpleNamespace(world_size=size, global_rank=rank, root_device=torch.device("cpu"), **parallel)
        with patch.object(wire, "FEW_PROCESSES", few):
            return function(Ranks(processes), rank)

    return on_ranks(size, script)


def random_message(seed, rank):
    """Names come and go, and some messages outgrow the first round or hold values that fit no slot."""
    rng = random.Random(seed * SIZE + rank)
    names, scales = (400 if seed % 7 == 6 else 5), ([1e-60, 1, 1e40] if seed % 5 == 4 else [1e-9, 1, 1e12])

    def named():
        top = 2**70 if seed % 11 == 10 else 2**40
        chosen = [name for name in range(names) if rng.random() < 0.7]
        return {name: (rng.gauss(0, rng.choice(scales)), rng.randrange(-top, top)) for name in chosen}

    rows = np.full((rng.choice([0, 0, 3, 200]), 2), rank) - 2**62
    return {"sums": Sums(named()), "maxima": Maxima(named()), "keys": Keys(rows), "nothing": None}


@both_ways
def test_sums_are_rounded_once_and_all_ranks_get_the_same(few):
    seeds = range(30)
    results = with_ranks(
        few, lambda ranks, rank: [ranks.reduce("testing", lambda s=seed: random_message(s, rank)) for seed in seeds]
    )
    for seed, found in zip(seeds, zip(*results, strict=True), strict=True):
        given = [random_message(seed, rank) for rank in range(SIZE)]
        expected = {"sums": {}, "maxima": {}}
        for part, named in expected.items():
            for name in {name for message in given for name in message[part]}:
                floats, ints = zip(*(message[part][name] for message in given if name in message[part]), strict=True)
                sums = float(sum(map(Fraction, floats))), sum(ints)
                named[name] = sums if part == "sums" else (max(floats), max(ints))
        for own, message in zip(given, found, strict=True):
            assert {part: message[part] for part in expected} == expected
            assert np.array_equal(message["keys"].rows, np.concatenate([each["keys"].rows for each in given]))
            assert np.array_equal(message["keys"].rows[message["keys"].own], own["keys"].rows)


def test_keys_that_never_return_do_not_pile_up():
    slots = Slots()
    for window in range(40):
        slots.learn([{"terms": Sums({(window, key): (1,) for key in range(500)})}])
    assert slots.sum_words < 2 * 5000


def window_values(rank):
    ramp = torch.arange(1000.0) * (rank - 1)
    with_nan = ramp.masked_fill(ramp == 7, -math.nan)
    numbers = [rank + 0.5, 2**53 + rank, np.float32(rank), np.int64(rank), [np.int64(1), 2.5, 3][rank]]
    numbers += [[1, 2.5, 3][rank]]
    tensors = [ramp, with_nan, ramp.long(), ramp > 5, ramp.bfloat16() % 8, ramp[:0], ramp[3]]
    tensors += [torch.tensor([2**62 + rank])]
    return [*numbers, *tensors, *(values[:10].view(2, 5) for values in tensors[:4]), ramp[: 1 if rank else 4]]


@both_ways
def test_window_sum_and_max_are_those_of_python_and_torch(few):
    def reduce_twice(ranks, rank):
        window = Window(0, [], ranks)
        return [[(window.sum(value), window.max(value)) for value in window_values(rank)] for _ in range(2)]

    expected = [
        (a + b + c, a.maximum(b).maximum(c) if isinstance(a, torch.Tensor) else max(a, b, c))
        for a, b, c in zip(*map(window_values, range(SIZE)), strict=True)
    ]
    for with_news, without in with_ranks(few, reduce_twice):
        for found in (with_news, without):
            torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
            assert [type(total) for total, _ in found] == [type(total) for total, _ in expected]


@both_ways
def test_faults_reach_all_ranks_once_the_slots_are_known(few):
    def count():
        return {"counts": Sums(rows=(1,))}

    def faults(ranks, rank):
        calls = [
            lambda: ranks.reduce("counting", lambda: {}["reward"] if rank == 1 else count()),
            lambda: ranks.gather("gathering", lambda: "x" * 5000) if rank == 2 else ranks.reduce("counting", count),
            lambda: ranks.each("waiting", count) if rank == 0 else ranks.reduce("counting", count),
            lambda: ranks.gather("gathering", lambda: (x for x in ()) if rank == 1 else None),
        ]
        found = []
        for call in calls:
            assert ranks.reduce("counting", count) == {"counts": {"rows": (SIZE,)}}
            with pytest.raises((KeyError, RuntimeError, TypeError)) as error:
                call()
            found.append(str(error.value))
        return found

    for rank, (raised, gathered, waited, unpicklable) in enumerate(with_ranks(few, faults)):
        assert ("Rank 1 raised KeyError" if rank != 1 else "reward") in raised
        assert "out of step: they reached ['counting', 'counting', 'gathering']" in gathered
        assert "out of step: they reached ['waiting', 'counting', 'counting']" in waited
        assert "cannot pickle" in unpicklable


@both_ways
def test_replicas_count_once_and_must_have_the_same_batches(few):
    def script(ranks, rank):
        def count(batch):
            message = {"rows": Sums(all=(5,)), "keys": Keys(np.ones((3, 1), np.int64))}
            found = ranks.reduce("counting", lambda: message, replicated=lambda: batch)
            return found["rows"]["all"], len(found["keys"].rows)

        counts = [count(torch.ones(2)) for _ in range(2)]
        with pytest.raises(ValueError, match="Ranks 0 and 2 are tensor or sequence parallel"):
            count(torch.ones(2) * (rank < 2))
        return counts, Window(0, [], ranks).sum(torch.ones(500)).unique().tolist()

    assert with_ranks(few, script, tensor_parallel_size=SIZE) == [([((5,), 3)] * 2, [1])] * SIZE


@pytest.mark.parametrize("replicas", [2, 4])
def test_one_replica_that_differs_is_noticed_among_thousands_and_rounding_is_not(replicas):
    def is_noticed(change):
        rng, added = random.Random(0), {}
        for process in range(2048):
            value = (-1) ** (process // replicas) * (1 + process // replicas) * rng.gauss(1, 1e-6)
            total, norm = change(process, value)
            sums = WindowSums({"loss": term_sums("loss", None, 1, None, None, total)})
            weights, weight = spread_weights(process, replicas), weight_of(process, replicas)
            for name, values in weighted_results(sums, [abs(norm)], weights=weights, norms_weight=weight).items():
                added[name] = added.get(name, 0) + np.array(values)
        return may_differ(added)

    assert not is_noticed(lambda process, value: (value, value))
    for odd in (0, 1, 2047):
        assert is_noticed(lambda process, value, odd=odd: (value * (1.011 if process == odd else 1), value))
        assert is_noticed(lambda process, value, odd=odd: (value, value * (1.011 if process == odd else 1)))


@pytest.mark.parametrize(("processes", "replicas"), [(4, 2), (4, 4), (8, 2), (8, 8), (32, 4)])
def test_the_differences_of_several_replicas_do_not_cancel(processes, replicas):
    """As when each has the total of its own slice alone. In one sum, a few of these windows in a hundred would pass."""
    rng = random.Random(0)
    for _ in range(200):
        totals, added = [rng.uniform(95, 105) for _ in range(processes)], 0
        for process, total in enumerate(totals):
            sums = WindowSums({"loss": term_sums("loss", None, 1, None, None, total)})
            weighted = weighted_results(sums, [], weights=spread_weights(process, replicas), norms_weight=0)
            added += np.array(weighted["loss"])
        if any(abs(total / totals[process - process % replicas] - 1) > 0.01 for process, total in enumerate(totals)):
            assert may_differ({"loss": added})


@pytest.mark.parametrize(("layout", "few"), [(DDP, 8), (DDP_3, 0)], ids=["all_gather", "all_reduce"])
def test_a_fit_is_exact_and_sends_objects_only_in_its_first_window(layout, few):
    shards = ragged_shards(layout.ranks, 8)

    def script(trainer, rank):
        steps, loads = set(), pickle.loads

        def note(data):
            steps.add(trainer.global_step)
            return loads(data)

        with patch.object(wire, "FEW_PROCESSES", few), patch.object(pickle, "loads", note):
            trainer.fit(Tokens().module(), loader_of(map(pad, shards[rank])))
        return steps

    outcomes = run(layout, script, accumulate_grad_batches=2, use_distributed_sampler=False)
    assert_updates(outcomes, Tokens(), windows_of(shards, 2))
    assert [outcome.result for outcome in outcomes] == [{0}] * layout.ranks


def test_the_benchmark_finds_the_same_bytes_for_any_number_of_ranks():
    sizes = ["--ranks", "16", "256", "--windows=2", "--repeats=1", "--documents=100"]
    (output,) = launch([many_ranks.__file__, *sizes])
    rows = [line.split(" | ") for line in output.splitlines() if line.startswith("| Token loss")]
    assert [row[1] for row in rows] == ["16", "256"]
    assert rows[0][4:] == rows[1][4:]
    assert float(rows[0][5]) > 0
