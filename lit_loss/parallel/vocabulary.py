"""A vocabulary whose columns are split over ranks."""

import math

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from lit_loss.functional.vocabulary import Shard


class VocabShard:
    """This rank's part of an output layer's columns, for the ``shard`` argument in ``lit_loss.functional``.

    The parts are those of ``torch.chunk``, which are also DTensor's. Every rank of the group passes the same hidden
    states and targets, and gets the same loss.

    Args:
        columns: The number of columns on all ranks together, padding included.
        group: The process group that shares them. By default, all ranks.

    Attributes:
        start: This rank's first column.
        width: This rank's number of columns.
    """

    start: int
    width: int

    def __init__(self, columns: int, group: dist.ProcessGroup | None = None) -> None:
        rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        widest = math.ceil(columns / ranks)
        if widest * (ranks - 1) >= columns:
            raise ValueError(
                f"{columns} columns leave one of {ranks} ranks with none. "
                f"Pad the output layer to `padded_vocab_size(vocab_size, shards={ranks})`."
            )
        self.columns, self.start, self.width = columns, rank * widest, min(widest, columns - rank * widest)
        self._group = group

    def _group_name(self) -> str | None:
        return None if self._group is None else self._group.group_name

    def _all_sum_(self, values: Tensor) -> Tensor:
        dist.all_reduce(values, dist.ReduceOp.SUM, self._group)
        return values

    def _all_max_(self, values: Tensor) -> Tensor:
        dist.all_reduce(values, dist.ReduceOp.MAX, self._group)
        return values


def local_columns(values: Tensor, dim: int) -> tuple[Tensor, VocabShard | None]:
    """A DTensor that is sharded along ``dim`` as this rank's part and its shard. Any other tensor comes back whole."""
    if not isinstance(values, DTensor):
        return values, None
    if len(values.placements) == 1 and any(values.placements[0].is_shard(d) for d in (dim, dim % values.ndim)):
        return values.to_local(), VocabShard(values.shape[dim], values.device_mesh.get_group())
    return values.full_tensor(), None


def all_columns(logits: Tensor, shard: Shard | None = None) -> Tensor:
    """Gathered from the ranks, if they are a DTensor or the columns of this ``shard``."""
    if shard is not None:
        return shard._all_sum_(F.pad(logits, (shard.start, shard.columns - shard.start - shard.width)))
    return logits.full_tensor() if isinstance(logits, DTensor) else logits
