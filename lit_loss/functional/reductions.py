"""Reductions: how per-token losses become a total and a count that add up over any split.

``l`` is a token's loss times its weight and scale, and ``n`` the sum of the weights.

=================  ==========================================================
``token_mean``     Σl / n
``sequence_mean``  mean over sequences of (Σl / the sequence's n)
``sequence_sum``   Σl / sequences
``group_mean``     mean over groups of (Σl / the group's n)
``fixed_length``   Σl / (sequences · a given length)
``sum``            Σl
=================  ==========================================================

A sequence is a document. Sequences and groups with n = 0 don't count.
"""

from typing import Literal

import torch
from torch import Tensor

from lit_loss.functional.floats import reciprocal_or_zero, widest
from lit_loss.functional.targets import Targets
from lit_loss.functional.terms import Count, KeyedCount

Reduction = Literal["token_mean", "sequence_mean", "sequence_sum", "group_mean", "fixed_length", "sum"]


def reduction_count(targets: Targets, reduction: Reduction, fixed_length: int | None = None) -> Count:
    """The reduction's denominator for this batch. Without weights it is an integer."""
    weights = targets.scored if targets.weights is None else widest(targets.weights)
    if reduction == "sum":
        return None
    if reduction == "token_mean":
        return weights.sum()
    if reduction == "group_mean":
        keys = _group_ids(targets)
        return KeyedCount(keys.flatten(), _per_group_id(weights, keys))
    sequences = (_per_sequence(weights, targets) > 0).sum()
    if reduction != "fixed_length":
        return sequences
    if fixed_length is None:
        raise ValueError('reduction="fixed_length" needs the length: pass fixed_length=...')
    return sequences * fixed_length


def reduction_factors(targets: Targets, reduction: Reduction) -> Tensor:
    """``[rows, length]``: what each token's loss is multiplied by in the numerator, and 0 where nothing is scored."""
    factors = targets.scored if targets.weights is None else widest(targets.weights)
    if reduction == "sequence_mean":
        shares = reciprocal_or_zero(widest(_per_sequence(factors, targets)))
        factors = factors * (shares[:, None] if targets.documents is None else shares.gather(1, targets.documents))
    return factors if targets.scales is None else factors * widest(targets.scales)


def group_totals(losses: Tensor, targets: Targets) -> Tensor:
    """The numerators of ``group_mean``, from ``[rows, length]`` losses times their factors. Other reductions sum."""
    return _per_group_id(losses, _group_ids(targets))


def _per_sequence(values: Tensor, targets: Targets) -> Tensor:
    if targets.documents is None:
        return values.sum(1)
    # One slot per position keeps the shape independent of the data; unused slots stay 0.
    values = values if values.is_floating_point() else values.long()
    return torch.zeros_like(values).scatter_add(1, targets.documents, values)


def _per_group_id(values: Tensor, group_ids: Tensor) -> Tensor:
    values = values if values.is_floating_point() else values.long()
    return values.sum(1) if group_ids.shape[1] == 1 else values.flatten()


def _group_ids(targets: Targets) -> Tensor:
    if targets.group_ids is None:
        raise ValueError('reduction="group_mean" needs `group_id` in the batch: one integer per row or per token.')
    return targets.group_ids
