"""The hypergrid example: its rollouts, its config and its benchmark."""

import itertools
import logging
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from benchmarks import hypergrid as benchmark
from examples.hypergrid import VALIDATION, HypergridSampler, Network
from tests.harness.balance_reference import Trajectory, balance_loss
from tests.harness.command import CONFIGS, ON_CPU, in_table, lit_loss, printed, rows_of_table
from tests.harness.exactness import FLOAT32, assert_exact
from tests.harness.layouts import DDP, ONE_DEVICE, ZERO_2, ZERO_3, on
from tests.harness.reference import network_at
from tests.harness.tasks import Task

HEIGHT, EXIT = 4, 2
SMALL = [f"--model.height={HEIGHT}", "--model.width=32", "--model.learning_rate=0.02", "--data.val_size=16"]


class BySGD(HypergridSampler):
    def __init__(self, task):
        super().__init__(height=HEIGHT, width=8, learning_rate=task.learning_rate, weighting=task.weighting)
        self.net = task.network()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.learning_rate)


def log_policy(logits, allowed):
    return dict(zip(allowed, logits[allowed].log_softmax(0), strict=True))


def forward_policy(net, cell):
    return log_policy(net(torch.tensor(cell))[0], [axis for axis in (0, 1) if cell[axis] < HEIGHT - 1] + [EXIT])


def moved(cell, axis):
    return tuple(place + (i == axis) for i, place in enumerate(cell))


def reward(cell):
    return 0.6 if set(cell) <= {0, HEIGHT - 1} else 0.1  # a grid this small has no cell in the innermost band


def walk(net, update, sample_id):
    """One rollout, a cell at a time."""
    generator, cell, steps = np.random.default_rng([0, update, sample_id]), (0, 0), []
    while True:
        policy, draw = forward_policy(net, cell), generator.random()
        below = itertools.accumulate(log_prob.exp() for log_prob in policy.values())
        action = next(action for action, mass in zip(policy, below, strict=True) if draw < mass)
        log_flow = net(torch.tensor(cell))[2]
        if action == EXIT:
            steps.append((policy[EXIT], 0 * log_flow, log_flow))
            return Trajectory(*map(torch.stack, zip(*steps, strict=True)), torch.tensor(reward(cell)).double().log())
        cell = moved(cell, action)
        backward = log_policy(net(torch.tensor(cell))[1], [axis for axis in (0, 1) if cell[axis]])
        steps.append((policy[action], backward[action], log_flow))


def exit_probabilities(net):
    """By walking every path."""
    exits, open_paths = torch.zeros(HEIGHT, HEIGHT, dtype=torch.float64), [((0, 0), 0)]
    for cell, log_prob in open_paths:
        policy = forward_policy(net, cell)
        exits[cell] += (log_prob + policy.pop(EXIT)).exp().item()
        open_paths += [(moved(cell, axis), log_prob + value) for axis, value in policy.items()]
    return exits.flatten()


@dataclass
class OnPolicy(Task):
    """A row is an update's index and a sample's id. The reference draws its own rollouts."""

    weighting: str = "geometric"
    module_class = BySGD
    learning_rate = 0.1

    def build(self):
        return Network(2, HEIGHT, 8)

    def collate(self, rows):
        return torch.tensor([sample_id for _, sample_id in rows])

    def objective(self, net, rows):
        return balance_loss([walk(net, *row) for row in rows], self.weighting)


def dealt(layout, *windows):
    """The same rows for every layout. Of two ranks the second gets fewer microbatches, and none in the last window."""
    shards = [[], []]
    for update, microbatches in windows:
        for position, ids in enumerate(microbatches):
            shards[position % layout.ranks].append([(update, sample_id) for sample_id in ids])
    return shards[: layout.ranks]


@on(ONE_DEVICE, DDP, ZERO_2, ZERO_3)
def test_rollouts_updates_and_validation_are_the_same_in_every_layout(layout):
    task = OnPolicy()
    shards = dealt(
        layout, (0, [[0, 1, 2], [3], [4, 5], [6, 7, 8]]), (1, [[0, 9], [10], [11, 12], [13]]), (2, [[14, 15]])
    )
    validation = dealt(layout, (VALIDATION, [[0, 1], [2], [3, 4, 5]]))
    arguments = {"validation": validation, "val_check_interval": 4 // layout.ranks, "num_sanity_val_steps": 1}
    outcomes = assert_exact(layout, task, shards, 4 // layout.ranks, **arguments)

    net = network_at(task, outcomes[0].weights[2])
    rewards = torch.tensor([reward(cell) for cell in itertools.product(range(HEIGHT), repeat=2)])
    expected = {
        "val_loss": task.objective(net, [(VALIDATION, sample_id) for sample_id in range(6)]).item(),
        "val_l1": (exit_probabilities(net) - rewards / rewards.sum()).abs().sum().item(),
    }
    for outcome in outcomes:
        assert {name: outcome.validations[1][name] for name in expected} == pytest.approx(expected, rel=FLOAT32)


def test_rollouts_end_at_each_cell_as_often_as_computed():
    task, draws = OnPolicy(), 4000
    module, expected = task.module(), exit_probabilities(network_at(task))
    cells = module.roll_out(torch.arange(draws), update=0)["cells"][:, -1]
    frequencies = (cells[:, 0] * HEIGHT + cells[:, 1]).bincount(minlength=HEIGHT**2) / draws
    assert ((frequencies - expected).abs() < 4 * (expected * (1 - expected) / draws).sqrt()).all()
    assert module.exit_probabilities().tolist() == pytest.approx(expected.tolist(), rel=FLOAT32)


def test_the_config_trains_and_its_checkpoint_validates_alike():
    options = ["--config", CONFIGS / "hypergrid.yaml", *SMALL, *ON_CPU]
    output = lit_loss("fit", *options, "--data.train_size=64", "--trainer.max_epochs=1")
    validated = lit_loss("validate", f"--ckpt_path={printed(output, 'Checkpoint')}", *options)
    assert in_table(validated, "val_loss") == pytest.approx(float(printed(output, "Validation loss")), abs=5e-5)


def test_the_benchmark_finds_that_a_small_grid_is_learned(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["benchmark", "--seeds=1", *SMALL, "--data.train_size=320", *ON_CPU])
    try:
        benchmark.main()
    finally:
        logging.disable(logging.NOTSET)
    assert float(rows_of_table(capsys.readouterr().out)[0]["End / start"]) <= 0.25
