"""A task whose gradient can be read off: token ``i`` has loss ``value · weight[i]``, and every weight starts at 1."""

from dataclasses import dataclass, field

import torch
from torch import nn

from lit_loss import LossTerm, NormalizedLossMixin
from tests.harness.tasks import Task, TaskModule


class LinearLoss(NormalizedLossMixin, TaskModule):
    def __init__(self, task):
        super().__init__(task, **task.options)

    def loss_counts(self, batch):
        return {"items": len(batch["slots"])}

    def loss_terms(self, batch):
        return {"items": LossTerm((self.net(batch["slots"])[:, 0] * batch["values"]).sum(), len(batch["slots"]))}


@dataclass
class Linear(Task):
    """A row is a ``(slot, value)`` pair."""

    slots: int = 4
    module_class: type = LinearLoss
    options: dict = field(default_factory=dict)
    learning_rate = 1.0

    def build(self):
        return nn.Embedding.from_pretrained(torch.ones(self.slots, 1), freeze=False)

    def collate(self, rows):
        slots, values = [slot for slot, _ in rows], [value for _, value in rows]
        return {"slots": torch.tensor(slots, dtype=torch.long), "values": torch.tensor(values, dtype=torch.float32)}

    def objective(self, net, rows):
        return sum(net.weight[slot, 0] * value for slot, value in rows) / len(rows)


def one_slot_per_token(*counts):
    """The task and its shards, where ``counts[rank][microbatch]`` tokens each have a weight of their own."""
    slots = iter(range(total := sum(map(sum, counts))))
    return Linear(total), [[[(next(slots), 1.0) for _ in range(count)] for count in rank] for rank in counts]


def gradients(outcome):
    """Each update's gradient, as a list."""
    return [(old - new).tolist() for old, new in zip(outcome.weights, outcome.weights[1:], strict=False)]
