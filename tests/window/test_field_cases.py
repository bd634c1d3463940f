"""Faults that people have reported against other trainers, each as a small scenario with its right result."""

import math
import random

import pytest
import torch
from torch.utils.data import DataLoader

from tests.harness.exactness import SKIPPED, assert_exact, assert_updates, relative_error
from tests.harness.layouts import DDP, ENGINES, ONE_DEVICE, TWO_RANKS, ZERO, ZERO_2, on
from tests.harness.linear import Linear, LinearLoss, gradients, one_slot_per_token
from tests.harness.reference import windows_of
from tests.harness.runs import Unsized, assert_all_raise, claiming, evaluate, fit, flatten, loader_of, run
from tests.harness.tasks import LM, VOCAB, Tokens, ragged_row, ragged_shards, row_of, shards_with


def assert_token_weights(layout, counts, accumulation, weight):
    task, shards = one_slot_per_token(*counts)
    for outcome in fit(layout, task, shards, accumulate_grad_batches=accumulation):
        assert gradients(outcome) == [pytest.approx([weight] * task.slots, rel=1e-5)]


def test_tokens_of_uneven_microbatches_weigh_the_same():
    assert_token_weights(ONE_DEVICE, [[1, 9]], 2, 1 / 10)
    assert_exact(ONE_DEVICE, Tokens(), shards_with([1, 9]), 2)


@on(*TWO_RANKS)
def test_tokens_of_uneven_ranks_weigh_the_same(layout):
    assert_token_weights(layout, [[1], [99]], 1, 1 / 100)
    assert_exact(layout, Tokens(), shards_with([1], [99]), 1)


@on(*TWO_RANKS)
def test_the_ranks_are_divided_out_once(layout):
    assert_token_weights(layout, [[3, 5], [7, 1]], 2, 1 / 16)


def test_labels_are_counted_after_the_shift():
    rows = [row_of(5, random.Random(seed), prompt=0) for seed in range(4)]
    (outcome,) = assert_exact(ONE_DEVICE, Tokens(), [[rows]], 1)
    assert outcome.updates[0]["train_tokens_seen"] == 16


@pytest.mark.parametrize("as_loader", [loader_of, Unsized])
def test_a_short_last_window_has_its_own_denominator(as_loader):
    task, shards = one_slot_per_token([5] * 6)
    (outcome,) = fit(ONE_DEVICE, task, shards, accumulate_grad_batches=4, as_loader=as_loader)
    first, last = gradients(outcome)
    assert first == pytest.approx([1 / 20] * 20 + [0] * 10, rel=1e-5)
    assert last == pytest.approx([0] * 20 + [1 / 10] * 10, rel=1e-5)


def test_one_value_is_logged_for_an_update():
    (outcome,) = fit(ONE_DEVICE, Linear(), [[[(0, 1.0)], [(1, 3.0)] * 3]], accumulate_grad_batches=2)
    assert outcome.logged["train_loss"] == [(0, 2.5)]


@on(*ZERO)
def test_the_accumulation_does_not_change_the_update(layout):
    rng = random.Random(0)
    rows = [ragged_row(rng) for _ in range(8)]
    changes = []
    for accumulation in (1, 2, 4):
        shards = [[half[i::accumulation] for i in range(accumulation)] for half in (rows[:4], rows[4:])]
        old, new = assert_exact(layout, Tokens(), shards, accumulation)[0].weights
        changes.append(new - old)
    assert max(relative_error(change, changes[0]) for change in changes) <= 1e-5


@on(*ENGINES)
def test_optimizer_hooks_and_the_scheduler_fire_once_per_update(layout):
    class Scheduled(LM):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            optimizer.step(closure)
            self.seen.append("optimizer_step")

        def on_before_zero_grad(self, optimizer):
            self.seen.append("zero_grad")

        def on_train_end(self):
            self.seen.append(self.lr_schedulers().last_epoch)

    for outcome in assert_exact(layout, Tokens(Scheduled), ragged_shards(layout.ranks, 8), 4):
        assert outcome.result == ["zero_grad", "optimizer_step"] * 2 + [2]
        assert outcome.hooks == {"on_before_optimizer_step": 2, "on_train_batch_end": 8}
        assert [step for step, _ in outcome.logged["train_loss"]] in ([0, 1], [])  # only rank 0 may have a logger


