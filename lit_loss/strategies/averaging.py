"""Averaging chosen gradients over DDP's ranks, for manual optimization.

DDP's own reducer expects each backward pass to reach all parameters, and a GAN's reaches one network at a time.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

_BUCKET_BYTES = 25 * 2**20  # as DDP's


@torch.no_grad()
def average_gradients(parameters: Sequence[tuple[Tensor, bool]]) -> None:
    """Each parameter comes with whether its gradient is sparse. All ranks must give the same ones."""
    dense, ranks = [], dist.get_world_size()
    for parameter, is_sparse in parameters:
        if parameter.grad is None:  # only other ranks have used it
            zero = torch.zeros_like(parameter)
            parameter.grad = zero.to_sparse(1) if is_sparse else zero
        if is_sparse:
            dist.all_reduce(parameter.grad.div_(ranks))
        else:
            dense.append(parameter.grad)
    for bucket in _buckets(dense):
        flat = torch.cat([gradient.flatten() for gradient in bucket]).div_(ranks)  # first, so float16 cannot overflow
        dist.all_reduce(flat)
        for gradient, average in zip(bucket, flat.split([g.numel() for g in bucket]), strict=True):
            gradient.copy_(average.view_as(gradient))


def _buckets(gradients: list[Tensor]) -> Iterator[list[Tensor]]:
    filling: dict[torch.dtype, list[Tensor]] = defaultdict(list)
    sizes: dict[torch.dtype, int] = defaultdict(int)
    for gradient in gradients:
        filling[gradient.dtype].append(gradient)
        sizes[gradient.dtype] += gradient.nbytes
        if sizes[gradient.dtype] >= _BUCKET_BYTES:
            del sizes[gradient.dtype]
            yield filling.pop(gradient.dtype)
    yield from filling.values()
