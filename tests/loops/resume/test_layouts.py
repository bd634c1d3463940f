"""A run that resumes in another layout meets each of the epoch's remaining rows once, or says what it does instead."""

import itertools
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LambdaCallback
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from lit_loss.data import TextDataModule, collate_packed, collate_padded
from lit_loss.patches import Patches
from tests.harness.layouts import DDP, DDP_3, FSDP, ONE_DEVICE, ZERO_2, on
from tests.harness.resuming import (
    RATE,
    ROWS,
    as_format_1,
    assert_each_once,
    dealt,
    packed,
    plain,
    rows_of,
    sampler_of,
    text,
    train,
)
from tests.harness.runs import loader_of


def stopped(source, stop, layout=ONE_DEVICE, **arguments):
    return train(source, layout, stop=stop, save=Path("saved.ckpt").absolute(), **arguments)


def resumed(source, layout=ONE_DEVICE, **arguments):
    return train(source, layout, load=Path("saved.ckpt").absolute(), **{"max_epochs": 1} | arguments)


def random_options(rng):
    sizes = {"max_tokens": rng.choice([None, None, 16, 40]), "per_microbatch": rng.randint(1, 7)}
    return sizes | {"per_update": rng.choice([None, rng.randint(1, 9)])}


@pytest.mark.parametrize("seed", range(100))
def test_the_samplers_give_each_row_once_over_any_legs(seed):
    rng = random.Random(seed)
    rows, legs, seen = rng.choice([1, 9, 200]), [], []
    withheld = np.array(sorted(rng.sample(range(rows), rng.choice([0, rows // 3]))), int)
    common = {"seed": seed, "shuffle": rng.random() < 0.8, "withheld": withheld}
    for is_last in [False] * rng.randint(1, 5) + [True]:
        ranks, options = rng.randint(1, 4), random_options(rng) | common
        samplers = [sampler_of(rows, num_replicas=ranks, rank=rank, **options) for rank in range(ranks)]
        with Patches() as patches:
            for sampler in samplers:
                sampler.set_epoch(3)
                sampler._start_after(legs, patches)
            shards = [list(sampler) for sampler in samplers]
        batching, accumulation = sampler._batching(), sampler._accumulation(ranks)
        assert set(map(len, shards)) == {batching.batches_for(sampler._items_after(legs, 3))}
        used = len(shards[0]) if is_last else rng.randint(0, len(shards[0]) // accumulation // 2) * accumulation
        seen += [row for shard in shards for batch in shard[:used] for row in batch]
        legs = [*legs, batching.leg_of(used)]
    assert sorted(seen) == list(range(rows - len(withheld)))


CHANGES = {
    "global_batch": (text(global_batch_size=30), 1, 5, text(global_batch_size=32), 1),
    "max_tokens": (
        text(packing=True, global_batch_tokens=256, max_tokens=128),
        1,
        3,
        text(packing=True, global_batch_tokens=256, max_tokens=64),
        1,
    ),
    "own_loader": (plain(10, shuffle=True), 3, 5, plain(16, shuffle=True), 2),
    "packing_on": (text(batch_size=30), 1, 2, text(packing=True, max_tokens=200), 1),
    "packing_off": (text(packing=True, max_tokens=200), 1, 2, text(batch_size=30), 1),
    "accumulation": (text(batch_size=20), 2, 1, text(batch_size=20), 3),
    "stateful_packed": (packed(200, StatefulDataLoader), 1, 2, packed(100, StatefulDataLoader), 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_another_batch_size_meets_each_row_once_and_later_epochs_are_its_own(change):
    before, accumulation, stop, after, new_accumulation = CHANGES[change]
    first = stopped(before, stop, accumulate_grad_batches=accumulation)
    second = resumed(after, accumulate_grad_batches=new_accumulation, max_epochs=2)
    assert_each_once(first, second)
    assert second.totals == second.batches
    assert second.windows(1) == train(after, accumulate_grad_batches=new_accumulation).windows(1)
    assert second.rates[max(second.rates) - 1] > second.rates[max(second.rates)] == pytest.approx(RATE / 10)


@on(ZERO_2, FSDP)
def test_sharded_engines_resume_with_another_batch_size(layout):
    first = stopped(text(60, global_batch_size=12, batch_size=3), 3, layout)
    second = resumed(text(60, global_batch_size=10, batch_size=2), layout)
    assert_each_once(first, second, rows=60)
    assert list(map(len, second.windows(0))) == [10, 10, 4]
    assert second.validations == [(0, second.totals[0])]
    assert second.rates[3] == first.rates[3]
    assert second.rates[5] > second.rates[6] == pytest.approx(RATE / 10)


def own_generator(batch_size):
    return lambda: plain(batch_size, shuffle=True, generator=torch.Generator().manual_seed(1))()


def distributed(batch_size):
    return lambda: plain(batch_size, sampler=DistributedSampler(ROWS))()


@pytest.mark.parametrize(
    "legs",
    [
        [(DDP, dealt(per_microbatch=7)), (DDP_3, dealt(max_tokens=64)), (DDP, dealt(max_tokens=100))],
        [(DDP_3, packed(64)), (ONE_DEVICE, packed(64)), (DDP, packed(100))],
        [(DDP_3, own_generator(5)), (ONE_DEVICE, own_generator(7)), (DDP, own_generator(16))],
        [(DDP, distributed(7)), (DDP_3, distributed(16))],
    ],
    ids=["rows_and_packs", "packs", "own_generator", "distributed_sampler"],
)
def test_a_run_moves_between_ranks_several_times_in_an_epoch(legs, tmp_path):
    runs, checkpoint = [], None
    for number, (layout, source) in enumerate(legs, start=1):
        saved, stop = tmp_path / f"{number}.ckpt", None if number == len(legs) else number
        runs.append(train(source, layout, load=checkpoint, save=saved, stop=stop, accumulate_grad_batches=2))
        checkpoint = saved
    assert_each_once(*runs)
    assert rows_of(runs[-1], epoch=1) == list(range(200))


@pytest.mark.parametrize("seed", range(8))
def test_any_stops_and_layouts_end_the_epoch_and_resume_exactly_in_the_last(seed):
    rng, runs, checkpoint = random.Random(seed), [], None
    for step in range(1, 5):
        size, accumulation = rng.randint(1, 5), rng.randint(1, 3)
        source = dealt(80, per_microbatch=size, max_tokens=rng.choice([None, 24, 40]), withheld=[78, 79])
        arguments = {"accumulate_grad_batches": accumulation, "max_epochs": 1, "seed": [0, None][seed % 4 == 3]}
        arguments["source"] = plain(size, rows=78, shuffle=True) if seed % 2 else source
        runs.append(train(load=checkpoint, save=f"{step}.ckpt", stop=step, **arguments))
        previous, checkpoint = checkpoint, f"{step}.ckpt"
    last, unbroken = train(load=checkpoint, **arguments), train(load=previous, **arguments)
    assert_each_once(*runs, last, rows=78)
    assert (runs[-1].updates | last.updates, runs[-1].rates | last.rates) == (unbroken.updates, unbroken.rates)


@pytest.mark.parametrize(
    "source",
    [lambda size: packed(size * 10, StatefulDataLoader), lambda size: text(batch_size=size)],
    ids=["stateful", "text"],
)
def test_every_checkpoint_of_an_epoch_that_was_planned_anew_resumes_exactly(source):
    def save(trainer, *_):
        if trainer.current_epoch == 0:
            trainer.save_checkpoint(f"at_{trainer.global_step}.ckpt")

    stopped(source(45), 2)
    saves = LambdaCallback(on_train_batch_start=save, on_train_epoch_end=save)
    unbroken = resumed(source(60), callbacks=[saves], max_epochs=2)
    for path in Path().glob("at_*.ckpt"):
        seen, step = train(source(60), load=path), int(path.stem[3:])
        assert seen.updates == {key: rows for key, rows in unbroken.updates.items() if key[1] >= step}
        assert seen.rates.items() <= unbroken.rates.items()


@pytest.mark.parametrize(
    ("stop", "arguments", "validations"),
    [
        (1, {}, [(0, 9), (1, 10)]),
        (1, {"val_check_interval": 0.5}, [(0, 5), (0, 9), (1, 5), (1, 10)]),
        (1, {"val_check_interval": 4}, [(0, 4), (0, 8), (1, 4), (1, 8)]),
        (1, {"limit_train_batches": 0.6}, [(0, 6), (1, 6)]),
        (4, {"limit_train_batches": 4}, [(0, 4), (1, 4)]),
    ],
    ids=str,
)
def test_the_resumed_epoch_validates_at_its_own_end_and_keeps_to_its_limit(stop, arguments, validations):
    first = stopped(text(batch_size=22 if stop == 1 else 40), stop)
    second = resumed(text(batch_size=20), accumulate_grad_batches=2, max_epochs=2, **arguments)
    assert second.validations == validations
    assert second.totals == second.batches
    assert len(set(rows_of(first, second))) == len(rows_of(first, second))
    assert second.rates[max(second.rates) - 1] > second.rates[max(second.rates)] == pytest.approx(RATE / 10)


def test_an_epoch_with_no_batch_left_gives_way_to_the_next():
    stopped(plain(48), 4)
    seen = resumed(plain(50, drop_last=True), max_epochs=2)
    assert (rows_of(seen), rows_of(seen, epoch=1)) == ([], list(range(200)))
    assert seen.rates[7] > seen.rates[8] == pytest.approx(RATE / 10)


def test_an_epoch_that_is_longer_than_a_whole_one_validates_once():
    first = stopped(text(batch_size=41), 1)
    second = resumed(text(batch_size=30), accumulate_grad_batches=2, val_check_interval=7)
    assert_each_once(first, second)
    assert second.validations == [(0, 8)]


def test_the_progress_bar_is_told_the_length_under_a_scheduled_accumulation():
    first = stopped(text(batch_size=41), 1)
    second = resumed(text(batch_size=30), callbacks=[GradientAccumulationScheduler({0: 2})])
    assert_each_once(first, second)
    assert second.totals == second.batches == {0: 8}


@pytest.mark.parametrize(("stop", "uses"), [(2, 2), (3, 2), (3, 1)])
def test_windows_that_serve_several_updates_resume_with_another_batch_size(stop, uses):
    first = stopped(text(60, batch_size=10), stop, uses=2)
    second = resumed(text(60, batch_size=6), uses=uses, accumulate_grad_batches=2)
    counts = np.bincount(rows_of(first, second), minlength=60)
    assert (counts.min(), counts.max()) == (1 if stop % 2 else 2, 2)
    assert second.warned("drawn again") == (stop == 3 and uses == 2)
    assert second.totals == second.batches
    assert second.rates[max(second.rates) - 1] > second.rates[max(second.rates)] == pytest.approx(RATE / 10)


def test_a_loader_that_can_only_be_read_again_loses_no_row_and_counts_the_repeats():
    first = stopped(plain(10, StatefulDataLoader, shuffle=True), 5, accumulate_grad_batches=3)
    assert_each_once(first, resumed(plain(25, StatefulDataLoader, shuffle=True)))
    second = resumed(plain(16, StatefulDataLoader, shuffle=True), accumulate_grad_batches=2)
    assert second.warned("150 rows", "repeats 6 ")
    assert (set(rows_of(first, second)), len(rows_of(first, second))) == (set(range(200)), 206)


def batched(size):
    return lambda: loader_of(collate_padded(ROWS[start : start + size]) for start in range(0, 200, size))


def dropping(rows):
    return None if min(row[0] for row in rows) % 3 == 0 else collate_packed(rows)


@pytest.mark.parametrize(
    ("before", "after", "layout"),
    [
        (batched(10), batched(16), ONE_DEVICE),
        (plain(10, collate_fn=dropping), plain(16, collate_fn=dropping), ONE_DEVICE),
        (plain(10, shuffle=True), plain(8, shuffle=True), DDP),
    ],
    ids=["batches", "dropped_batches", "unseeded_shuffle"],
)
def test_where_the_rows_cannot_be_told_it_warns_with_the_numbers(before, after, layout):
    stopped(before, 2, accumulate_grad_batches=3, seed=None)
    seen = resumed(after, layout, accumulate_grad_batches=2, seed=None)
    assert seen.warned("after batch 6 of epoch 0", "batches an epoch: 20", "batches an epoch: 13", "repeats")


def test_batches_that_a_collator_dropped_are_not_taken_for_used_ones():
    source = packed(64, collate=dropping)
    first = stopped(source, 9)
    assert first.updates | resumed(source).updates == train(source, max_epochs=1).updates


def from_file(**options):
    Path("rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in ROWS))
    return lambda: TextDataModule("rows.jsonl", val_fraction=0, test_fraction=0, max_length=16, **options)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"global_batch_size": 30, "batch_size": 32}, {"global_batch_size": 32, "batch_size": 32}),
        ({"packing": True, "max_tokens": 128}, {"packing": True, "max_tokens": 64, "global_batch_tokens": 256}),
        ({"batch_size": 30}, {"packing": True, "max_tokens": 200}),
    ],
    ids=["global_batch", "max_tokens", "packing_on"],
)
def test_format_1_is_explained_by_the_datas_arguments_also_after_it_is_saved_again(before, after):
    first = stopped(from_file(**before), 5)
    as_format_1("saved.ckpt")
    saves = LambdaCallback(on_train_start=lambda trainer, _: trainer.save_checkpoint("again.ckpt"))
    assert_each_once(first, resumed(from_file(**after), callbacks=[saves]))
    assert_each_once(first, train(from_file(**after), load="again.ckpt", max_epochs=1))


@pytest.mark.parametrize(
    ("before", "after", "layout", "is_determined"),
    [
        (text(batch_size=10), text(batch_size=32), ONE_DEVICE, True),
        (text(batch_size=10), text(packing=True, max_tokens=200), ONE_DEVICE, True),
        (plain(10, shuffle=True), plain(16, shuffle=True), DDP, True),
        (packed(128), packed(128), DDP, True),
        (text(global_batch_size=30), text(global_batch_size=32), ONE_DEVICE, False),
        (packed(128), packed(200), ONE_DEVICE, False),
    ],
)
def test_format_1_is_explained_by_its_position_or_warns(before, after, layout, is_determined):
    first = stopped(before, 5)
    as_format_1("saved.ckpt")
    second = resumed(after, layout)
    if is_determined:
        assert_each_once(first, second)
    else:
        assert second.warned("The checkpoint is from after batch", "repeats")


@pytest.mark.parametrize("options", [{"per_microbatch": 20}, {"max_tokens": 200}], ids=str)
@pytest.mark.parametrize("withheld", [[5], list(range(0, 200, 4))], ids=len)
def test_format_1_goes_on_in_its_order_without_the_rows_that_are_withheld_now(options, withheld):
    stopped(dealt(**options), 3)
    as_format_1("saved.ckpt")
    expected, seen = resumed(dealt(**options)), resumed(dealt(withheld=withheld, **options))
    assert rows_of(seen) == [row for row in rows_of(expected) if row not in withheld]
    assert not seen.warned("repeats")
    if "max_tokens" in options:
        assert seen.windows(0) == [[row for row in rows if row not in withheld] for rows in expected.windows(0)]
    else:
        order = [row for row in itertools.chain(*sampler_of(200, **options)) if row in rows_of(seen)]
        assert seen.windows(0) == [sorted(order[start : start + 20]) for start in range(0, len(order), 20)]


def test_a_loader_with_workers_or_without_batches_starts_at_any_row():
    workers = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork", "shuffle": True}
    first = stopped(plain(30, **workers), 8, seed=None)
    second = resumed(plain(45, **workers), max_epochs=3, seed=None)
    assert rows_of(first, second, epoch=1) == rows_of(second, epoch=2) == list(range(200))

    def single():
        return DataLoader(ROWS[:12], None, collate_fn=lambda row: collate_padded([row]))

    assert_each_once(stopped(single, 5), resumed(single, DDP), rows=12)