@on(*ZERO)
def test_every_microbatch_reaches_the_update(layout):
    shard = [[(slot, 1.0)] for slot in range(3)]
    for outcome in fit(layout, Linear(3), [shard, shard], accumulate_grad_batches=3):
        assert gradients(outcome) == [pytest.approx([1 / 3] * 3)]


@on(*ENGINES)
def test_clipping_sees_the_true_norm(layout):
    batches = [[(0, 6.0)], [(1, 8.0)]]
    shards = [batches[rank :: layout.ranks] for rank in range(layout.ranks)]
    for outcome in fit(layout, Linear(2), shards, accumulate_grad_batches=2, gradient_clip_val=1.0):
        assert outcome.updates[0]["train_grad_norm"] == pytest.approx(5)
        assert gradients(outcome) == [pytest.approx([0.6, 0.8], rel=1e-5)]


@on(*TWO_RANKS)
def test_empty_microbatches_add_nothing_to_the_denominator(layout):
    assert_token_weights(layout, [[0, 4], [0, 0]], 2, 1 / 4)
    assert_exact(layout, Tokens(), shards_with([0, 4], [0, 0]), 2)


class WithAdamW(LM):
    def configure_optimizers(self):
        self.adamw = torch.optim.AdamW(self.parameters(), lr=0.1, weight_decay=0.1)
        return [self.adamw], [{"scheduler": torch.optim.lr_scheduler.StepLR(self.adamw, 100), "interval": "step"}]

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx % 2:
            state = flatten([value for values in self.adamw.state.values() for value in values.values()])
            self.seen.append((state, self.lr_schedulers().last_epoch))


@on(*TWO_RANKS)
def test_an_empty_window_changes_nothing_but_the_step_count(layout):
    shards = shards_with([0, 4, 0, 0, 3, 1], [0, 0, 0, 0, 2, 0])
    outcomes = fit(layout, Tokens(WithAdamW), shards, accumulate_grad_batches=2)
    without = fit(layout, Tokens(WithAdamW), [s[:2] + s[4:] for s in shards], accumulate_grad_batches=2)
    assert outcomes[0].warned("update 1 is empty")
    assert [step for step, _ in outcomes[0].logged["train_loss"]] == [0, 2]
    for outcome in outcomes:
        (state_before, _), (state_after, scheduler_steps), _ = outcome.result
        assert torch.equal(outcome.weights[2], outcome.weights[1])
        assert torch.equal(state_after, state_before)
        assert (scheduler_steps, outcome.global_step) == (2, 3)
        assert torch.equal(outcome.weights[-1], without[0].weights[-1])


NAN_ON_RANK_1 = [[[(0, 1.0)], [(1, 2.0)], [(2, 3.0)], [(3, 1.0)]], [[(0, math.nan)], [(1, 1.0)], [(1, 5.0)]]]


@on(*TWO_RANKS)
def test_a_nan_on_one_rank_raises_on_all(layout):
    outcomes = fit(layout, Linear(), NAN_ON_RANK_1, accumulate_grad_batches=2, may_fail=True)
    assert_all_raise(outcomes, FloatingPointError, "update 0", "rank 1", 'on_nonfinite="skip"')


@on(*TWO_RANKS)
@pytest.mark.parametrize("clip", [None, 0.5])
def test_a_nan_on_one_rank_is_skipped_by_all_and_the_next_window_is_exact(layout, clip):
    task = Linear(options={"on_nonfinite": "skip"})
    outcomes = fit(layout, task, NAN_ON_RANK_1, accumulate_grad_batches=2, gradient_clip_val=clip)
    assert_updates(outcomes, task, [SKIPPED, windows_of(NAN_ON_RANK_1, 2)[1]], clip=clip)
    assert outcomes[0].warned("all ranks skip")


