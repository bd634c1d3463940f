"""Whether an output layer takes the kernel. Its first use on a device compares it with plain PyTorch."""

import os
import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lit_loss.functional.kernel_op import BLOCK
from lit_loss.functional.softmax import Softmax
from lit_loss.functional.sweep import Sweep, has_no_values

_ROWS, _CHUNK_SIZE = 3, 2  # a launch with more than one row, and a shorter one whose gradient is added
_COLUMNS = BLOCK + 101  # more than one block, and no multiple of anything
_verdicts: dict[Hashable, bool] = {}


def may_use_kernel(weight: Tensor, dtype: torch.dtype) -> bool:
    """Meta tensors go where CUDA's go. So do a CPU's, if Triton's interpreter is switched on."""
    is_interpreted = weight.is_cpu and os.environ.get("TRITON_INTERPRET") == "1"
    return dtype != torch.float64 and (weight.is_cuda or weight.is_meta or is_interpreted)


def kernel_works(softmax: Softmax, weight: Tensor, dtype: torch.dtype) -> bool:
    """Each variant that Triton compiles is tried once on each device. Only that first call waits for the device."""
    if has_no_values(weight):
        return True
    device, shard = weight.device, softmax.shard
    # A verdict belongs to one group of shards. In another, some ranks would wait for those that think they know it.
    key = device, dtype, softmax.kernel_variant(), None if shard is None else (shard._group_name(), shard.columns)
    if key not in _verdicts:
        if weight.is_cuda and torch.cuda.is_current_stream_capturing():  # waiting would break the CUDA graph
            return False
        with _waiting_allowed(device):
            fault = _fault(softmax, device, dtype)
            # The two paths send different messages, so all shards of a vocabulary must take the same one.
            if shard is not None and shard._all_max_(torch.tensor([float(bool(fault))], device=device)).item():
                fault = fault or "it failed on another rank"
        _verdicts[key] = fault is None
        if fault:
            warnings.warn(
                f"The output layer can't use its Triton kernel for {dtype} on {device}: {fault}. It falls back to "
                "plain PyTorch, which gives the same results more slowly. The kernel needs a C compiler, and the "
                "version of Triton that comes with your torch.",
                stacklevel=2,
            )
    return _verdicts[key]


def _fault(softmax: Softmax, device: torch.device, dtype: torch.dtype) -> str | None:
    try:
        found, expected = (_trial(softmax, device, dtype, uses_kernel) for uses_kernel in (True, False))
    except torch.OutOfMemoryError:  # no fault of the kernel's, and the caller may free memory and try again
        raise
    except Exception as error:  # Triton is missing, or it can't compile or launch here
        return f"{type(error).__name__}: {str(error).strip()[-300:]}"
    rounding = max(4 * torch.finfo(dtype).eps, 2e-3)  # float32 products may be taken in TF32
    tolerances = {"losses": (1e-4, 1e-4), "weight's gradient": (rounding, 2e-6), "inputs' gradient": (0, 8 * rounding)}
    for (name, (relative, absolute)), ours, plain in zip(tolerances.items(), found, expected, strict=True):
        if not torch.allclose(ours, plain, rtol=relative, atol=absolute):
            return f"on a small input it differs from plain PyTorch in the {name}"
    return None


@torch.no_grad()
def _trial(softmax: Softmax, device: torch.device, dtype: torch.dtype, uses_kernel: bool) -> list[Tensor]:
    """The inputs are an identity matrix. So both paths get the same logits, and each one's gradient can be compared."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(2, _ROWS, _COLUMNS, generator=generator, dtype=torch.float32, device="cpu")
    logits, other = (2 * noise).bfloat16().float().to(device)  # exact in every precision, TF32 included
    ids = torch.tensor([3, BLOCK + 9, 0], device=device)
    weights = torch.tensor([1.0, -0.5, 0.75], dtype=torch.float32, device=device)
    shard = None if softmax.shard is None else _OnlyShard()
    softmax, targets = replace(softmax, vocab_size=_COLUMNS - 7, without=5, shard=shard).for_trial(ids, other)
    sweep = Sweep(softmax, dtype, _CHUNK_SIZE, uses_kernel)
    tensors = torch.eye(_ROWS, device=device), logits.T.contiguous()
    results: Any = sweep(tensors, targets, weights, (True, True))
    losses, parts, (of_inputs, of_weight) = results
    evaluated = sweep((tensors[0][:_CHUNK_SIZE], tensors[1]), targets[:_CHUNK_SIZE])[0]
    return [torch.cat([losses, parts.flatten(), evaluated]), of_weight, of_inputs]


@dataclass
class _OnlyShard:
    """A shard that has every column, so that the trial runs the kernel as shards do, but needs no other rank."""

    columns: int = _COLUMNS
    start: int = 0
    width: int = _COLUMNS

    def _group_name(self) -> str | None:
        return None

    def _all_sum_(self, values: Tensor) -> Tensor:
        return values

    def _all_max_(self, values: Tensor) -> Tensor:
        return values


@contextmanager
def _waiting_allowed(device: torch.device) -> Iterator[None]:
    """Under ``set_sync_debug_mode("error")``, reading the trial's result would count as a failure of the kernel."""
    mode = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)
