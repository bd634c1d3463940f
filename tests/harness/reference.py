"""What should come out: plain PyTorch, in one process, on one batch, in float64. Nothing here calls lit_loss."""

from dataclasses import dataclass

import torch


@dataclass
class ReferenceUpdate:
    change: torch.Tensor
    loss: float
    gradient_norm: float


def windows_of(shards, accumulation):
    """The rows of each window of one epoch."""
    starts = range(0, max(map(len, shards)), accumulation)
    return [[row for shard in shards for batch in shard[i : i + accumulation] for row in batch] for i in starts]


def rows_of(shards):
    return [row for shard in shards for batch in shard for row in batch]


def network_at(task, weights=None):
    net = task.network().double()
    if weights is not None:
        torch.nn.utils.vector_to_parameters(weights.clone(), net.parameters())
    return net


def sgd_update(task, weights, rows, *, clip=None):
    """One SGD step from these weights, on all the rows at once."""
    net = network_at(task, weights)
    loss = task.objective(net, rows)
    loss.backward()
    gradient = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in net.parameters()])
    norm = gradient.norm().item()
    scale = min(clip / (norm + 1e-6), 1) if clip else 1  # torch and DeepSpeed both add 1e-6
    return ReferenceUpdate(-task.learning_rate * scale * gradient, loss.item(), norm)
