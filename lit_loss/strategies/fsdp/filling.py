"""Filling a rank's shards from whole tensors, one at a time and without communication."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from lit_loss.strategies.weights.unread import Unread, values_of


@contextmanager
def filled_afterwards(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Inside, unread parameters are on the meta device, to be cast and sharded. Then the shards get their values."""
    outlines: dict[int, nn.Parameter] = {}
    places = []
    for owner in module.modules():
        for name, unread in list(owner.named_parameters(recurse=False, remove_duplicate=False)):
            if isinstance(unread, Unread):
                if id(unread) not in outlines:
                    outline = torch.empty(unread.shape, dtype=unread.dtype, device="meta")
                    outlines[id(unread)] = nn.Parameter(outline, unread.requires_grad)
                places.append((owner, name, unread))
                setattr(owner, name, outlines[id(unread)])
    try:
        yield
    except Exception:  # a refused layout leaves a module that can be used with another
        for owner, name, unread in places:
            setattr(owner, name, unread)
        raise
    if not places:
        return
    to_fill = {id(getattr(owner, name)): (owner, name, unread) for owner, name, unread in places}
    module._apply(lambda tensor: torch.empty_like(tensor, device=device) if id(tensor) in to_fill else tensor)
    for owner, name, unread in to_fill.values():
        fill(getattr(owner, name), unread)


@torch.no_grad()
def fill(target: Tensor, whole: Tensor) -> Tensor:
    """Copy this rank's part of ``whole`` into ``target``, which may have any placements, and return that."""
    values = values_of(whole)
    if not isinstance(target, DTensor):
        return target.copy_(values)
    mesh: Any = target.device_mesh
    if len(target.placements) == 1 and target.placements[0].is_shard(0):
        # Plain FSDP. These are views, so only this rank's rows of a mapped file are touched.
        parts = values.chunk(mesh.size())
        local = parts[mesh.get_local_rank()] if mesh.get_local_rank() < len(parts) else values[:0]
    else:
        local = distribute_tensor(values, mesh, target.placements, src_data_rank=None).to_local()
    target.to_local().copy_(local)
    return target
