"""Frozen copies of weights, wherever an engine keeps the weights themselves."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor


class Spread:
    """A tensor of which each process keeps an equal part. All of them give the same values."""

    def __init__(self, values: Tensor, device: torch.device) -> None:
        self.shape, size = values.shape, -(-values.numel() // dist.get_world_size())
        own = values.flatten()[dist.get_rank() * size :][:size]
        self._part = F.pad(own, (0, size - len(own))).to(device, copy=True)

    def whole(self, device: torch.device) -> Tensor:
        """All processes must call it."""
        self._part = self._part.to(device)
        return _joined(self._part, self.shape)


def whole_copy(weight: Any) -> Tensor:
    """All processes must call it, between two steps."""
    if isinstance(weight, DTensor):
        return weight.full_tensor().detach().clone()
    if not hasattr(weight, "ds_id"):
        return weight.detach().clone()
    # ZeRO-3's own gathering fails on a weight that it is still prefetching, as it may be after a validation.
    if weight.ds_tensor.numel() == weight.ds_tensor.ds_numel:
        return _joined(weight.ds_tensor.detach().to(weight.device), whole_shape(weight), weight.ds_process_group)
    from deepspeed.runtime.zero import GatheredParameters

    with GatheredParameters(weight):  # its part is on a disk
        return weight.detach().clone()


def whole_shape(weight: Tensor) -> torch.Size:
    return torch.Size(getattr(weight, "ds_shape", weight.shape))


def awaits_fsdp(weight: Tensor) -> bool:
    """Whether it is a shard that FSDP has not gathered, and that nothing can be computed with."""
    return isinstance(weight, DTensor) and "data_parallel" in (weight.device_mesh.mesh_dim_names or ())


def laid_out_like(values: Tensor, weight: Tensor) -> Tensor:
    """Whole values in the weight's dtype and, if tensor parallelism has split it, as the same part. Nothing is sent."""
    values = values.to(weight.dtype)
    if isinstance(weight, DTensor):
        return distribute_tensor(values, weight.device_mesh, weight.placements, src_data_rank=None)
    return values


def _joined(part: Tensor, shape: torch.Size, group: Any = None) -> Tensor:
    """From each process's flat part, of which the last ones end in padding."""
    parts = part.new_empty(dist.get_world_size(group), len(part))
    dist.all_gather(list(parts), part, group=group)
    return parts.flatten()[: shape.numel()].view(shape)
