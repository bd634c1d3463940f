"""An output layer and its cross-entropy, a chunk of rows at a time, so that the logits never exist whole.

The layer is a sum of products, ``logits = Σ inputs @ weight.T``: its own, a bias's, and those of low-rank adapters.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lit_loss.functional.options import check_whole_number
from lit_loss.functional.softmax import Softmax

# Each chunk reads the weight three times. A GPU needs more rows than a CPU before that stops mattering.
_LOGITS_PER_CHUNK = {"cpu": 2**25}
_LOGITS_PER_CHUNK_ELSEWHERE = 2**27
# With fewer rows, a CPU's product adds its terms up one by one, which is off by 1e-4 over a vocabulary of 50,000.
_FEWEST_ROWS = 4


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
    if chunk_size is None:  # by the whole vocabulary, so that all its shards choose alike
        chunk_size = rows_per_chunk(len(weight) if softmax.shard is None else softmax.shard.columns, weight.device)
    else:
        check_whole_number("chunk_size", chunk_size, 1)
    sweep = _Sweep(softmax, product_dtype(weight), chunk_size)
    tensors = [tensor for product in products for tensor in product]
    weights = None if weights is None else weights.to(sweep.wide_dtype)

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


def _without_autocast(device: torch.device) -> AbstractContextManager:
    return torch.autocast(device.type, enabled=False) if torch.amp.is_autocast_available(device.type) else nullcontext()


@dataclass(frozen=True)
class _Sweep:
    """One pass over the rows. Products are taken in ``dtype``, and all else in float32 or wider."""

    softmax: Softmax
    dtype: torch.dtype
    chunk_size: int

    @property
    def wide_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    def __call__(
        self, tensors: Sequence[Tensor], targets: Tensor, weights: Tensor | None = None, wanted: Sequence[bool] = ()
    ) -> tuple[Tensor, Tensor, list[Tensor | None]]:
        """The losses, the negative log-likelihoods, and each wanted tensor's gradient of Σ weights · losses."""
        rows, shard = len(targets), self.softmax.shard
        gradients: list[Tensor | None] = [
            tensor.new_empty(tensor.shape, dtype=self.wide_dtype) if is_wanted else None
            for tensor, is_wanted in zip(tensors, wanted or [False] * len(tensors), strict=True)
        ]
        tensors = [tensor.to(self.dtype) for tensor in tensors]
        # Chunks are equal, since a short last one would read the weight for little. One chunk may be empty.
        size = math.ceil(rows / max(math.ceil(rows / self.chunk_size), 1))
        buffer = tensors[1].new_empty(size, len(tensors[1]))
        wide_buffer = buffer if self.dtype == self.wide_dtype else torch.empty_like(buffer, dtype=self.wide_dtype)
        scores = []

        with _without_autocast(buffer.device):
            for start in range(0, max(rows, 1), max(size, 1)):
                chunk = slice(start, start + size)
                logits, wide = buffer[: rows - start], wide_buffer[: rows - start]
                for index in range(0, len(tensors), 2):
                    logits.addmm_(tensors[index][chunk], tensors[index + 1].T, beta=int(index > 0))
                wide = logits if wide.dtype == logits.dtype else wide.copy_(logits)
                scores.append(self.softmax.score_(wide, targets[chunk], None if weights is None else weights[chunk]))
                if weights is None:
                    continue
                of_logits = logits if wide is logits else logits.copy_(wide)
                for index in range(0, len(tensors), 2):
                    if (of_inputs := gradients[index]) is not None:
                        _put_product(of_inputs[chunk], of_logits, tensors[index + 1], is_first=True)
                    if (of_weight := gradients[index + 1]) is not None:
                        _put_product(of_weight, of_logits.T, tensors[index][chunk], is_first=start == 0)
        for of_inputs in gradients[::2]:
            if shard is not None and of_inputs is not None:
                shard._all_sum_(of_inputs)
        losses, nll = map(torch.cat, zip(*scores, strict=True))
        return losses, nll, gradients


def _put_product(total: Tensor, left: Tensor, right: Tensor, *, is_first: bool) -> None:
    """Start a sum of products, or add to it. Sums in half precision would be 1% off after a few chunks."""
    if left.is_cpu and 0 < len(left) < _FEWEST_ROWS:
        product = (torch.nn.functional.pad(left, (0, 0, 0, _FEWEST_ROWS - len(left))) @ right)[: len(left)]
        total.copy_(product) if is_first else total.add_(product)
    elif total.dtype == left.dtype:
        total.addmm_(left, right, beta=int(not is_first))
    elif is_first:
        total.copy_(left @ right)
    else:
        total.add_(left @ right)


class _PerToken(torch.autograd.Function):
    """Four products a chunk: the backward pass makes the logits again."""

    @staticmethod
    def forward(ctx: Any, sweep: _Sweep, targets: Tensor, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        losses, nll, _ = sweep(tensors, targets)
        ctx.sweep = sweep
        ctx.save_for_backward(targets, *tensors)
        ctx.mark_non_differentiable(nll)
        return losses, nll

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_losses: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        targets, *tensors = ctx.saved_tensors
        return None, None, *ctx.sweep(tensors, targets, of_losses, ctx.needs_input_grad[2:])[2]


class _Summed(torch.autograd.Function):
    """Three products a chunk: the gradients are made at once, and the backward pass only scales them."""

    @staticmethod
    def forward(ctx: Any, sweep: _Sweep, targets: Tensor, weights: Tensor, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        losses, nll, ctx.gradients = sweep(tensors, targets, weights, ctx.needs_input_grad[3:])
        ctx.sweep = sweep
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
        return None, None, None, *(gradient if gradient is None else gradient.mul_(of_total) for gradient in gradients)
