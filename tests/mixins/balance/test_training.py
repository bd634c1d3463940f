"""The mixin's updates and reports are those of one batch, in every layout."""

import itertools
import random

import pytest
import torch

from lit_loss import LossTerm, NormalizedLossMixin
from lit_loss.functional import balance_count, detailed_balance
from tests.harness.balance import Replay, Replayer, stored_row, stored_shards
from tests.harness.balance_reference import WEIGHTINGS, each_weighting
from tests.harness.exactness import FLOAT32, FLOAT64, assert_exact
from tests.harness.layouts import DDP, ONE_DEVICE, ZERO_2, ZERO_3, on
from tests.harness.meta import step_on_meta
from tests.harness.reference import network_at, rows_of
from tests.harness.runs import evaluate
from tests.harness.tasks import TaskModule, pad


def assert_exact_with_validation(layout, task, shards, validation, **arguments):
    for outcome in assert_exact(layout, task, shards, 3, validation=validation, **arguments):
        expected = task.objective(network_at(task, outcome.weights[-1]), rows_of(validation)).item()
        assert outcome.validations[-1]["val_loss"] == pytest.approx(expected, rel=FLOAT32)
        assert outcome.validations[-1]["val_balance"] == outcome.validations[-1]["val_loss"]


@pytest.mark.parametrize(
    ("layout", "weighting"),
    # An engine sees only whether the count is plain or keyed, so DeepSpeed, which is slow to start, takes one of each.
    [*itertools.product([ONE_DEVICE, DDP], WEIGHTINGS), *itertools.product([ZERO_2, ZERO_3], ["equal", "geometric"])],
    ids=lambda value: getattr(value, "name", value),
)
def test_uneven_ranks_train_and_validate_as_one_batch(layout, weighting):
    shards, validation = stored_shards(layout.ranks, [5, 2]), stored_shards(layout.ranks, [2, 3], seed=1)
    assert_exact_with_validation(layout, Replay(weighting), shards, validation)


@on(DDP)
@pytest.mark.parametrize("lamda", [2.0**-200, 2.0**200])
def test_an_extreme_lamda_is_exact_although_one_rank_holds_the_longest_trajectory(layout, lamda):
    rng = random.Random(0)
    shards = [[[stored_row(rng, length)] for length in lengths] for lengths in ([2, 7, 1], [3, 12])]
    assert_exact_with_validation(layout, Replay("geometric", lamda), shards, shards)


@pytest.mark.parametrize("weighting", ["geometric", "geometric_within"])
def test_float64_is_exact_to_its_own_rounding(weighting):
    assert_exact(ONE_DEVICE, Replay(weighting), stored_shards(1, 5), 3, precision="64-true", tolerance=FLOAT64)


def test_clipping_is_exact():
    assert_exact(ONE_DEVICE, Replay(learning_rate=1), stored_shards(1, 5), 3, clip=0.2)


@on(ZERO_3)
def test_a_rank_whose_rows_are_all_padding_keeps_in_step(layout):
    shards = [stored_shards(1, 2, length=3)[0], stored_shards(1, 2, length=0)[0]]
    assert_exact(layout, Replay(), shards, 2)


def test_log_z_may_replace_the_flows_and_the_batch_may_be_a_tuple():
    class Tuples(Replayer):
        def balance_lengths(self, batch):
            return batch[1]

        def balance_inputs(self, batch):
            inputs = super().balance_inputs({"states": batch[0], "log_rewards": batch[2]})
            return {"log_z": inputs.pop("log_flows")[:, 0]} | inputs

    task = Replay("TB", module_class=Tuples)
    task.collate = lambda rows: tuple(pad(rows).values())
    assert_exact(ONE_DEVICE, task, stored_shards(1, 5, length=2), 3)


def test_the_functions_serve_a_loss_of_ones_own():
    class Own(NormalizedLossMixin, TaskModule):
        def loss_counts(self, batch):
            return {"flow": balance_count(batch["lengths"], weighting="DB")}

        def loss_terms(self, batch):
            term = detailed_balance(*self.net(batch["states"]).unbind(-1), batch["log_rewards"], batch["lengths"])
            return {"flow": LossTerm(term.total / 2, term.count, coefficient=2)}

    assert_exact(ONE_DEVICE, Replay("DB", module_class=Own), stored_shards(1, 5), 3)


def test_log_rewards_escape_the_cast_to_half():
    class NotesRewards(Replayer):
        def balance_inputs(self, batch):
            self.seen += batch["log_rewards"].tolist()
            assert self.net[0].weight.dtype == torch.bfloat16
            assert self.seen == [row["log_rewards"] for row in rows_of(shards)]
            return super().balance_inputs(batch)

    shards = stored_shards(1, 1, length=2)
    (outcome,) = evaluate(ONE_DEVICE, Replay(module_class=NotesRewards), shards, precision="bf16-true")
    assert outcome.result["val_loss"] > 0


@pytest.mark.parametrize("is_training", [True, False])
@each_weighting
def test_the_step_reads_no_value_from_the_device(weighting, is_training):
    step_on_meta(Replay(weighting).module(), pad(rows_of(stored_shards(1, 3))), is_training=is_training)