class SquareRoot(LinearLoss):
    def loss_terms(self, batch):  # finite at 0, where its gradient is not
        roots = (self.net(batch["slots"]) * 0).sqrt().sum() if batch["values"].sum() == 0 else 0
        term = super().loss_terms(batch)["items"]
        return {"items": type(term)(term.total + roots, term.count)}


@on(*ENGINES)
def test_a_finite_loss_with_a_nan_gradient_is_caught_too(layout):
    shards = [[[(0, 0.0)], [(1, 2.0)]]] * layout.ranks
    assert_all_raise(
        fit(layout, Linear(module_class=SquareRoot), shards, may_fail=True), FloatingPointError, "gradient"
    )
    task = Linear(module_class=SquareRoot, options={"on_nonfinite": "skip"})
    assert_updates(fit(layout, task, shards), task, [SKIPPED, [(1, 2.0)]])


@on(*TWO_RANKS)
@pytest.mark.parametrize("as_loader", [loader_of, Unsized])
def test_ranks_with_unequal_numbers_of_batches_lose_no_row(layout, as_loader):
    shards, validation = ragged_shards(2, [5, 3]), ragged_shards(2, [1, 2], seed=1)
    outcomes = assert_exact(
        layout, Tokens(), shards, 2, validation=validation, val_check_interval=2, as_loader=as_loader
    )
    assert len(outcomes[0].validations) == 2
    assert outcomes[0].validations == outcomes[1].validations


def test_a_length_that_overstates_loses_no_update():
    (outcome,) = assert_exact(ONE_DEVICE, Tokens(), ragged_shards(1, 9), 4, as_loader=claiming(10), epochs=2)
    assert outcome.global_step == 6


class GivenLosses(LM):
    """The loss of each token is its input id."""

    def forward(self, input_ids):
        likelihoods = (-input_ids.double()).exp().unsqueeze(-1)
        return torch.cat([likelihoods, ((1 - likelihoods) / (VOCAB - 1)).expand(-1, -1, VOCAB - 1)], dim=-1).log()


def with_losses(*losses):
    return {"input_ids": torch.tensor([*losses, 1]), "labels": torch.tensor([0] * len(losses) + [-100])}


@on(DDP, ZERO_2)
def test_sampler_padding_is_not_counted(layout):
    task, rows = Tokens(GivenLosses, shift=False), [with_losses(loss) for loss in (4, 1, 1)]

    def script(trainer, rank):
        return trainer.validate(task.module(), DataLoader(rows, collate_fn=task.collate), verbose=False)[0]

    for outcome in run(layout, script):
        assert outcome.result["val_loss"] == pytest.approx(2.0)


@pytest.mark.parametrize(("stage", "prefix"), [("validate", "val"), ("test", "test")])
def test_evaluation_weighs_tokens_not_batches(stage, prefix):
    shards = [[[with_losses(1)], [with_losses(3, 3, 3)]]]
    (outcome,) = evaluate(ONE_DEVICE, Tokens(GivenLosses, shift=False), shards, stage=stage)
    assert outcome.result[f"{prefix}_loss"] == pytest.approx(2.5)
    assert outcome.result[f"{prefix}_perplexity"] == pytest.approx(12.18, abs=0.005)


def test_an_empty_batch_does_not_change_the_evaluation():
    (batches,) = shards_with([5, 0, 3])
    with_empty, without = (evaluate(ONE_DEVICE, Tokens(), [shard])[0].result for shard in (batches, batches[::2]))
    assert with_empty == without
    assert set(without) == {"val_loss", "val_tokens", "val_perplexity"}


@on(ONE_DEVICE, DDP, ZERO_2)
@pytest.mark.parametrize("counts", [[0, 0], []], ids=["no_tokens", "no_batches"])
def test_an_empty_set_is_reported_as_empty(layout, counts):
    outcomes = evaluate(layout, Tokens(), shards_with(*[counts] * layout.ranks))
    assert all(outcome.result == {} for outcome in outcomes)
    assert outcomes[0].warned("is empty" if counts else "zero")
