"""The norm of gradients that are spread over a device mesh, and clipping by it.

torch's own functions refuse a mix of meshes, which tensor parallelism makes of the layers that it does not split.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import Strategy
from torch import Tensor
from torch.optim import Optimizer

from lit_loss.loops.engine import total_norm


@torch.no_grad()
def global_norm(parameters: Iterable[Tensor], device: torch.device) -> Tensor:
    """The whole gradient's norm, on every rank. A shard that several ranks hold counts once."""
    by_copies = defaultdict(list)
    for gradient in _gradients(parameters):
        sizes = zip(gradient.device_mesh.shape, gradient.placements, strict=True)
        shards = math.prod(size for size, placement in sizes if not placement.is_replicate())
        by_copies[dist.get_world_size() // shards].append(gradient.to_local())
    squares = torch.zeros((), dtype=torch.float64, device=device)
    for copies, gradients in by_copies.items():
        squares += total_norm(gradients).to(squares).square() / copies
    dist.all_reduce(squares)
    return squares.sqrt()


@torch.no_grad()
def local_norms(parameters: list[Tensor]) -> list[float]:
    """The norm of this rank's shard of each gradient, in one read from the device."""
    shards = [gradient.to_local() for gradient in _gradients(parameters)]
    norms = iter(torch.stack([total_norm([shard]).float() for shard in shards]).tolist() if shards else ())
    return [0.0 if parameter.grad is None else next(norms) for parameter in parameters]


@torch.no_grad()
def share_overflow(parameters: list[Tensor], norm: Tensor) -> None:
    """Let every rank's loss scaler see any rank's overflow. DTensor tells only the ranks of one gradient's mesh."""
    for shard in islice((g.to_local() for g in _gradients(parameters) if g.to_local().numel()), 1):
        shard.add_((0 * norm).to(shard))


@torch.no_grad()
def clip_by_norm(strategy: Strategy, optimizer: Optimizer, limit: float) -> None:
    parameters, device = list(strategy.precision_plugin.main_params(optimizer)), strategy.root_device
    factor = (limit / (global_norm(parameters, device) + 1e-6)).clamp(max=1)  # as torch.nn.utils.clip_grad_norm_
    if shards := [gradient.to_local() for gradient in _gradients(parameters)]:
        torch._foreach_mul_(shards, factor.to(shards[0].device, torch.promote_types(shards[0].dtype, torch.float32)))


@torch.no_grad()
def clip_by_value(strategy: Strategy, optimizer: Optimizer, clip_val: float) -> None:
    for gradient in _gradients(strategy.precision_plugin.main_params(optimizer)):
        gradient.to_local().clamp_(-clip_val, clip_val)


def _gradients(parameters: Iterable[Tensor]) -> list:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]
