"""The balance losses as functions."""

import itertools
import math

import pytest
import torch

from lit_loss import KeyedCount, LossTerm
from lit_loss.functional import balance_count, detailed_balance, subtrajectory_balance, trajectory_balance
from tests.harness.balance_reference import (
    Trajectory,
    assert_same,
    balance_loss,
    each_weighting,
    padded,
    random_trajectories,
)
from tests.harness.exactness import FLOAT32, FLOAT64

LENGTHS = (5, 1, 3, 0, 2, 5)
GEOMETRIC = ("geometric_within", "geometric")


def loss_of(trajectories, weighting, lamda=0.9, **padding):
    return subtrajectory_balance(**padded(trajectories, **padding), weighting=weighting, lamda=lamda).local_value()


def leaves_of(trajectories):
    return itertools.chain(*trajectories)


@pytest.mark.parametrize("padding", [{"fill": math.nan, "extra": 2}, {"fill": -math.inf}], ids=["nan", "minus_inf"])
@each_weighting
def test_a_loss_is_the_weighted_sum_over_every_piece(weighting, padding):
    rows = random_trajectories(*LENGTHS)
    assert_same(loss_of(rows, weighting, 0.7, **padding), balance_loss(rows, weighting, 0.7), leaves_of(rows), FLOAT64)


@each_weighting
def test_padding_gets_no_gradient(weighting):
    inputs = padded(random_trajectories(*LENGTHS), extra=1)
    floats = [values for values in inputs.values() if values.requires_grad]
    gradients = torch.autograd.grad(subtrajectory_balance(**inputs, weighting=weighting).local_value(), floats)
    for values, gradient in zip(floats, gradients, strict=True):
        assert values.isnan().any()
        assert not gradient[values.isnan()].any()


def test_trajectory_and_detailed_balance_are_two_of_the_weightings():
    rows = random_trajectories(*LENGTHS)
    inputs = padded(rows)
    assert_same(detailed_balance(**inputs).local_value(), balance_loss(rows, "DB"), leaves_of(rows), FLOAT64)
    found = trajectory_balance(log_z=inputs.pop("log_flows")[:, 0], **inputs).local_value()
    assert_same(found, balance_loss(rows, "TB"), leaves_of(rows), FLOAT64)


@pytest.mark.parametrize("shape", [(), (1,)])
def test_one_log_z_serves_every_row(shape):
    log_z = torch.full(shape, 0.3, dtype=torch.float64, requires_grad=True)
    rows = random_trajectories(*LENGTHS)
    inputs = {name: values for name, values in padded(rows).items() if name != "log_flows"}
    expected = balance_loss([row._replace(log_flows=log_z.expand(len(row.log_pf))) for row in rows], "TB")
    assert_same(trajectory_balance(log_z=log_z, **inputs).local_value(), expected, [log_z], FLOAT64)


def test_trajectory_balance_never_looks_at_the_inner_flows():
    rows = random_trajectories(*LENGTHS)
    inputs = padded(rows)
    inputs["log_flows"][:, 1:] = math.nan
    found = subtrajectory_balance(**inputs, weighting="TB").local_value()
    assert_same(found, balance_loss(rows, "TB"), leaves_of(rows), FLOAT64)


@each_weighting
def test_no_backward_policy_is_one_that_is_certain(weighting):
    rows = random_trajectories(*LENGTHS)
    found = subtrajectory_balance(**padded(rows) | {"log_pb": None}, weighting=weighting).local_value()
    expected = balance_loss([row._replace(log_pb=0 * row.log_pb) for row in rows], weighting)
    assert_same(found, expected, leaves_of(rows), FLOAT64)


@each_weighting
def test_the_weights_add_up_to_1(weighting):
    # With δ = 1 on one transition and 0 elsewhere, the loss is the weight of the pieces that hold it. Summed over
    # the transitions that counts a piece once per transition, and summed over neighbouring pairs once fewer.
    lengths = torch.tensor(LENGTHS)

    def loss(errors):
        zeros = torch.zeros_like(errors)
        return subtrajectory_balance(errors, None, zeros, zeros[:, 0], lengths, weighting=weighting).local_value()

    hessian = torch.autograd.functional.hessian(loss, torch.zeros(6, 5, dtype=torch.float64)).view(30, 30) / 2
    assert (hessian.trace() - hessian.diagonal(1).sum()).item() == pytest.approx(1, rel=FLOAT64)


@each_weighting
def test_a_mean_over_equally_large_ranks_is_wrong_for_three_weightings(weighting):
    rows = random_trajectories(1, 2, 5, 4)
    averaged = (loss_of(rows[:2], weighting) + loss_of(rows[2:], weighting)) / 2
    error = abs(averaged / loss_of(rows, weighting) - 1)
    assert error > 0.01 if weighting in ("DB", "equal", "geometric") else error <= FLOAT64


