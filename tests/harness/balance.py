"""Stored trajectories, scored by a small network."""

from dataclasses import dataclass

import torch
from torch import nn

from lit_loss import BalanceLossMixin
from tests.harness.balance_reference import Trajectory, balance_loss
from tests.harness.tasks import Task, TaskModule, ragged_shards


class Replayer(BalanceLossMixin, TaskModule):
    def __init__(self, task):
        super().__init__(task, weighting=task.weighting, lamda=task.lamda, on_nonfinite=task.on_nonfinite)

    def balance_inputs(self, batch):
        log_pf, log_pb, log_flows = self.net(batch["states"]).unbind(-1)
        return {"log_pf": log_pf, "log_pb": log_pb, "log_flows": log_flows, "log_rewards": batch["log_rewards"]}


@dataclass
class Replay(Task):
    weighting: str = "geometric"
    lamda: float = 0.9
    module_class: type = Replayer
    on_nonfinite: str = "raise"
    learning_rate: float = 0.05

    def build(self):
        return nn.Sequential(nn.Embedding(7, 4), nn.Tanh(), nn.Linear(4, 3))

    def objective(self, net, rows):
        trajectories = [Trajectory(*net(row["states"]).unbind(-1), row["log_rewards"].double()) for row in rows]
        return balance_loss(trajectories, self.weighting, self.lamda)


def stored_row(rng, length=None):
    length = rng.choice([0, 1, 1, 2, 3, 6]) if length is None else length
    states = torch.tensor([rng.randrange(7) for _ in range(length)], dtype=torch.long)
    return {"states": states, "lengths": torch.tensor(length), "log_rewards": torch.tensor(rng.uniform(1, 5))}


def stored_shards(ranks, microbatches, *, seed=0, length=None):
    return ragged_shards(ranks, microbatches, seed=seed, make_row=lambda rng: stored_row(rng, length))
