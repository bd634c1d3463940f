"""The balance losses, one piece at a time and with exact fractions for weights. Nothing here calls lit_loss."""

import math
from collections import Counter
from fractions import Fraction
from typing import NamedTuple

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

WEIGHTINGS = ("TB", "DB", "ModifiedDB", "equal_within", "equal", "geometric_within", "geometric")
each_weighting = pytest.mark.parametrize("weighting", WEIGHTINGS)


class Trajectory(NamedTuple):
    log_pf: torch.Tensor
    log_pb: torch.Tensor
    log_flows: torch.Tensor
    log_reward: torch.Tensor


def piece_weight(weighting, lamda, lengths):
    """A function from n and k to the weight of one piece of k transitions in a trajectory of n."""
    rows, lamda = len(lengths), Fraction(lamda)
    powers = [lamda**r for r in range(max(lengths))]
    within = {n: sum((n - r) * powers[r] for r in range(n)) for n in set(lengths)}
    pieces = Counter(k for n in lengths for start in range(n) for k in range(1, n - start + 1))
    return {
        "TB": lambda n, k: Fraction(k == n, rows),
        "DB": lambda n, k: Fraction(k == 1, sum(lengths)),
        "ModifiedDB": lambda n, k: Fraction(k == 1, rows * n),
        "equal_within": lambda n, k: Fraction(2, rows * n * (n + 1)),
        "equal": lambda n, k: Fraction(1, pieces.total()),
        "geometric_within": lambda n, k: powers[k - 1] / (rows * within[n]),
        "geometric": lambda n, k: powers[k - 1] / (sum(powers) * pieces[k]),
    }[weighting]


def balance_loss(trajectories, weighting, lamda=0.9):
    trajectories = [trajectory for trajectory in trajectories if len(trajectory.log_pf)]
    weight = piece_weight(weighting, lamda, [len(trajectory.log_pf) for trajectory in trajectories])
    loss = 0
    for log_pf, log_pb, log_flows, log_reward in trajectories:
        n, flows = len(log_pf), torch.cat([log_flows, log_reward[None]])
        for k in range(1, n + 1):
            errors = flows[:-k] + log_pf.unfold(0, k, 1).sum(1) - log_pb.unfold(0, k, 1).sum(1) - flows[k:]
            loss = loss + float(weight(n, k)) * errors.square().sum()
    return loss


def random_trajectories(*lengths, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)

    def draw(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype).requires_grad_()

    return [Trajectory(draw(n), draw(n), draw(n), draw()) for n in lengths]


def padded(trajectories, *, fill=math.nan, extra=0):
    """The trajectories as the functions' arguments, with ``extra`` columns that no row reaches."""
    *columns, log_rewards = zip(*trajectories, strict=True)
    columns = [torch.nn.functional.pad(pad_sequence(c, True, fill), (0, extra), value=fill) for c in columns]
    lengths = torch.tensor([len(trajectory.log_pf) for trajectory in trajectories])
    values = *columns, torch.stack(log_rewards).masked_fill(lengths == 0, fill), lengths
    return dict(zip(("log_pf", "log_pb", "log_flows", "log_rewards", "lengths"), values, strict=True))


def value_and_gradient(loss, leaves):
    gradients = torch.autograd.grad(loss, list(leaves), materialize_grads=True, retain_graph=True)
    return loss.detach().double(), torch.cat([gradient.flatten() for gradient in gradients]).double()


def assert_same(found, expected, leaves, tolerance):
    """Two losses have the same value and gradient, within a relative L2 error."""
    leaves = list(leaves)
    for ours, theirs in zip(value_and_gradient(found, leaves), value_and_gradient(expected, leaves), strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()
