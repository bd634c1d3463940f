"""``PackedBatchSampler`` and the collators, alone and in a Trainer."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from lit_loss.data import PackedBatchSampler, collate_packed, collate_padded
from tests.harness.diffusion import Diffusion, assert_exact_with_noise
from tests.harness.exactness import assert_exact, assert_updates
from tests.harness.layouts import DDP, DDP_3, ENGINES, ONE_DEVICE, ZERO_3, on
from tests.harness.runs import assert_all_raise, run
from tests.harness.tasks import Attending, each_reduction, ragged_row, ragged_shards, row_of, weighted_row


def epoch_of(lengths, max_tokens, ranks, epoch=0, **options):
    samplers = [PackedBatchSampler(lengths, max_tokens, num_replicas=ranks, rank=r, **options) for r in range(ranks)]
    for sampler in samplers:
        sampler.set_epoch(epoch)
    shards = [list(sampler) for sampler in samplers]
    assert len({*map(len, samplers), *map(len, shards)}) == 1
    return shards


@pytest.mark.parametrize("seed", range(40))
def test_every_document_comes_once_in_a_length_that_is_the_same_on_every_rank_and_epoch(seed):
    rng = random.Random(seed)
    max_tokens, ranks = rng.choice([1, 7, 64]), rng.randint(1, 5)
    lengths = [rng.randint(rng.choice([0, max_tokens // 2]), max_tokens) for _ in range(rng.choice([0, 1, 9, 200]))]
    epochs = [epoch_of(lengths, max_tokens, ranks, epoch, seed=seed) for epoch in range(3)]
    assert len({len(shards[0]) for shards in epochs}) == 1
    for shards in epochs:
        packs = list(itertools.chain(*shards))
        assert sorted(itertools.chain(*packs)) == list(range(len(lengths)))
        assert all(sum(lengths[i] for i in pack) <= max_tokens for pack in packs)
        assert all(all(shard[:-1]) for shard in shards)


LENGTHS = np.random.RandomState(0).lognormal(3, 1, 500).astype(int).clip(1, 256)


def test_the_epoch_and_the_seed_change_the_order_and_the_batch_mates():
    def packs(*args, **options):
        return [frozenset(pack) for pack in epoch_of(LENGTHS, 256, 1, *args, **options)[0]]

    assert packs(0) == packs(0) != packs(0, seed=1)
    assert len(set(packs(0)) & set(packs(1))) < len(packs(0)) / 4
    assert packs(0, shuffle=False) == packs(1, shuffle=False)


@pytest.mark.parametrize("ranks", [2, 3, 4, 6])
def test_an_update_holds_the_same_documents_on_any_ranks_and_no_rank_is_left_empty(ranks):
    def windows(shards, accumulation):
        starts = range(0, len(shards[0]), accumulation)
        return [{i for shard in shards for pack in shard[s : s + accumulation] for i in pack} for s in starts]

    shards = epoch_of(LENGTHS, 256, ranks)
    assert windows(shards, 12 // ranks) == windows(epoch_of(LENGTHS, 256, 1), 12)
    assert all(map(all, shards))


@pytest.mark.parametrize(("mean", "spread"), [(5, 1.5), (6, 1), (7, 0.5), (7.5, 1)])
def test_log_normal_lengths_fill_99_percent(mean, spread):
    lengths = np.random.RandomState(0).lognormal(mean, spread, 100_000).astype(int).clip(1, 4096)
    sampler = PackedBatchSampler(lengths, 4096, num_replicas=8, rank=0)
    assert sampler.fill >= lengths.sum() / (8 * len(sampler) * 4096) >= 0.99


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"lengths": [3, 9, 12]}, "Document 1 has 9 tokens"),
        ({"lengths": [-1]}, "Document 0 has -1"),
        ({"lengths": [1.5]}, "one integer a document"),
        ({"max_tokens": 0}, "at least 1"),
        ({"num_replicas": 2, "rank": 2}, "rank < num_replicas"),
        ({"num_replicas": 2}, "both or neither"),
    ],
)
def test_what_cannot_be_packed_is_refused(arguments, text):
    with pytest.raises(ValueError, match=text):
        PackedBatchSampler(**{"lengths": [3], "max_tokens": 8} | arguments)


def fit_packed(layout, rows, max_tokens, sampler_options=None, **arguments):
    def script(trainer, _):
        sampler = PackedBatchSampler([len(row["labels"]) for row in rows], max_tokens, **sampler_options or {})
        loader = DataLoader(rows, batch_sampler=sampler, collate_fn=lambda batch: batch[0] and collate_packed(batch))
        trainer.fit(Attending().module(), loader, loader)
        return trainer.estimated_stepping_batches

    return run(layout, script, **arguments)


@on(*ENGINES, DDP_3)
@pytest.mark.parametrize("is_splittable", [True, False])
def test_a_plain_loader_needs_no_flag_and_takes_the_steps_that_were_planned(layout, is_splittable):
    rng = random.Random(0)
    rows = [ragged_row(rng) if is_splittable else row_of(12, rng) for _ in range(31)]
    outcomes = fit_packed(layout, rows, 16, accumulate_grad_batches=6 // layout.ranks, max_epochs=2)
    epochs = [epoch_of([len(row["labels"]) for row in rows], 16, 1, epoch)[0] for epoch in range(2)]
    windows = [[rows[i] for pack in e[s : s + 6] for i in pack] for e in epochs for s in range(0, len(e), 6)]
    assert_updates(outcomes, Attending(), windows)
    assert all(outcome.result == outcome.global_step and not outcome.warned("length") for outcome in outcomes)


def test_a_sampler_that_would_give_every_rank_every_row_is_refused():
    rows = [row_of(3, random.Random(0))] * 4
    outcomes = fit_packed(DDP, rows, 8, {"num_replicas": 1, "rank": 0}, may_fail=True)
    assert_all_raise(outcomes, ValueError, "num_replicas=1", "Leave both out")


def test_two_documents_in_a_row_have_six_targets_and_do_not_see_each_other():
    module, first, edited = Attending().module(), [1, 2, 3], [4, 4, 4]
    batches = [collate_packed([document, [5, 6, 7, 8, 9]]) for document in (first, edited)]
    assert module.loss_counts(batches[0]) == {"tokens": 6}
    assert torch.equal(*(module.token_logits(batch)[0, 3:] for batch in batches))


@on(ONE_DEVICE, ZERO_3)
@each_reduction
@pytest.mark.parametrize("collate", [collate_packed, collate_padded])
def test_packed_and_padded_rows_give_the_update_of_the_reference(layout, options, collate):
    task = Attending(options=options, learning_rate=0.5)
    task.collate = collate
    assert_exact(layout, task, ragged_shards(layout.ranks, 2, make_row=weighted_row), 2)


def test_diffusion_noise_goes_by_document():
    shards = ragged_shards(
        2, 2, make_row=lambda rng: weighted_row(rng) | {"sample_id": torch.tensor(rng.randrange(99))}
    )
    assert_exact_with_noise(DDP, Diffusion({"block_size": 3, "reduction": "sequence_mean"}, collate_packed), shards, 2)


def test_a_collator_drops_strings_and_padding_and_stands_in_for_no_documents():
    document = {"text": "ab", "input_ids": [0, 7, 8], "attention_mask": [0, 1, 1], "group_id": 5}
    found = {key: values.tolist() for key, values in collate_packed([document]).items()}
    assert found == {"input_ids": [[7, 8]], "labels": [[7, 8]], "group_id": [[5, 5]], "position_ids": [[0, 1]]}
    assert collate_packed([])["labels"].tolist() == collate_padded([[]])["labels"].tolist() == [[-100]]


@pytest.mark.parametrize(
    ("documents", "text"),
    [
        ([{"text": "a"}], "Tokenize it first"),
        ([[[1, 2]]], "one row of integers"),
        ([{"input_ids": [1, 2], "labels": [1]}], "one value per token"),
        ([{"input_ids": [1], "meta": {"a": 1}}], "`meta` holds something other"),
        ([{"input_ids": [1], "group_id": 1}, [1]], "Only some documents"),
    ],
)
def test_what_cannot_be_collated_is_refused(documents, text):
    with pytest.raises(ValueError, match=text):
        collate_packed(documents)