@pytest.mark.parametrize(("lamda", "limit"), [(1, "equal_within"), (1e-300, "ModifiedDB"), (1e300, "TB")])
def test_geometric_within_has_three_weightings_as_limits(lamda, limit):
    rows = random_trajectories(*LENGTHS)
    assert_same(loss_of(rows, "geometric_within", lamda), balance_loss(rows, limit), leaves_of(rows), FLOAT64)


@each_weighting
def test_exact_flows_give_zero_loss(weighting):
    """Every path through a 2 by 2 grid, whose flows are worked out backwards from the rewards."""
    rewards = {"start": 0.5, "left": 2.0, "right": 0.1, "end": 3.0}
    backward = {("start", "left"): 1, ("start", "right"): 1, ("left", "end"): 0.3, ("right", "end"): 0.7}
    flows = {}
    for state in reversed(rewards):
        flows[state] = rewards[state] + sum(p * flows[to] for (at, to), p in backward.items() if at == state)

    def trajectory(*states):
        moves = list(itertools.pairwise(states))
        forward = [backward[at, to] * flows[to] / flows[at] for at, to in moves]
        forward.append(rewards[states[-1]] / flows[states[-1]])
        parts = forward, [*map(backward.get, moves), 1], [*map(flows.get, states)], rewards[states[-1]]
        return Trajectory(*(torch.tensor(part, dtype=torch.float64).log() for part in parts))

    paths = [(), ("left",), ("right",), ("left", "end"), ("right", "end")]
    assert loss_of([trajectory("start", *path) for path in paths], weighting) < 1e-28


@pytest.mark.parametrize("lamda", [2.0**-100, 0.5, 2.0**100])
@pytest.mark.parametrize("weighting", GEOMETRIC)
def test_an_extreme_lamda_does_not_overflow(weighting, lamda):
    rows = random_trajectories(40, 3, 39, dtype=torch.float32)
    expected = balance_loss([Trajectory(*(part.double() for part in row)) for row in rows], weighting, lamda)
    assert_same(loss_of(rows, weighting, lamda, extra=30), expected, leaves_of(rows), FLOAT32)


@pytest.mark.parametrize("lamda", [0.25, 4])
@pytest.mark.parametrize("weighting", GEOMETRIC)
def test_a_long_trajectory_neither_overflows_nor_loses_digits(weighting, lamda):
    # δ is 0.7 per transition, so that a running sum grows large. The powers of λ are beyond float64.
    steps, log_pf = 1000, torch.full((1, 1000), 0.7)
    term = subtrajectory_balance(
        log_pf, None, 0 * log_pf, torch.zeros(1), torch.tensor([steps]), weighting=weighting, lamda=lamda
    )
    powers = {k: 4 ** (k if lamda > 1 else steps - k) for k in range(1, steps + 1)}
    weights = {k: power * (1 if weighting == "geometric" else steps - k + 1) for k, power in powers.items()}
    mean_square_size = sum(weight * k**2 for k, weight in weights.items()) / sum(weights.values())
    assert term.local_value().item() == pytest.approx(0.49 * mean_square_size, rel=FLOAT32)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@each_weighting
def test_half_precision_is_widened(weighting, dtype):
    rows = [Trajectory(*(300 * part for part in row)) for row in random_trajectories(*LENGTHS, dtype=dtype)]
    expected = balance_loss([Trajectory(*(part.double() for part in row)) for row in rows], weighting)
    with torch.autocast("cpu", dtype):
        found = loss_of(rows, weighting)
    assert expected > torch.finfo(torch.float16).max
    assert found.item() == pytest.approx(expected.item(), rel=FLOAT32)


@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (2, 0), (2, 3)])
@each_weighting
def test_nothing_to_score_gives_a_zero_that_has_a_gradient(weighting, shape):
    values = torch.full(shape, math.nan, requires_grad=True)
    lengths = torch.zeros(shape[0], dtype=torch.long)
    loss = subtrajectory_balance(values, values, values, values.sum(1), lengths, weighting=weighting).local_value()
    loss.backward()
    assert loss == 0
    assert not values.grad.any()
    count = balance_count(lengths, weighting=weighting)
    assert getattr(count, "counts", count).sum() == 0


def test_lengths_of_a_narrow_type_are_counted_in_full():
    assert balance_count(torch.tensor([200, 200], dtype=torch.uint8), weighting="equal") == 200 * 201


def test_log_weights_multiply_a_keys_weight_and_an_empty_key_has_no_say():
    logs = torch.tensor([5000, 5000 + math.log(3), 9000], dtype=torch.float64)
    count = KeyedCount(torch.arange(3), torch.tensor([1, 2, 0]), torch.tensor([2.0, 1.0, 1.0]), log_weights=logs)
    assert LossTerm(torch.tensor([1.0, 20.0, 0.0]), count).local_value().item() == pytest.approx((2 + 3 * 10) / 5)
