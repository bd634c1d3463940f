"""Keyed randomness: a number that looks random, and depends on nothing but the integers that name it.

There is no generator and no state, so a draw is the same wherever, whenever and beside whatever it is made.
"""

import torch
from torch import Tensor

_FRACTION_BITS = 52


def key_of(first: Tensor | int, *others: Tensor | int) -> Tensor:
    """An int64 hash of the integers, in order. Tensors broadcast, and at least one part must be a tensor."""
    parts = [part.long() if isinstance(part, Tensor) else _signed(part) for part in (first, *others)]
    key = torch.zeros((), dtype=torch.int64, device=next(part for part in parts if isinstance(part, Tensor)).device)
    for part in parts:
        key = _scramble(key + part)
    return key


def uniform(keys: Tensor) -> Tensor:
    """A float64 for each key, uniform between 0 and 1 and never equal to either."""
    return (_shift_right(keys, 64 - _FRACTION_BITS).double() + 0.5) / 2**_FRACTION_BITS


def _scramble(bits: Tensor) -> Tensor:
    """One step of SplitMix64 (Steele, Lea and Flood 2014), in arithmetic that wraps around."""
    bits = bits + _signed(0x9E3779B97F4A7C15)
    bits = (bits ^ _shift_right(bits, 30)) * _signed(0xBF58476D1CE4E5B9)
    bits = (bits ^ _shift_right(bits, 27)) * _signed(0x94D049BB133111EB)
    return bits ^ _shift_right(bits, 31)


def _shift_right(bits: Tensor, places: int) -> Tensor:
    return (bits >> places) & (2 ** (64 - places) - 1)  # `>>` alone would copy the sign bit


def _signed(value: int) -> int:
    return (int(value) + 2**63) % 2**64 - 2**63
