"""Masking rates that differ from token to token.

Token i is masked with probability g_i(r) when its unit's rate is r, so its own schedule is g_i(m(t)). In the time form
of the bound its weight is then that schedule's slope over its value, in place of m'(t) / m(t).

That holds only if g_i does not depend on a token that may be masked, or the mask itself would tell of the token.
"""

from collections.abc import Callable

import torch
from torch import Tensor

TokenRates = Callable[[Tensor], Tensor]  # from the units' rates to the tokens', both [rows, length]

_END_TOLERANCE = 1e-6
_HALVINGS = 30
_JUMP_TOLERANCE = 1e-3


def token_weights(rates_of: TokenRates, rates: Tensor, unit_weights: Tensor, time_steps: int | None) -> Tensor:
    """``[rows, length]``: each token's weight, given its unit's rate and the weight that the unit would have had."""
    if time_steps is not None:
        before = (rates * (1 - unit_weights / time_steps)).clamp(min=0)
        own = rates_of(rates)
        return time_steps * (own - rates_of(before)) / own
    # A derivative in one direction, since a token's rate may be made from those of the others in its unit.
    with torch.inference_mode(False), torch.enable_grad():
        try:
            own, slopes = torch.autograd.functional.jvp(rates_of, rates.clone(), torch.ones_like(rates), strict=True)
        except RuntimeError as error:
            raise ValueError(
                f'estimator="time" weighs a token by the slope of `token_mask_rates`, which autograd cannot follow: '
                f'{error} Write it with differentiable torch operations, or set estimator="discrete".'
            ) from error
    return unit_weights * rates * slopes / own


def check_ends(rates_of: TokenRates, scored: Tensor) -> None:
    """Refuse rates under which the estimate would leave out a part of the bound."""
    for end in (0.0, 1.0):
        found = rates_of(torch.full(scored.shape, end, dtype=torch.float64, device="cpu"))[scored]
        if len(wrong := found[(found - end).abs() > _END_TOLERANCE]):
            raise ValueError(
                f"`token_mask_rates` must rise from 0 to 1 as mask_rate does, but gives {wrong[0]:g} at {end:g}. "
                "To mask at any rates and give up the bound, set biased_flat_weights=True."
            )


def check_continuous(rates_of: TokenRates, scored: Tensor) -> None:
    """A slope misses a jump. Look for one by halving the range, each time towards the larger rise."""
    low, high = (torch.full(scored.shape, end, dtype=torch.float64, device="cpu") for end in (1e-3, 1 - 1e-3))
    at_low, at_high = rates_of(low), rates_of(high)
    for _ in range(_HALVINGS):
        # All tokens share one range, that of the steepest, since a hook may rely on one rate throughout a unit.
        at_middle = rates_of(middle := (low + high) / 2)
        if (at_middle - at_low)[scored].max() > (at_high - at_middle)[scored].max():
            high, at_high = middle, at_middle
        else:
            low, at_low = middle, at_middle
    if (at_high - at_low)[scored].max() > _JUMP_TOLERANCE:
        raise ValueError(
            f'estimator="time" weighs a token by the slope of `token_mask_rates`, but it jumps at a mask_rate of '
            f'{low.max():.3g}. Make it continuous, or set estimator="discrete".'
        )
