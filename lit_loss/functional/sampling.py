"""Drawing tokens from logits."""

import math
import warnings
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_loss.functional.floats import widest
from lit_loss.functional.keys import key_of, uniform
from lit_loss.functional.options import check_whole_number

_GROUP = 16


@dataclass(frozen=True)
class TokenSampler:
    """Draws at a temperature, from the ``top_k`` likeliest tokens, and of those from the fewest that hold ``top_p``.

    Temperature 0 takes the likeliest. A draw looks its uniform number up in the cumulative probabilities. Rounding in
    the logits moves each of the boundaries there, so among 50,000 tokens it changes about 1 draw in 100 in float32.
    ``in_stages`` draws a group of tokens, then a group within that, and so on, which has far fewer boundaries. The
    distribution is the same, but a seed gives other tokens.
    """

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None
    in_stages: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be 0 or more, but is {self.temperature}.")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, but is {self.top_p}.")
        if self.top_k is not None:
            check_whole_number("top_k", self.top_k, 1)
        if self.temperature == 0 and (self.top_p < 1 or self.top_k is not None):
            name = "top_p" if self.top_k is None else "top_k"
            warnings.warn(f"{name} has no effect at temperature 0, which takes the likeliest token.", stacklevel=1)

    def __call__(self, logits: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """``[n, vocabulary]`` logits and ``[n]`` uniform numbers, to tokens and their probabilities at temperature 1.

        It works in float64 where the device has it, since coarser noise never reaches a rare token. The results are
        on the device of ``uniforms``.

        >>> TokenSampler()(torch.tensor([[0.2, 0.8]] * 2).log(), torch.tensor([0.1, 0.3]))[0].tolist()
        [0, 1]
        """
        return self.draw(logits, uniforms)[:2]

    def draw(self, logits: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The same, and the log-probability with which each token was in fact drawn."""
        log_probs = widest(logits).log_softmax(-1)
        if log_probs.isnan().any():
            raise FloatingPointError("The model gave logits that are NaN or infinite, so no token can be drawn.")
        if self.temperature == 0:
            tokens = log_probs.argmax(-1, keepdim=True)
            chances = torch.ones_like(log_probs[:, :1])
        else:
            tempered = (log_probs - log_probs.amax(-1, keepdim=True)) / self.temperature
            shares = self._nucleus(self._likeliest(tempered).softmax(-1))
            tokens = _choose_in_stages(shares, uniforms) if self.in_stages else _choose(shares, uniforms)
            chances = shares.gather(1, tokens) / shares.sum(-1, keepdim=True)
        probabilities, drawn = torch.cat([log_probs.gather(1, tokens).exp(), chances.log()], 1).to(uniforms.device).T
        return tokens[:, 0].to(uniforms.device), probabilities, drawn

    def _likeliest(self, logits: Tensor) -> Tensor:
        """Ties, which are common in half precision, go to the lower id on any device."""
        if self.top_k is None or self.top_k >= logits.shape[-1]:
            return logits
        last = logits.topk(self.top_k).values[:, -1:]
        is_above, is_tied = logits > last, logits == last
        has_room = is_tied.cumsum(-1) <= self.top_k - is_above.sum(-1, keepdim=True)
        return logits.masked_fill(~(is_above | (is_tied & has_room)), -torch.inf)

    def _nucleus(self, probabilities: Tensor) -> Tensor:
        if self.top_p == 1:
            return probabilities
        descending, order = probabilities.sort(descending=True, stable=True)
        return probabilities.scatter(1, order, descending * (descending.cumsum(-1) - descending < self.top_p))


def _choose(shares: Tensor, uniforms: Tensor) -> Tensor:
    """``[n, 1]``: a column of each row, in proportion to its share."""
    cumulative = shares.cumsum(-1)
    levels = uniforms.to(shares.dtype).to(shares.device, non_blocking=True)[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, levels)


def _choose_in_stages(shares: Tensor, uniforms: Tensor) -> Tensor:
    if shares.shape[1] <= _GROUP:
        return _choose(shares, uniforms)
    groups = F.pad(shares, (0, -shares.shape[1] % _GROUP)).unflatten(1, (-1, _GROUP))
    independent = uniform(key_of(uniforms.double().contiguous().view(torch.int64)))
    group = _choose_in_stages(groups.sum(-1), independent)
    return group * _GROUP + _choose(groups.take_along_dim(group[..., None], 1)[:, 0], uniforms)
