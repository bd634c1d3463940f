"""Loaders as they come: unsized, wrongly sized, uneven, sharded by a sampler, or combined."""

import itertools
import random

import lightning as L
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, WeightedRandomSampler

from tests.harness.exactness import assert_exact, assert_updates, relative_error
from tests.harness.layouts import DDP, DDP_3, ONE_DEVICE, TWO_RANKS, ZERO_2, ZERO_3, on
from tests.harness.linear import Linear, LinearLoss
from tests.harness.reference import windows_of
from tests.harness.runs import Unsized, assert_all_raise, claiming, fit, loader_of, run
from tests.harness.tasks import LM, Tokens, pad, ragged_row, ragged_shards

ROWS = [ragged_row(random.Random(seed)) for seed in range(23)]


@on(ONE_DEVICE, DDP, ZERO_2)
@pytest.mark.parametrize("as_loader", [Unsized, claiming(9), claiming(3)], ids=["unsized", "too_long", "too_short"])
def test_the_length_is_not_trusted(layout, as_loader):
    shards, validation = ragged_shards(layout.ranks, [6, 5]), ragged_shards(layout.ranks, 4, seed=1)
    outcomes = assert_exact(layout, Tokens(), shards, 4, as_loader=as_loader, epochs=2, validation=validation)
    assert len(outcomes[0].validations) == 2


def test_an_endless_loader_with_a_length_is_refused():
    class Endless(claiming(2)):
        def __iter__(self):
            return itertools.cycle(self.batches)

    outcomes = fit(ONE_DEVICE, Linear(), [[[(0, 0.0)]]], as_loader=Endless, accumulate_grad_batches=600, may_fail=True)
    assert_all_raise(outcomes, ValueError, "length says 2", "limit_train_batches=2")


@on(*TWO_RANKS)
@pytest.mark.parametrize("lengths", [[0, 3], [3, 0]], ids=["rank_0", "rank_1"])
@pytest.mark.parametrize("as_loader", [loader_of, Unsized])
def test_a_rank_may_have_no_batches(layout, lengths, as_loader):
    assert_exact(layout, Tokens(), ragged_shards(2, lengths), 2, as_loader=as_loader, epochs=2)


def test_one_rank_may_have_a_length_and_another_none():
    shards = ragged_shards(2, [2, 5])

    def script(trainer, rank):
        trainer.fit(Tokens().module(), (loader_of, Unsized)[rank](map(pad, shards[rank])))

    outcomes = run(DDP, script, accumulate_grad_batches=2, use_distributed_sampler=False)
    assert_updates(outcomes, Tokens(), windows_of(shards, 2))


@on(ONE_DEVICE, DDP)
def test_a_batch_that_the_collator_drops_takes_no_update_with_it(layout):
    def with_gaps(batches):
        return Unsized(part for batch in batches for part in (batch, None))

    assert_exact(layout, Tokens(), ragged_shards(layout.ranks, [4, 3]), 2, as_loader=with_gaps)


@on(DDP, ZERO_2)
def test_a_loader_that_fails_on_one_rank_raises_on_all_after_the_windows_before_it(layout):
    shards = ragged_shards(2, 4)

    def script(trainer, rank):
        def batches():
            yield from map(pad, shards[rank][:2])
            if rank == 1:
                raise OSError("the disk is gone")
            yield from map(pad, shards[rank][2:])

        trainer.fit(Tokens().module(), batches())

    outcomes = run(layout, script, accumulate_grad_batches=2, may_fail=True)
    assert_all_raise(outcomes, OSError, "the disk is gone")
    assert_updates(outcomes, Tokens(), windows_of(shards, 2)[:1])


def fit_rows(layout, make_loader, accumulation, **arguments):
    def script(trainer, rank):
        L.seed_everything(3, verbose=False)
        trainer.fit(Tokens().module(), make_loader())

    return run(layout, script, accumulate_grad_batches=accumulation, max_epochs=2, **arguments)


LOADERS = {
    "injected": lambda: DataLoader(ROWS, 2, collate_fn=pad),
    "own_sampler": lambda: DataLoader(ROWS, 2, collate_fn=pad, sampler=DistributedSampler(ROWS, shuffle=False)),
    "batch_sampler": lambda: DataLoader(ROWS, collate_fn=pad, batch_sampler=BatchSampler(range(23), 2, False)),
    "workers": lambda: DataLoader(ROWS, 2, collate_fn=pad, num_workers=1, multiprocessing_context="fork"),
}


