"""Keyed randomness: a number that looks random, and depends on nothing but the integers that name it.

There is no generator and no state, so a draw is the same wherever, whenever and beside whatever it is made.
"""

from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

Bits = TypeVar("Bits", Tensor, np.ndarray)

_FRACTION_BITS = 52


def key_of(first: Tensor | int, *others: Tensor | int) -> Tensor:
    """An int64 hash of the integers, in order. Tensors broadcast, and at least one part must be a tensor."""
    parts = [part.long() if isinstance(part, Tensor) else _signed(part) for part in (first, *others)]
    key = torch.zeros((), dtype=torch.int64, device=next(part for part in parts if isinstance(part, Tensor)).device)
    for part in parts:
        key = _scramble(key + part)
    return key


def array_key_of(*parts: np.ndarray | int) -> np.ndarray:
    """:func:`key_of` for int64 arrays, which NumPy hashes in less than half the time that torch takes on the host."""
    key = np.zeros(1, np.int64)
    for part in parts:
        key = _scramble(key + (part if isinstance(part, np.ndarray) else _signed(part)))
    return key


def uniform(keys: Tensor) -> Tensor:
    """A float64 for each key, uniform between 0 and 1 and never equal to either."""
    return (_shift_right(keys, 64 - _FRACTION_BITS).double() + 0.5) / 2**_FRACTION_BITS


def _scramble(bits: Bits) -> Bits:
    """One step of SplitMix64 (Steele, Lea and Flood 2014), in arithmetic that wraps around."""
    bits = bits + _signed(0x9E3779B97F4A7C15)  # a copy, so the rest can work in place
    for places, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= _shift_right(bits, places)
        bits *= _signed(factor)
    bits ^= _shift_right(bits, 31)
    return bits


def _shift_right(bits: Bits, places: int) -> Bits:
    shifted = bits >> places
    shifted &= 2 ** (64 - places) - 1  # `>>` alone would copy the sign bit
    return shifted


def _signed(value: int) -> int:
    return (int(value) + 2**63) % 2**64 - 2**63
