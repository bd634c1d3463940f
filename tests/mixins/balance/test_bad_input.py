"""Bad input is refused with its cause, on every rank."""

import math
from unittest.mock import patch

import pytest
import torch

from lit_loss import BalanceLossMixin, KeyedCount
from lit_loss.functional import balance_count, subtrajectory_balance, trajectory_balance
from tests.harness.balance import Replay, Replayer, stored_shards
from tests.harness.balance_reference import each_weighting, padded, random_trajectories
from tests.harness.exactness import SKIPPED, assert_updates
from tests.harness.layouts import DDP, ONE_DEVICE, ZERO_3, on
from tests.harness.reference import windows_of
from tests.harness.runs import assert_all_raise, evaluate, fit

GOOD = padded(random_trajectories(3, 1))


@pytest.mark.parametrize(
    ("changes", "kind", "text"),
    [
        ({"weighting": "tb"}, ValueError, "weighting must be one of"),
        *[({"lamda": lamda}, ValueError, "above 0") for lamda in (0, -1, math.inf, math.nan, "0.9")],
        ({"lengths": [3, 1]}, TypeError, "tensor of integers.*a list"),
        ({"lengths": torch.ones(2)}, TypeError, "tensor of integers.*float32"),
        ({"lengths": torch.ones(2, dtype=torch.bool)}, TypeError, "tensor of integers"),
        ({"lengths": torch.ones(2, 3, dtype=torch.long)}, ValueError, "Sum a mask"),
        ({"lengths": torch.tensor([4, 1])}, ValueError, "between 0 and 3"),
        ({"lengths": torch.tensor([3, -1])}, ValueError, "between 0 and 3"),
        ({"log_pf": torch.zeros(3, 2)}, ValueError, "`log_pf` has shape.*Transpose"),
        ({"log_pf": torch.zeros(2, 3, 5)}, ValueError, r"must be \[2, steps\].*each action taken"),
        ({"log_pf": None}, TypeError, "`log_pf` must be a tensor of floats"),
        ({"log_pb": torch.zeros(2, 2)}, ValueError, "0 for an exit"),
        ({"log_flows": torch.zeros(2, 4)}, ValueError, "none for the last state"),
        ({"log_rewards": torch.zeros(2, 1)}, ValueError, r"`log_rewards` has shape \[2, 1\], but must be \[2\]"),
        ({"log_rewards": torch.tensor([1, 0])}, TypeError, "`log_rewards` must be a tensor of floats"),
    ],
)
def test_a_function_names_the_argument(changes, kind, text):
    with pytest.raises(kind, match=text):
        subtrajectory_balance(**GOOD | changes)


def test_log_z_must_not_broadcast_across_rows():
    with pytest.raises(ValueError, match="one number, or one for each trajectory"):
        trajectory_balance(GOOD["log_pf"], None, torch.zeros(2, 1), GOOD["log_rewards"], GOOD["lengths"])


def test_a_negative_length_is_not_counted():
    with pytest.raises(ValueError, match="holds -2"):
        balance_count(torch.tensor([1, -2]))


def without_reading():
    """Makes the functions treat lengths on the host as they treat those on a GPU."""
    return patch("torch.compiler.is_compiling", lambda: True)


@each_weighting
def test_a_bad_length_that_cannot_be_read_spoils_the_total(weighting):
    with without_reading():
        term = subtrajectory_balance(**GOOD | {"lengths": torch.tensor([4, 1])}, weighting=weighting)
    assert term.local_value().isnan()


def spoiled_shards(ranks, **changes):
    """Only the last rank's first microbatch is bad."""
    shards = stored_shards(ranks, 2, length=2)
    shards[-1][0] = [row | {key: torch.tensor(value) for key, value in changes.items()} for row in shards[-1][0]]
    return shards


class Unread(Replayer):
    def loss_terms(self, batch):
        with without_reading():
            return super().loss_terms(batch)


@pytest.mark.parametrize(
    ("layout", "module_class", "changes", "text"),
    [
        (DDP, Replayer, {"lengths": -1}, "give padding 0"),
        (ZERO_3, Replayer, {"lengths": 3}, "between 0 and 2"),
        (DDP, Unread, {"lengths": 3}, "between 0 and 2"),
        (DDP, Replayer, {"log_rewards": [1.0]}, "one for each trajectory"),
        (DDP, Replayer, {"log_rewards": -math.inf}, "A reward must be above 0"),
    ],
)
def test_one_ranks_bad_batch_stops_all_before_the_update(layout, module_class, changes, text):
    shards = spoiled_shards(2, **changes)
    outcomes = fit(layout, Replay(module_class=module_class), shards, accumulate_grad_batches=2, may_fail=True)
    assert_all_raise(outcomes, ValueError, text)
    assert not outcomes[0].updates


@on(DDP)
@pytest.mark.parametrize(
    ("changes", "text"), [({"lengths": -1}, "between 0 and 2"), ({"log_rewards": math.nan}, "NaN")]
)
def test_one_ranks_bad_batch_stops_all_in_evaluation(layout, changes, text):
    assert_all_raise(evaluate(layout, Replay(), spoiled_shards(2, **changes), may_fail=True), ValueError, text)


def test_a_window_with_a_reward_of_zero_can_be_skipped():
    task, shards = Replay(on_nonfinite="skip"), spoiled_shards(1, log_rewards=-math.inf)
    assert_updates(fit(ONE_DEVICE, task, shards), task, [SKIPPED, windows_of(shards, 1)[1]])


@on(DDP)
@pytest.mark.parametrize(
    ("spoil", "kind", "text"),
    [
        (lambda inputs: tuple(inputs.values()), TypeError, "by name, but gave a tuple"),
        (lambda inputs: None, TypeError, "gave a NoneType"),
        (lambda inputs: {"log_z": inputs.pop("log_flows")} | inputs, ValueError, 'only with weighting="TB"'),
    ],
)
def test_inputs_must_have_their_names(layout, spoil, kind, text):
    class Misnames(Replayer):
        def balance_inputs(self, batch):
            inputs = super().balance_inputs(batch)
            return spoil(inputs) if self.global_rank else inputs

    assert_all_raise(fit(layout, Replay(module_class=Misnames), spoiled_shards(2), may_fail=True), kind, text)


def test_a_batch_without_lengths_names_its_keys():
    shards = [[[{"states": torch.tensor([1])}]]]
    assert_all_raise(fit(ONE_DEVICE, Replay(), shards, may_fail=True), ValueError, "['states']", "`balance_lengths`")


def test_options_are_checked_before_any_batch():
    assert_all_raise(fit(ONE_DEVICE, Replay(lamda=0), [[]], may_fail=True), ValueError, "lamda must be")


def test_the_missing_method_is_named():
    with pytest.raises(NotImplementedError, match="balance_inputs"):
        BalanceLossMixin().loss_terms({})


@pytest.mark.parametrize(
    ("log_weights", "text"),
    [([0.0, math.inf], "not finite"), ([1.0, 2.0], "two weights, 1 · exp(1.0) and"), ([1.0, 1.0], "announced")],
)
def test_a_keys_log_weight_is_checked_as_its_weight_is(log_weights, text):
    class Announces(Replayer):
        def loss_counts(self, batch):
            sizes, rows = torch.tensor([1, 1]), len(batch["lengths"])
            return {"balance": KeyedCount(sizes, torch.tensor([rows, 0]), log_weights=torch.tensor(log_weights))}

    outcomes = fit(ONE_DEVICE, Replay(module_class=Announces), stored_shards(1, 1, length=1), may_fail=True)
    assert_all_raise(outcomes, ValueError, text)
