"""Losses of several terms: absent, empty, summed plainly or keyed."""

import random

import pytest
import torch
from torch import nn

from lit_loss import KeyedCount, LossTerm, NormalizedLossMixin
from tests.harness.exactness import assert_exact
from tests.harness.layouts import DDP, DDP_3, ENGINES, ONE_DEVICE, ZERO_0, ZERO_1, ZERO_2, ZERO_3, on
from tests.harness.linear import Linear, LinearLoss, gradients
from tests.harness.reference import network_at, rows_of
from tests.harness.runs import assert_all_raise, evaluate, fit
from tests.harness.tasks import LM, Task, TaskModule, Tokens, ragged_shards

COEFFICIENTS = {"left": 1.0, "right": 0.3}


class TwoHeadsModule(NormalizedLossMixin, TaskModule):
    def loss_counts(self, batch):
        return {name: len(inputs) for name, inputs in batch.items()}

    def loss_terms(self, batch):
        return {
            name: LossTerm(
                self.net[name](self.net["body"](inputs).tanh()).square().sum(), len(inputs), COEFFICIENTS[name]
            )
            for name, inputs in batch.items()
        }


class TwoHeads(Task):
    """A row is a head's name and its input. A microbatch runs only the heads that its rows name."""

    learning_rate = 0.5
    module_class = TwoHeadsModule

    def build(self):
        return nn.ModuleDict({"body": nn.Linear(3, 4), "left": nn.Linear(4, 2), "right": nn.Linear(4, 2)})

    def collate(self, rows):
        return {
            name: torch.stack([x for head, x in rows if head == name]) for name in sorted({head for head, _ in rows})
        }

    def terms(self, net, rows):
        batch = self.collate(rows)
        return {name: net[name](net["body"](x.double()).tanh()).square().sum(1).mean() for name, x in batch.items()}

    def objective(self, net, rows):
        return sum(COEFFICIENTS[name] * value for name, value in self.terms(net, rows).items())


class EveryHead(TwoHeads):
    def collate(self, rows):
        return {name: super(EveryHead, self).collate(rows).get(name, torch.zeros(0, 3)) for name in COEFFICIENTS}

    def terms(self, net, rows):
        return TwoHeads().terms(net, rows)


def head_shards(*ranks):
    """``"llr l"`` is two microbatches: one of two left rows and a right one, and one of a left row."""
    generator, names = torch.Generator().manual_seed(0), {"l": "left", "r": "right"}
    return [[[(names[c], torch.randn(3, generator=generator)) for c in batch] for batch in r.split()] for r in ranks]


MIXED = head_shards("llr r  l l  lr r  l  ll lr", "r ll  l lll  r r  r")


@on(*ENGINES)
def test_each_term_has_its_own_count_and_an_empty_one_is_not_logged(layout):
    outcome = assert_exact(layout, EveryHead(), MIXED[: layout.ranks], 2)[0]
    rows = rows_of([shard[:2] for shard in MIXED[: layout.ranks]])
    for name, value in TwoHeads().terms(network_at(TwoHeads()), rows).items():
        assert outcome.logged[f"train_{name}"][0] == (0, pytest.approx(value.item()))
    assert 1 in dict(outcome.logged["train_left"])
    assert 1 not in dict(outcome.logged["train_right"])


@on(ONE_DEVICE, DDP, DDP.with_options(find_unused_parameters=True), ZERO_0, ZERO_1, ZERO_2)
def test_ranks_may_hold_different_terms_and_use_different_parameters(layout):
    assert_exact(layout, TwoHeads(), MIXED[: layout.ranks], 2, epochs=2)


def test_zero_3_refuses_ranks_that_use_different_parameters():
    outcomes = fit(ZERO_3, TwoHeads(), head_shards("l", "r"), may_fail=True)
    assert_all_raise(outcomes, RuntimeError, "different parameters", "same submodules")


@on(ONE_DEVICE, DDP)
def test_a_parameter_that_no_rank_used_is_not_decayed(layout):
    class Decaying(TwoHeadsModule):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1, weight_decay=0.5)

    task = TwoHeads()
    task.module_class = Decaying
    old, new = fit(layout, task, head_shards("ll l", "l")[: layout.ranks], accumulate_grad_batches=2)[0].weights
    assert (new == old).tolist() == [False] * 26 + [True] * 10


