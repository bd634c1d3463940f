"""A batch whose positions are split over ranks."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from lit_loss.functional.cross_entropy import IGNORE_INDEX

SLICE_KEY = "sequence_slice"
_FILLS = {"labels": IGNORE_INDEX, "shift_labels": IGNORE_INDEX, "mask_rate": 1}


class SequenceSlice:
    """This rank's slice of a microbatch under sequence parallelism. The network gets it as ``sequence_slice``.

    All slices are equally long, so the last ones may end in padding, which attention never sees.

    Attributes:
        whole: The batch before it was split, from which attention takes its mask.
        length: The length of the whole rows.
        start: The slice's first position in the whole rows.
        width: The slice's length.
    """

    whole: Mapping[str, Any]
    length: int
    start: int
    width: int

    def __init__(self, whole: Mapping[str, Any], mesh: DeviceMesh) -> None:
        if not isinstance(ids := whole.get("input_ids"), Tensor) or ids.ndim != 2:
            raise ValueError("Sequence parallelism splits `input_ids`, which must have shape [rows, length].")
        self.whole, self.length, self._mesh = whole, ids.shape[1], mesh
        self.width = math.ceil(self.length / mesh.size())
        self.start = mesh.get_local_rank() * self.width
        self._has_exchanged = False

    @property
    def group(self) -> dist.ProcessGroup:
        """The process group that shares the rows, for an attention engine of your own."""
        self._has_exchanged = True
        return self._mesh.get_group()

    def take(self, values: Tensor, *, fill: float = 0) -> Tensor:
        """Cut this rank's slice, ``[rows, width, ...]``, out of a tensor that covers the whole rows.

        Args:
            values: A tensor of shape ``[rows, length, ...]``.
            fill: The value for positions of the slice that lie beyond the end of the rows.
        """
        return _padded(values[:, self.start : self.start + self.width], 1, self.width, fill)

    def attend(self, attention: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attention across the slices, for which each rank takes some heads of the whole rows (Jacobs et al. 2023).

        Args:
            attention: Takes the query, key and value as ``[rows, fewer heads, length, head_width]``, and returns that
                shape.
            query: This slice's queries, ``[rows, heads, width, head_width]``. The result has that shape too.
            key: This slice's keys, ``[rows, heads, width, head_width]``.
            value: This slice's values, ``[rows, heads, width, head_width]``.
        """
        ranks = self._mesh.size()
        for part in (query, key, value):
            if part.ndim != 4 or part.shape[2] != self.width:
                raise ValueError(f"`attend` takes [rows, heads, {self.width}, head_width], not {list(part.shape)}.")
            if part.shape[1] % ranks:
                raise ValueError(
                    f"Attention has {part.shape[1]} heads on this rank, which sequence_parallel_size={ranks} does not "
                    "divide. Choose a size that does."
                )
        self._has_exchanged = True
        attended = attention(*(self._moved(part, 2, 1)[:, :, : self.length] for part in (query, key, value)))
        return self._moved(_padded(attended, 2, ranks * self.width, 0), 1, 2)

    def sum(self, values: Tensor) -> Tensor:
        """The differentiable sum over the slices, for a total in the loss. Every rank must use the result alike.

        Args:
            values: This slice's part of the sum.
        """
        return _SumOverSlices.apply(values, self._mesh.get_group())

    def _moved(self, values: Tensor, split: int, to: int) -> Tensor:
        shared = DTensor.from_local(values.contiguous(), self._mesh, [Shard(split)])
        return shared.redistribute(placements=[Shard(to)]).to_local()


class Sliceable:
    """A module whose network must be told before a run that it will get slices."""

    def _prepare_for_slices(self, slices: DeviceMesh | None) -> None:
        """Called on every rank before the module is sharded, with None if the run has no sequence parallelism."""


def prepare_for_slices(module: object, slices: DeviceMesh | None) -> None:
    if isinstance(module, Sliceable):
        module._prepare_for_slices(slices)


def sliced_batch(part: SequenceSlice) -> dict[str, Any]:
    """The slice of the batch that the network gets. It always has positions, or each slice would start again at 0."""
    ids, batch = part.whole["input_ids"], dict(part.whole)
    positions = batch.get("position_ids")
    positions = torch.arange(part.length, device=ids.device) if positions is None else positions
    batch["position_ids"] = positions.expand_as(ids) if positions.ndim < 3 else positions
    for key, values in batch.items():
        if isinstance(values, Tensor) and values.shape[:2] == ids.shape and values.ndim < 4:
            batch[key] = part.take(values, fill=_FILLS.get(key, 0))
    return batch | {SLICE_KEY: part}


def check_attended_across(part: SequenceSlice) -> None:
    if not part._has_exchanged:
        raise ValueError(
            "Each rank has only a slice of the rows, but the network did not attend across the slices. Give "
            "`forward` a `sequence_slice` argument and call its `attend`, or leave sequence_parallel_size at 1."
        )


def _padded(values: Tensor, dim: int, size: int, fill: float) -> Tensor:
    if values.shape[dim] == size:
        return values
    missing = (*values.shape[:dim], size - values.shape[dim], *values.shape[dim + 1 :])
    return torch.cat([values, values.new_full(missing, fill)], dim)


class _SumOverSlices(torch.autograd.Function):
    """Gives each rank the whole batch's sum, so that from here on the ranks are replicas."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.ranks, total = group.size(), values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # Every replica sends back the same gradient, so their sum takes no collective. FSDP then averages over them.
        return gradient * ctx.ranks, None