@on(DDP, DDP_3, ZERO_3)
@pytest.mark.parametrize("kind", LOADERS)
def test_a_sampler_gives_each_row_once(layout, kind):
    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return LOADERS[kind]()

    outcomes = fit_rows(layout, Data, 6 // layout.ranks)
    assert_updates(outcomes, Tokens(), [ROWS[:12], ROWS[12:]] * 2)


@pytest.mark.parametrize(
    "sampler", [None, WeightedRandomSampler([1, 2, 3] * 7 + [1, 1], 23)], ids=["shuffle", "weights"]
)
def test_a_shuffled_run_is_the_same_in_every_layout(sampler):
    def updates(layout, batch_size, accumulation):
        def make_loader():
            return DataLoader(ROWS, batch_size, shuffle=sampler is None, sampler=sampler, collate_fn=pad)

        outcome = fit_rows(layout, make_loader, accumulation)[0]
        return outcome.weights[-1] - outcome.weights[0], [update["train_tokens_seen"] for update in outcome.updates]

    expected, tokens_seen = updates(ONE_DEVICE, 6, 1)
    per_update = torch.tensor([0, *tokens_seen]).diff().view(2, 4)
    assert not torch.equal(*per_update), "Each epoch should have its own order."
    for split in ((ONE_DEVICE, 2, 3), (DDP, 1, 3), (DDP_3, 2, 1), (ZERO_2, 3, 1)):
        found, found_tokens = updates(*split)
        assert found_tokens == tokens_seen
        assert relative_error(found, expected) <= 1e-5


def test_a_distributed_sampler_that_keeps_no_dataset_is_not_padded():
    def script(trainer, rank):
        from transformers.trainer_pt_utils import DistributedLengthGroupedSampler

        sampler = DistributedLengthGroupedSampler(2, ROWS, num_replicas=2, rank=rank)
        trainer.fit(Tokens().module(), DataLoader(ROWS, 2, sampler=sampler, collate_fn=pad))

    assert_updates(run(DDP, script, accumulate_grad_batches=6), Tokens(), [ROWS])


@on(ONE_DEVICE, DDP)
def test_loaders_that_are_read_side_by_side_shuffle_apart(layout):
    class Pairs(LinearLoss):
        def loss_counts(self, batch):
            return {"items": 1}

        def loss_terms(self, batch):
            self.seen.append(torch.equal(*batch))
            return super().loss_terms(Linear().collate([(0, 1.0)]))

    def script(trainer, rank):
        L.seed_everything(0)
        module = Linear(module_class=Pairs).module()
        trainer.fit(module, [DataLoader(range(40), 5, shuffle=True) for _ in range(2)])
        return module.seen

    assert run(layout, script)[0].result == [False] * (8 // layout.ranks)


class CollatesInAMethod(L.LightningDataModule):
    def collate(self, rows):
        return pad(rows)

    def train_dataloader(self):
        return DataLoader(ROWS, 2, collate_fn=self.collate, num_workers=1, multiprocessing_context="spawn")

    val_dataloader = train_dataloader


def test_a_worker_may_be_sent_the_whole_trainer():
    outcomes = run(
        ONE_DEVICE, lambda trainer, _: trainer.fit(Tokens().module(), CollatesInAMethod()), accumulate_grad_batches=6
    )
    assert_updates(outcomes, Tokens(), [ROWS[:12], ROWS[12:]])
    assert len(outcomes[0].validations) == 1


def test_ranks_whose_samplers_disagree_are_refused():
    def script(trainer, rank):
        generator = torch.Generator().manual_seed(rank)
        trainer.fit(Tokens().module(), DataLoader(ROWS, 2, shuffle=True, generator=generator, collate_fn=pad))

    assert_all_raise(
        run(DDP, script, may_fail=True), ValueError, "other indices on each rank", "use_distributed_sampler"
    )


def test_an_iterable_dataset_that_shards_itself_is_exact():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(ROWS[torch.distributed.get_rank() :: 2])

    outcomes = fit_rows(DDP, lambda: DataLoader(Stream(), 1, collate_fn=pad), 5)
    assert_updates(outcomes, Tokens(), [ROWS[:10], ROWS[10:20], ROWS[20:]] * 2)


def test_the_users_loader_is_left_as_it_was():
    def script(trainer, rank):
        own = DataLoader(ROWS, 2, collate_fn=pad, sampler=DistributedSampler(ROWS, 2, rank))
        plain = DataLoader(ROWS, 2, collate_fn=pad)
        trainer.fit(Tokens().module(), own, plain)
        return len(own.sampler), len(plain.sampler)

    assert [outcome.result for outcome in run(DDP, script)] == [(12, 23)] * 2


class OnBothSources(LinearLoss):
    def _joined(self, batch):
        parts = [part for part in batch.values() if part is not None]
        return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}

    def loss_counts(self, batch):
        return super().loss_counts(self._joined(batch))

    def loss_terms(self, batch):
        return super().loss_terms(self._joined(batch))


LONG, SHORT = [(i, i + 1.0) for i in range(7)], [(7 + i, 2.0) for i in range(4)]


@on(ONE_DEVICE, DDP, ZERO_2)
@pytest.mark.parametrize(
    ("mode", "windows"),
    [
        ("max_size", [LONG[:4] + SHORT, LONG[4:]]),
        ("min_size", [LONG[:4] + SHORT]),
        ("max_size_cycle", [LONG[:4] + SHORT, LONG[4:] + SHORT[:3]]),
    ],
)
def test_combined_loaders_are_exact(layout, mode, windows):
    task = Linear(11, OnBothSources)

    def script(trainer, rank):
        loaders = {name: DataLoader(rows, collate_fn=task.collate) for name, rows in (("a", LONG), ("b", SHORT))}
        trainer.fit(task.module(), CombinedLoader(loaders, mode))

    assert_updates(run(layout, script, accumulate_grad_batches=4 // layout.ranks, max_epochs=2), task, windows * 2)


def test_a_cycled_loader_with_nothing_on_one_rank_is_refused():
    task = Linear(11, OnBothSources)

    def script(trainer, rank):
        loaders = {name: DataLoader(rows, collate_fn=task.collate) for name, rows in (("a", LONG), ("b", SHORT[:1]))}
        trainer.fit(task.module(), loaders)

    assert_all_raise(run(DDP, script, may_fail=True), ValueError, 'mode="max_size"')


@on(ONE_DEVICE, DDP)
def test_loaders_may_be_reloaded_each_epoch(layout):
    class Growing(LM):
        def train_dataloader(self):
            return DataLoader(ROWS[: 3 + 4 * self.current_epoch], collate_fn=pad)

    arguments = {"accumulate_grad_batches": 4 // layout.ranks, "max_epochs": 2, "reload_dataloaders_every_n_epochs": 1}
    outcomes = run(layout, lambda trainer, rank: trainer.fit(Tokens(Growing).module()), **arguments)
    assert_updates(outcomes, Tokens(), [ROWS[:3], ROWS[:4], ROWS[4:7]])
