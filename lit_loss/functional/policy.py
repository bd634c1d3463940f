"""Group relative policy optimization (Shao et al. 2024, DeepSeekMath), on log-probabilities of any unit."""

import math

import torch
from torch import Tensor

_SPREAD_FLOOR = 1e-4  # or rewards that differ by rounding alone would get advantages of size 1


def group_advantages(rewards: Tensor, *, scale: bool = False, lowest: float | None = None) -> Tensor:
    """``[groups, size]`` rewards less their group's mean, perhaps over its sample standard deviation.

    Advantages below ``lowest`` become 0, which is dUltra's gate.

    >>> group_advantages(torch.tensor([[0.0, 1.0, 5.0]]), lowest=-1).tolist()
    [[0.0, -1.0, 3.0]]
    """
    shifted = rewards - rewards[:, :1]  # so that equal rewards give exactly 0, on which a gate at 0 depends
    advantages = shifted - shifted.mean(1, keepdim=True)
    if scale:
        spread = advantages.square().sum(1, keepdim=True).div(rewards.shape[1] - 1).sqrt()
        advantages = advantages / (spread + _SPREAD_FLOOR)
    return advantages if lowest is None else advantages.masked_fill(advantages < lowest, 0)


def clipped_loss(log_ratios: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """-min(r · A, clip(r, 1 - low, 1 + high) · A) for each ratio r, and whether it was clipped.

    The bound is put on log r, so a clipped ratio that would overflow still has a gradient of 0.
    """
    lowest, highest = math.log1p(-low) if low < 1 else -math.inf, math.log1p(high)
    bounded = torch.where(advantages < 0, log_ratios.clamp(min=lowest), log_ratios.clamp(max=highest))
    return -advantages * bounded.exp(), (bounded != log_ratios) & (advantages != 0)


def kl_estimate(log_probs: Tensor, old_log_probs: Tensor, reference_log_probs: Tensor) -> Tensor:
    """r · (exp(d) - d - 1), with d = log reference - log policy and r the ratio of the policy to the old one.

    Its mean under the old policy is KL(policy ‖ reference) for any weights, so the mean of its gradient is that KL's
    too. Without r, the gradient would be that of the opposite KL. Both hold for one draw from a given state.
    """
    difference = reference_log_probs - log_probs
    return (log_probs - old_log_probs).exp() * (difference.expm1() - difference)
