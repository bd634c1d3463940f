"""Losses on pairs of answers, of which one was chosen over the other.

An answer's score s is the sum, over its n scored tokens, of the log-probability less that under a reference.

=========  =======================================  ====================
``dpo``    -logsigmoid(β · (s⁺ - s⁻))               Rafailov et al. 2023
``ipo``    (s⁺ / n⁺ - s⁻ / n⁻ - 1 / (2β))²          Azar et al. 2023
``simpo``  -logsigmoid(β · (s⁺ / n⁺ - s⁻ / n⁻) - m)  Meng et al. 2024
=========  =======================================  ====================

SimPO has no reference, and m is its target margin. IPO's paper has no n, but the implementations in use divide by it.
"""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_loss.functional.floats import widest
from lit_loss.functional.targets import Targets

PreferenceLoss = Literal["dpo", "ipo", "simpo"]

_TIE = 1e-4  # in nats. Scores that should be equal differ by rounding, which depends on the split.


class PairValues(NamedTuple):
    """``[slots]`` each, and 0 in a slot that holds no pair that counts."""

    loss: Tensor
    chosen_reward: Tensor
    rejected_reward: Tensor
    margin: Tensor
    accuracy: Tensor


def count_documents(targets: Targets) -> Tensor:
    """A row holds at least one, even if all of it is padding."""
    return _documents_by_row(targets).sum()


def scored_pairs(chosen: Targets, rejected: Targets) -> Tensor:
    """``[slots]``: whether each pair has a scored token on both sides."""
    first, second = _by_pair(chosen.scored.long(), chosen, rejected.scored.long(), rejected)
    return (first > 0) & (second > 0)


def pair_values(
    chosen_scores: Tensor,
    chosen: Targets,
    rejected_scores: Tensor,
    rejected: Targets,
    *,
    kind: PreferenceLoss,
    beta: float,
    target_margin: float = 0.0,
) -> PairValues:
    """Each pair's loss and rewards, from the tokens' ``[rows, length]`` scores, which are 0 where nothing is scored."""
    # The loss is a difference of two long sums, so they are taken in float64.
    first, second = _by_pair(widest(chosen_scores), chosen, widest(rejected_scores), rejected)
    if kind != "dpo":
        lengths = _by_pair(chosen.scored.long(), chosen, rejected.scored.long(), rejected)
        first, second = first / lengths[0].clamp(min=1), second / lengths[1].clamp(min=1)
    lead = first - second
    loss = (lead - 1 / (2 * beta)).square() if kind == "ipo" else -F.logsigmoid(beta * lead - target_margin)
    values = loss, beta * first, beta * second, beta * lead, (lead > _TIE).to(lead.dtype)
    counts = scored_pairs(chosen, rejected)
    return PairValues(*(torch.where(counts, part, 0) for part in values))


def _by_pair(first: Tensor, of_first: Targets, second: Tensor, of_second: Targets) -> tuple[Tensor, Tensor]:
    first, second = _by_document(first, of_first), _by_document(second, of_second)
    slots = min(len(first), len(second))
    return first[:slots], second[:slots]


def _by_document(values: Tensor, targets: Targets) -> Tensor:
    """``[slots]``: each document's sum, row after row. One slot per position keeps the shape apart from the data."""
    if targets.documents is None or not values.shape[1]:
        return values.sum(1)
    in_row = _documents_by_row(targets)
    slots = targets.documents + (in_row.cumsum(0) - in_row)[:, None]
    return values.new_zeros(values.numel()).index_add(0, slots.flatten(), values.flatten())


def _documents_by_row(targets: Targets) -> Tensor:
    if targets.documents is None:
        return targets.ids.new_ones(len(targets.ids))
    return targets.documents[:, -1:].sum(1) + 1