@on(ONE_DEVICE, DDP)
def test_evaluation_sums_each_term_over_the_whole_set(layout):
    shards = MIXED[: layout.ranks]
    terms = TwoHeads().terms(network_at(TwoHeads()), rows_of(shards))
    expected = {f"val_{name}": value.item() for name, value in terms.items()}
    expected["val_loss"] = expected["val_left"] + 0.3 * expected["val_right"]
    for outcome in evaluate(layout, TwoHeads(), shards):
        assert outcome.result == pytest.approx(expected)


@on(*ENGINES)
def test_a_penalty_added_to_the_loss_keeps_its_scale(layout):
    class Penalized(LM):
        def training_step(self, batch):
            penalty = self.net(torch.arange(4)[None]).square().mean()
            return self.normalized_loss(self.loss_terms(batch)) + 0.5 * penalty

    class WithPenalty(Tokens):
        has_mixin = False  # the penalty is no term, so the logged loss leaves it out

        def objective(self, net, rows):
            return super().objective(net, rows) + 0.5 * net(torch.arange(4)[None]).square().mean()

    assert_exact(layout, WithPenalty(Penalized, learning_rate=1.0), ragged_shards(layout.ranks, [6, 3]), 4)


@on(*ENGINES)
def test_a_plain_sum_is_not_divided(layout):
    class Summed(LinearLoss):
        def loss_counts(self, batch):
            return {"items": None}

        def loss_terms(self, batch):
            return {"items": LossTerm(super().loss_terms(batch)["items"].total, None)}

    batches = [[(0, 1.0)], [(1, 2.0), (2, 3.0)], [(0, 4.0)]]
    shards = [batches[rank :: layout.ranks] for rank in range(layout.ranks)]
    for outcome in fit(layout, Linear(3, Summed), shards, accumulate_grad_batches=4):
        assert gradients(outcome) == [pytest.approx([5, 2, 3])]
        assert outcome.updates[0]["train_loss"] == pytest.approx(10)


@on(*ENGINES, DDP_3)
def test_a_keyed_term_is_the_weighted_mean_over_the_windows_keys(layout):
    class Keyed(LinearLoss):
        def loss_counts(self, batch):
            keys = batch["slots"] % 4
            return {"items": KeyedCount(keys, torch.ones_like(keys), 0.5**keys)}

        def loss_terms(self, batch):
            totals = self.net(batch["slots"])[:, 0] * batch["values"]
            return {"items": LossTerm(totals, self.loss_counts(batch)["items"])}

    class ByKey(Linear):
        def objective(self, net, rows):
            keys = {slot % 4 for slot, _ in rows}
            means = {key: Linear.objective(self, net, [row for row in rows if row[0] % 4 == key]) for key in keys}
            return sum(0.5**key * mean for key, mean in means.items()) / sum(0.5**key for key in keys)

    task = ByKey(9, Keyed)
    shards = ragged_shards(layout.ranks, [5, 3, 4], make_row=lambda rng: (rng.randrange(9), rng.uniform(1, 3)))
    assert_exact(layout, task, shards, 2)
    expected = task.objective(network_at(task), rows_of(shards)).item()
    assert evaluate(layout, task, shards)[0].result["val_loss"] == pytest.approx(expected)


@on(ONE_DEVICE, DDP)
def test_counts_stay_exact_beyond_what_float32_holds(layout):
    class Huge(LinearLoss):
        def loss_counts(self, batch):
            return {"items": batch["slots"].sum() * 2**24 + 1}

        def loss_terms(self, batch):
            return {"items": LossTerm(self.net(batch["slots"]).sum() * 2**24, self.loss_counts(batch)["items"])}

    batches = [[(1, 0.0)], [(0, 0.0)], [(0, 0.0)]]
    shards = [batches[rank :: layout.ranks] for rank in range(layout.ranks)]
    (update,) = fit(layout, Linear(2, Huge), shards, accumulate_grad_batches=3)[0].updates
    assert update["train_loss"] == 3 * 2**24 / (2**24 + 3)


@on(ONE_DEVICE, DDP, ZERO_2)
def test_an_empty_microbatch_need_not_run_the_model(layout):
    class Lazy(LinearLoss):
        def loss_terms(self, batch):
            return super().loss_terms(batch) if len(batch["slots"]) else {}

    rng = random.Random(0)
    shards = [[[(rng.randrange(4), 1.0) for _ in range(n)] for n in rank] for rank in ([2, 0, 0, 1], [0, 0, 3, 0])]
    assert_exact(layout, Linear(module_class=Lazy), shards[: layout.ranks], 2)
