"""One pass over the rows of an output layer: for each chunk its logits, its losses and its part of the gradients."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from lit_loss.functional.kernel_op import ALIGNMENT
from lit_loss.functional.softmax import Softmax

# With fewer rows, a CPU's product adds its terms up one by one, which is off by 1e-4 over a vocabulary of 50,000.
_FEWEST_ROWS = 4
ROWS_PER_TILE = 128  # of a GPU's matrix product


class Factors(NamedTuple):
    """A weight's gradient, ``of_logits.T @ inputs``, before that product is taken."""

    of_logits: Tensor
    inputs: Tensor


@dataclass(frozen=True)
class Sweep:
    """Products are taken in ``dtype``, and all else in float32 or wider: by the kernel, or by plain PyTorch.

    With ``keeps_logits``, the first weight's gradient is left as its factors, of which one has all rows' logits.
    """

    softmax: Softmax
    dtype: torch.dtype
    chunk_size: int
    uses_kernel: bool = False
    keeps_logits: bool = False

    @property
    def wide_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    def __call__(
        self, tensors: Sequence[Tensor], targets: Tensor, weights: Tensor | None = None, wanted: Sequence[bool] = ()
    ) -> tuple[Tensor, Tensor, list[Tensor | Factors | None]]:
        """The losses, the negative log-likelihoods, and each wanted tensor's gradient of Σ weights · losses."""
        rows, width, shard = len(targets), len(tensors[1]), self.softmax.shard
        wanted = wanted or [False] * len(tensors)
        keeps_logits = self.keeps_logits and wanted[1]
        gradients = [
            tensor.new_empty(tensor.shape, dtype=self.wide_dtype)
            if is_wanted and not (keeps_logits and index == 1)
            else None
            for index, (tensor, is_wanted) in enumerate(zip(tensors, wanted, strict=True))
        ]
        tensors = [tensor.to(self.dtype) for tensor in tensors]
        size, stride = self._equal_size(rows), width + -width % ALIGNMENT if self.uses_kernel else width
        buffer = tensors[1].new_empty(rows if keeps_logits else size, stride)
        needs_copy = self.dtype != self.wide_dtype and not self.uses_kernel
        wide_buffer = torch.empty_like(buffer, dtype=self.wide_dtype) if needs_copy else None
        scores = []

        with _without_autocast(buffer.device):
            for start in range(0, max(rows, 1), max(size, 1)):  # one chunk may be empty
                chunk = slice(start, start + size)
                padded = buffer[chunk] if keeps_logits else buffer[: rows - start]
                logits, of_losses = padded[:, :width], None if weights is None else weights[chunk]
                for index in range(0, len(tensors), 2):
                    logits.addmm_(tensors[index][chunk], tensors[index + 1].T, beta=int(index > 0))
                wide = logits if wide_buffer is None else wide_buffer[: len(logits)].copy_(logits)
                if self.uses_kernel:
                    scores.append(self.softmax.score_by_kernel_(padded, width, targets[chunk], of_losses))
                else:
                    scores.append(self.softmax.score_(wide, targets[chunk], of_losses))
                if weights is None:
                    continue
                of_logits = logits if wide is logits else logits.copy_(wide)
                for index in range(0, len(tensors), 2):
                    if (of_inputs := gradients[index]) is not None:
                        self._put_product(of_inputs[chunk], of_logits, tensors[index + 1], is_first=True)
                    if (of_weight := gradients[index + 1]) is not None:
                        self._put_product(of_weight, of_logits.T, tensors[index][chunk], is_first=start == 0)
        for of_inputs in gradients[::2]:
            if shard is not None and of_inputs is not None:
                shard._all_sum_(of_inputs)
        losses, nll = map(torch.cat, zip(*scores, strict=True))
        if keeps_logits:  # with a copy of the inputs, which the caller may yet change in place
            factors = Factors(buffer[:, :width], tensors[0].to(self.wide_dtype, copy=True))
            return losses, nll, [gradients[0], factors, *gradients[2:]]
        return losses, nll, [*gradients]

    def scaled(self, gradient: Tensor | Factors, scale: Tensor, dtype: torch.dtype) -> Tensor:
        """One of the gradients times a scalar, for a tensor of this ``dtype``. The gradient is used up."""
        if isinstance(gradient, Factors):
            gradient.inputs.mul_(scale)
            return self.product(gradient, dtype)
        if self.uses_kernel and dtype != gradient.dtype:  # one pass, where autograd's cast would be a second
            return torch.mul(gradient, scale, out=torch.empty_like(gradient, dtype=dtype))
        return gradient.mul_(scale)

    def product(self, factors: Factors, dtype: torch.dtype) -> Tensor:
        """The gradient of a weight of this ``dtype``. One product sums in float32 whatever it writes."""
        left, right = factors.of_logits.T, factors.inputs.to(self.dtype)
        total = left.new_empty(len(left), right.shape[1], dtype=dtype if dtype == self.dtype else self.wide_dtype)
        with _without_autocast(total.device):
            self._put_product(total, left, right, is_first=True)
        return total

    def _equal_size(self, rows: int) -> int:
        """Chunks are equal, since a short last one would read the weight for little."""
        size = math.ceil(rows / max(math.ceil(rows / self.chunk_size), 1))
        return min(size + -size % ROWS_PER_TILE, self.chunk_size, rows) if self.uses_kernel else size

    def _put_product(self, total: Tensor, left: Tensor, right: Tensor, *, is_first: bool) -> None:
        """Start a sum of products, or add to it. Sums in half precision would be 1% off after a few chunks."""
        if left.is_cpu and 0 < len(left) < _FEWEST_ROWS:
            product = (torch.nn.functional.pad(left, (0, 0, 0, _FEWEST_ROWS - len(left))) @ right)[: len(left)]
            total.copy_(product) if is_first else total.add_(product)
        elif total.dtype == left.dtype:
            total.addmm_(left, right, beta=int(not is_first))
        elif not (self.uses_kernel and _put_wider(total, left, right, is_first=is_first)):
            total.copy_(left @ right) if is_first else total.add_(left @ right)


def has_no_values(tensor: Tensor) -> bool:
    """Whether it is a meta tensor, or a fake one that stands for another device's."""
    return tensor.untyped_storage().device.type == "meta"


def _put_wider(total: Tensor, left: Tensor, right: Tensor, *, is_first: bool) -> bool:
    """Have a product of half-precision matrices write float32. False, with ``total`` untouched, if torch refuses.

    It does on a CPU, on some ROCm builds, for bfloat16 before sm_80, and for float16 with ``allow_fp16_accumulation``.
    The last can be set at any time, so the answer is not remembered.
    """
    try:
        torch.mm(left, right, out_dtype=total.dtype, out=total) if is_first else _add_wider(total, left, right)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return False
    return True


def _add_wider(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add a product of half-precision matrices to a float32 total, inside the product wherever torch can."""
    # FlopCounterMode raises on addmm's `out_dtype`, and torch 2.9 takes no float32 total with it.
    is_counted = any(type(mode).__module__ == "torch.utils.flop_counter" for mode in _get_current_dispatch_mode_stack())
    if is_counted or torch.__version__ < "2.10":
        total.add_(torch.mm(left, right, out_dtype=total.dtype))
    elif torch.__version__ < "2.13" and has_no_values(total):  # its meta kernel mistakes `out_dtype` for `beta`
        total.addmm_(left, right)
    else:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)


def _without_autocast(device: torch.device) -> AbstractContextManager:
    return torch.autocast(device.type, enabled=False) if torch.amp.is_autocast_available(device.type) else nullcontext()
