"""What is reported of a set does not depend on the batch size or the ranks."""

import random

import pytest
import torch
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric, SumMetric

from lit_loss import LossTerm
from tests.harness.layouts import DDP, DDP_3, ENGINES, ONE_DEVICE, ZERO_3, on
from tests.harness.reference import network_at, rows_of
from tests.harness.runs import Unsized, claiming, evaluate, fit, loader_of, run
from tests.harness.tasks import (
    LM,
    StockLM,
    Tokens,
    each_reduction,
    pad,
    ragged_row,
    ragged_shards,
    weighted_row,
)


def expected_of(task, rows, stage="val", suffix="", weights=None):
    net = network_at(task, weights)
    loss = task.objective(net, rows).item()
    values = {"loss": loss, "tokens": loss, "perplexity": task.perplexity(net, rows)}
    return pytest.approx({f"{stage}_{name}{suffix}": value for name, value in values.items()}, rel=1e-6)


def some_rows(count, seed=0):
    rng = random.Random(seed)
    return [ragged_row(rng) for _ in range(count)]


@on(*ENGINES, DDP_3)
@pytest.mark.parametrize(("stage", "prefix"), [("validate", "val"), ("test", "test")])
@pytest.mark.parametrize("batch_size", [1, 4])
def test_the_batch_size_and_the_ranks_change_nothing(layout, stage, prefix, batch_size):
    rows = some_rows(23)

    def script(trainer, rank):
        return getattr(trainer, stage)(Tokens().module(), DataLoader(rows, batch_size, collate_fn=pad), verbose=False)

    for outcome in run(layout, script):
        assert outcome.result == [expected_of(Tokens(), rows, prefix)]


@on(ONE_DEVICE, DDP)
@each_reduction
def test_the_loss_follows_the_options_and_the_perplexity_ignores_them(layout, options):
    task = Tokens(options=options | {"label_smoothing": 0.2, "z_loss": 0.1}, columns=16)
    shards = ragged_shards(layout.ranks, [19, 3], make_row=weighted_row)
    for outcome in evaluate(layout, task, shards):
        assert outcome.result == expected_of(task, rows_of(shards))


@on(DDP, ZERO_3)
@pytest.mark.parametrize("lengths", [[11, 2], [0, 9], [3, 0]], ids=str)
@pytest.mark.parametrize("as_loader", [loader_of, Unsized, claiming(4)], ids=["sized", "unsized", "wrong_length"])
def test_ranks_may_have_any_number_of_batches(layout, lengths, as_loader):
    shards = ragged_shards(2, lengths)
    for outcome in evaluate(layout, Tokens(), shards, as_loader=as_loader):
        assert outcome.result == expected_of(Tokens(), rows_of(shards))


@on(ONE_DEVICE, DDP, ZERO_3)
def test_several_loaders_are_reported_apart_while_training(layout):
    sets, shards = [some_rows(7), some_rows(1, seed=1), some_rows(20, seed=2)], ragged_shards(1, 4)

    def script(trainer, rank):
        validation = [DataLoader(rows, 2, collate_fn=pad) for rows in sets]
        trainer.fit(Tokens().module(), DataLoader(rows_of(shards), 8, collate_fn=pad), validation)

    for outcome in run(layout, script, max_epochs=2, num_sanity_val_steps=2):
        assert len(outcome.validations) == 2
        for index, rows in enumerate(sets):
            suffix = f"/dataloader_idx_{index}"
            found = {name: value for name, value in outcome.validations[-1].items() if name.endswith(suffix)}
            assert found == expected_of(Tokens(), rows, suffix=suffix, weights=outcome.weights[-1])


@on(ONE_DEVICE, DDP)
@pytest.mark.parametrize("limit", [2, 0.5])
def test_limit_val_batches_counts_each_ranks_batches(layout, limit):
    shards = ragged_shards(layout.ranks, [4, 3])
    for outcome in evaluate(layout, Tokens(), shards, limit_val_batches=limit):
        assert outcome.result == expected_of(Tokens(), rows_of([shard[:2] for shard in shards]))


@on(ONE_DEVICE, DDP)
def test_evaluation_never_calls_loss_counts_and_may_skip_normalized_loss(layout):
    class Generates(LM):
        def loss_counts(self, batch):
            raise AssertionError

        def test_step(self, batch):
            self.log("rows", float(len(batch["labels"])), reduce_fx="sum", sync_dist=True, batch_size=1)

    shards = ragged_shards(layout.ranks, [3, 1])
    assert evaluate(layout, Tokens(Generates), shards)[0].result == expected_of(Tokens(), rows_of(shards))
    (outcome, *_) = evaluate(layout, Tokens(Generates), shards, stage="test")
    assert outcome.result == {"rows": len(rows_of(shards))}
    assert not outcome.warned("empty")


@on(DDP, ZERO_3)
@pytest.mark.parametrize("base", [LM, StockLM])
def test_fillers_stay_out_of_the_users_own_metrics(layout, base):
    class Measures(base):
        def __init__(self, task):
            super().__init__(task)
            self.mean, self.rows = MeanMetric(), SumMetric()

        def validation_step(self, batch):
            first_ids = self.net(batch["input_ids"])[:, 0, 0] * 0 + batch["input_ids"][:, 0]
            self.mean.update(first_ids)
            self.rows.update(len(first_ids))
            self.log_dict({"metric": self.mean, "rows": self.rows})
            self.log("logged", first_ids.mean(), batch_size=len(first_ids), sync_dist=True)

    shards = ragged_shards(2, [6, 1])
    first_ids = torch.tensor([row["input_ids"][0] for row in rows_of(shards)]).float()
    expected = {"metric": first_ids.mean().item(), "logged": first_ids.mean().item(), "rows": len(first_ids)}
    for outcome in evaluate(layout, Tokens(Measures), shards):
        assert outcome.result == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("weight", [None, 0.5])
def test_a_pass_that_is_not_part_of_the_objective_stays_out_of_the_perplexity(weight):
    class AlsoProbes(LM):
        def validation_step(self, batch):
            self.loss_terms(batch | {"input_ids": batch["input_ids"] * 0})
            term = self.loss_terms(batch)["tokens"]
            return self.normalized_loss(
                {"tokens": term if weight is None else LossTerm(weight * term.total, term.count)}
            )

    shards = ragged_shards(1, 3)
    expected = Tokens().perplexity(network_at(Tokens()), rows_of(shards))
    assert evaluate(ONE_DEVICE, Tokens(AlsoProbes), shards)[0].result["val_perplexity"] == pytest.approx(expected)


def test_is_filler_tells_a_step_which_batches_to_leave_out():
    class Notes(LM):
        def validation_step(self, batch):
            self.seen.append((self.is_filler, self.trainer.strategy.is_filler))
            return super().validation_step(batch)

    outcomes = fit(DDP, Tokens(Notes), ragged_shards(2, 1), validation=ragged_shards(2, [1, 3]))
    assert [outcome.result for outcome in outcomes] == [
        [(False, False), (True, True), (True, True)],
        [(False,) * 2] * 3,
    ]
