"""The probability that a planner reveals a set of positions (dUltra, arXiv 2512.21446).

Each eligible position is revealed with probability p = sigmoid(z). If none is, the likeliest, k, is forced. So k is
revealed alone whether or not it was drawn, and P({k}) is the product of 1 - p over the others.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_loss.functional.floats import at_least_float32


def unmask_log_prob(planner_logits: Tensor, eligible: Tensor, revealed: Tensor) -> Tensor:
    """The log-probability that a planner reveals the set U of the eligible positions E in one step, as ``[rows]``.

    With z the planner's logits, it is this sum, in float32 or wider::

        Σ logsigmoid(z) over U  +  Σ logsigmoid(-z) over the rest of E

    If U is the likeliest position alone, its own term is dropped. Ties go to the lowest index. Nothing is clamped, and
    the probabilities of the non-empty sets add up to 1. An empty E gives 0; otherwise an empty U gives -inf.

    Args:
        planner_logits: ``[rows, length]`` logits of revealing each position. Those outside E affect neither the value
            nor the gradient, even if they are NaN.
        eligible: ``[rows, length]``, True at the positions that the step could reveal.
        revealed: ``[rows, length]``, True at the positions that it did reveal. Only the eligible positions are read.

    >>> eligible, revealed = torch.ones(3, 2, dtype=torch.bool), torch.tensor([[1, 0], [0, 1], [1, 1]]).bool()
    >>> unmask_log_prob(torch.zeros(3, 2), eligible, revealed).exp().tolist()
    [0.5, 0.25, 0.25]
    """
    shapes = [tuple(part.shape) for part in (planner_logits, eligible, revealed)]
    if planner_logits.ndim != 2 or len(set(shapes)) > 1:
        raise ValueError(f"planner_logits, eligible and revealed must share one shape [rows, length], not {shapes}.")
    if eligible.dtype != torch.bool or revealed.dtype != torch.bool:
        raise TypeError(f"eligible and revealed must be boolean, but are {eligible.dtype} and {revealed.dtype}.")
    is_forced = is_likeliest_alone(planner_logits, eligible, revealed)
    log_probs = draw_log_prob(planner_logits, eligible, revealed, is_forced)
    return log_probs.masked_fill(eligible.any(1) & ~(eligible & revealed).any(1), -torch.inf)


def draw_log_prob(planner_logits: Tensor, eligible: Tensor, revealed: Tensor, is_forced: Tensor) -> Tensor:
    """``[rows]``: independent draws, less that of the revealed position in the rows where it ``is_forced``."""
    is_drawn = eligible & ~(revealed & is_forced[:, None])
    logits = at_least_float32(planner_logits).masked_fill(~is_drawn, 0)
    return F.logsigmoid(torch.where(revealed, logits, -logits)).masked_fill(~is_drawn, 0).sum(1)


def is_likeliest_alone(planner_logits: Tensor, eligible: Tensor, revealed: Tensor) -> Tensor:
    """``[rows]``: whether the revealed set is the one that an empty draw gives."""
    return ((revealed & eligible) == likeliest(planner_logits, eligible)).all(1)


def likeliest(planner_logits: Tensor, eligible: Tensor) -> Tensor:
    """``[rows, length]``: True at each row's first eligible position with the highest logit."""
    logits = planner_logits.detach().masked_fill(~eligible, -torch.inf)
    is_highest = eligible & (logits == F.pad(logits, (0, 1), value=-torch.inf).amax(1, keepdim=True))
    return is_highest & (is_highest.cumsum(1) == 1)
