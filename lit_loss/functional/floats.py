"""Keeping sums and weights precise, on any device."""

from collections.abc import Sequence

import torch
from torch import Tensor


def reciprocal_or_zero(values: Tensor) -> Tensor:
    """1 / values, and 0 where there is nothing to divide by."""
    is_empty = values == 0
    return values.masked_fill(is_empty, 1).reciprocal().masked_fill(is_empty, 0)


def at_least_float32(values: Tensor) -> Tensor:
    """The values in float32, unless they are wider already."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def widest(values: Tensor) -> Tensor:
    """The values in float64, where the device has it."""
    return values.float() if values.device.type == "mps" else values.double()


def as_float64(values: float | Sequence[float] | Sequence[Sequence[float]]) -> Tensor:
    """Python numbers as a host tensor that holds them exactly, whatever the default device and dtype."""
    return torch.tensor(values, dtype=torch.float64, device="cpu")


def sent_to(values: Tensor, device: torch.device) -> Tensor:
    """Float64 values from the host, as wide as the device can hold them. It does not wait for the device."""
    return (values.float() if device.type == "mps" else values).to(device, non_blocking=True)
