"""An output layer and its cross-entropy, a chunk of rows at a time, so that the logits never exist whole.

The layer is a sum of products, ``logits = Σ inputs @ weight.T``: its own, a bias's, and those of low-rank adapters.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lit_loss.functional.kernel_check import kernel_works, may_use_kernel
from lit_loss.functional.options import check_whole_number
from lit_loss.functional.softmax import Softmax
from lit_loss.functional.sweep import ROWS_PER_TILE, Factors, Sweep

# Each chunk reads the weight three times. A GPU needs more rows than a CPU before that stops mattering.
_LOGITS_PER_CHUNK = {"cpu": 2**25}
_LOGITS_PER_CHUNK_ELSEWHERE = 2**27
# The kernel needs no float32 copy, so the same memory holds three times as many logits in half precision.
_BYTES_PER_CHUNK_OF_KERNEL = 6 * _LOGITS_PER_CHUNK_ELSEWHERE


def chunked_cross_entropy(
    products: Sequence[tuple[Tensor, Tensor]],
    targets: Tensor,
    softmax: Softmax,
    *,
    weights: Tensor | None = None,
    chunk_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The ``[n]`` losses or, given ``[n]`` weights, their weighted sum; and the ``[n]`` negative log-likelihoods.

    Args:
        products: Pairs of ``[n, k]`` inputs and a ``[width, k]`` weight. The first weight sets the precision.
        targets: ``[n]``, all in the vocabulary.
        softmax: A subclass may score by another loss, and report other values in place of the log-likelihoods.
    """
    weight = products[0][1]
    softmax.size(len(weight))
    if chunk_size is not None:
        check_whole_number("chunk_size", chunk_size, 1)
    tensors, dtype = [tensor for product in products for tensor in product], product_dtype(weight)
    weights = None if weights is None else weights.to(torch.promote_types(dtype, torch.float32))
    score = _by_kernel if may_use_kernel(weight, dtype) and len(targets) else _by_plain_pytorch
    return score(softmax, dtype, chunk_size, tensors, targets, weights)


def _by_plain_pytorch(
    softmax: Softmax,
    dtype: torch.dtype,
    chunk_size: int | None,
    tensors: Sequence[Tensor],
    targets: Tensor,
    weights: Tensor | None,
) -> tuple[Tensor, Tensor]:
    chunk_size = chunk_size or rows_per_chunk(softmax.columns(len(tensors[1])), tensors[1].device)
    return _score(Sweep(softmax, dtype, chunk_size), tensors, targets, weights)


@torch.compiler.disable  # nothing is left to fuse, and the first use reads a result on the host
def _by_kernel(
    softmax: Softmax,
    dtype: torch.dtype,
    chunk_size: int | None,
    tensors: Sequence[Tensor],
    targets: Tensor,
    weights: Tensor | None,
) -> tuple[Tensor, Tensor]:
    weight, rows = tensors[1], len(targets)
    if not kernel_works(softmax, weight, dtype):
        return _by_plain_pytorch(softmax, dtype, chunk_size, tensors, targets, weights)
    most = max(_BYTES_PER_CHUNK_OF_KERNEL // (softmax.columns(len(weight)) * dtype.itemsize), 1)
    # With few rows, the logits take no more memory than the weight's float32 gradient. Keeping them in its place lets
    # the backward pass make that gradient in one product, scaled and in its final dtype, with no further pass over it.
    keeps_logits = rows * dtype.itemsize <= weight.shape[1] * torch.float32.itemsize and rows <= (chunk_size or rows)
    chunk_size = chunk_size or most - most % ROWS_PER_TILE or most
    sweep = Sweep(softmax, dtype, chunk_size, uses_kernel=True, keeps_logits=keeps_logits)
    return _score(sweep, tensors, targets, weights)


def _score(sweep: Sweep, tensors: Sequence[Tensor], targets: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
    is_trained = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    # In float16, a gradient that is made before the loss scale is known would underflow.
    if is_trained and weights is not None and not weights.requires_grad and sweep.dtype != torch.float16:
        return _Summed.apply(sweep, targets, weights, *tensors)
    losses, nll = _PerToken.apply(sweep, targets, *tensors)
    return losses if weights is None else (losses * weights).sum(), nll


def rows_per_chunk(columns: int, device: torch.device) -> int:
    budget = _LOGITS_PER_CHUNK.get(device.type, _LOGITS_PER_CHUNK_ELSEWHERE)
    return 1 << max((budget // columns).bit_length() - 1, 0)


def product_dtype(weight: Tensor) -> torch.dtype:
    device = weight.device.type
    is_cast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_cast and weight.dtype != torch.float64 else weight.dtype


class _PerToken(torch.autograd.Function):
    """Four products a chunk: the backward pass makes the logits again."""

    @staticmethod
    def forward(ctx: Any, sweep: Sweep, targets: Tensor, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        # Under autocast the backward pass gets the cast tensors, as in plain PyTorch, and need not cast them again.
        cast = [tensor.to(sweep.dtype) for tensor in tensors]
        losses, nll, _ = sweep(cast, targets)
        ctx.sweep, ctx.weight_dtype = sweep, tensors[1].dtype
        ctx.save_for_backward(targets, *cast)
        ctx.mark_non_differentiable(nll)
        return losses, nll

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_losses: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        targets, *tensors = ctx.saved_tensors
        gradients = ctx.sweep(tensors, targets, of_losses, ctx.needs_input_grad[2:])[2]
        if isinstance(gradients[1], Factors):
            gradients[1] = ctx.sweep.product(gradients[1], ctx.weight_dtype)
        return None, None, *gradients


class _Summed(torch.autograd.Function):
    """Three products a chunk: the gradients are made at once, and the backward pass only scales them."""

    @staticmethod
    def forward(ctx: Any, sweep: Sweep, targets: Tensor, weights: Tensor, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        losses, nll, ctx.gradients = sweep(tensors, targets, weights, ctx.needs_input_grad[3:])
        ctx.sweep, ctx.dtypes = sweep, [tensor.dtype for tensor in tensors]
        ctx.save_for_backward(targets, weights, *tensors)
        ctx.mark_non_differentiable(nll)
        return (losses * weights).sum(), nll

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        # They are given away, so that autograd need not copy them. A second pass through the graph makes new ones.
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:
            targets, weights, *tensors = ctx.saved_tensors
            gradients = ctx.sweep(tensors, targets, weights, ctx.needs_input_grad[3:])[2]
        pairs = zip(gradients, ctx.dtypes, strict=True)
        scaled = [
            None if gradient is None else ctx.sweep.scaled(gradient, of_total, dtype) for gradient, dtype in pairs
        ]
        return None, None, None, *scaled
