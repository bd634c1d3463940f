"""Loss terms: totals and counts that add up over rows."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lit_loss.functional.floats import at_least_float32, reciprocal_or_zero, widest


@dataclass(frozen=True, eq=False)
class KeyedCount:
    """The count of a term whose items are grouped by key. The term is a weighted mean over keys of Σtotal / Σcount.

    A key whose count is 0 is left out of the mean.

    Args:
        keys: ``[n]`` integers that name each entry's group. A key may repeat, and may turn up in other microbatches and
            on other ranks.
        counts: ``[n]``, the number of items in each entry, not negative.
        weights: ``[n]``, the weight of each entry's key in the mean. It must be the same wherever that key occurs. By
            default 1.
        log_weights: ``[n]``, finite. The weights are multiplied by ``exp(log_weights)``, even where that would overflow
            or underflow a float.
    """

    keys: Tensor
    counts: Tensor
    weights: Tensor | None = None
    log_weights: Tensor | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        parts = (self.keys, self.counts, self.weights, self.log_weights)
        shapes = [tuple(part.shape) for part in parts if part is not None]
        if self.keys.ndim != 1 or any(shape != shapes[0] for shape in shapes):
            raise ValueError(f"A KeyedCount's keys, counts and weights must share one shape [n], but have {shapes}.")
        if self.keys.is_floating_point():
            raise ValueError(f"A KeyedCount's keys must be integers, but are {self.keys.dtype}.")


Count = float | Tensor | KeyedCount | None


@dataclass(frozen=True, eq=False)
class LossTerm:
    """One part of a loss. It adds ``coefficient · Σtotal / Σcount`` to the objective, both sums over the window.

    Args:
        total: The loss summed over this microbatch: a scalar, or ``[n]`` beside a :class:`KeyedCount`.
        count: How many things were summed. ``None`` makes the term a plain sum.
        coefficient: The term's weight in the objective.
    """

    total: Tensor
    count: Count
    coefficient: float | Tensor = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.total, Tensor):
            raise TypeError(f"A LossTerm's total must be a tensor, but is a {type(self.total).__name__}.")
        check_count_shape(self.count)
        expected = tuple(self.count.keys.shape) if isinstance(self.count, KeyedCount) else ()
        if tuple(self.total.shape) != expected:
            raise ValueError(
                f"A LossTerm's total has shape {tuple(self.total.shape)}, but its count calls for {expected}. "
                "Sum the loss over the microbatch, or give a KeyedCount with one entry per total."
            )

    @classmethod
    def from_mean(cls, mean: Tensor, count: float | Tensor, *, coefficient: float | Tensor = 1.0) -> LossTerm:
        """Turn a mean over ``count`` things, such as ``outputs.loss``, into a term.

        At count 0 the value and the gradient are zero, although the mean itself is NaN.

        Args:
            mean: The loss averaged over this microbatch, as a scalar.
            count: The number of things that it was averaged over.
            coefficient: The term's weight in the objective.
        """
        if not isinstance(count, Tensor) and count > 0:
            return cls(at_least_float32(mean) * count, count, coefficient)
        on_device = count.to(mean.device) if isinstance(count, Tensor) else mean.new_zeros(())
        is_empty = on_device == 0
        if not torch.compiler.is_compiling():
            _silence_division_by_zero(mean.grad_fn, is_empty, depth=3)
        return cls(at_least_float32(mean).masked_fill(is_empty, 0) * on_device, count, coefficient)

    def local_value(self) -> Tensor:
        """The term's value if this microbatch were the whole window, without the coefficient."""
        total = at_least_float32(self.total)
        if self.count is None:
            return total
        if isinstance(self.count, KeyedCount):
            return (total * keyed_shares(self.count).to(total)).sum()
        if isinstance(self.count, Tensor):
            return total * reciprocal_or_zero(self.count.to(total))
        return total * (1 / self.count if self.count > 0 else 0.0)


def check_count_shape(count: Count) -> None:
    """Refuse a count that was not summed, or is no number."""
    if isinstance(count, Tensor) and count.ndim != 0:
        raise ValueError(f"A count must be a scalar, but has shape {tuple(count.shape)}. Sum it, or use a KeyedCount.")
    if not (count is None or isinstance(count, int | float | Tensor | KeyedCount) or hasattr(count, "__float__")):
        raise TypeError(f"A count must be a number, a KeyedCount or None, but is a {type(count).__name__}.")


def keyed_shares(count: KeyedCount) -> Tensor:
    """``[n]``: what each entry's total is multiplied by, so that the products add up to the keyed term's value."""
    counts = widest(count.counts)
    weights = torch.ones_like(counts) if count.weights is None else count.weights.to(counts)
    # Equal keys find the same place in the sorted list. Unlike `unique`, this keeps every shape static.
    slots = torch.searchsorted(count.keys.sort().values, count.keys.contiguous())
    key_counts = torch.zeros_like(counts).index_add(0, slots, counts)[slots]
    shares = weights * reciprocal_or_zero(key_counts)
    if count.log_weights is not None:
        # Relative to the keys that take part, since an empty key's weight could dwarf them all.
        logs = count.log_weights.to(counts).masked_fill(shares == 0, -torch.inf)
        shares = shares * (logs - logs.logsumexp(0)).exp().masked_fill(shares == 0, 0)
    return shares * reciprocal_or_zero((shares * counts).sum())


def _silence_division_by_zero(node: Any, is_empty: Tensor, depth: int) -> None:
    # The backward pass of `masked_sum / 0` turns even a zero gradient into NaN, so masking the value is not enough.
    if node is None or depth == 0:
        return
    if node.name().startswith("DivBackward"):
        node.register_hook(
            lambda grads, _: tuple(g if g is None else g.masked_fill(is_empty & g.isnan(), 0) for g in grads)
        )
    for parent, _ in node.next_functions:
        _silence_division_by_zero(parent, is_empty, depth - 1)
