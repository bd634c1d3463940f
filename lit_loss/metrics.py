"""Reported values as torchmetrics states: sums and counts in float64, divided only at the end."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchmetrics import Metric

from lit_loss.functional.floats import as_float64
from lit_loss.functional.terms import KeyedCount, keyed_shares


class _SummedMetric(Metric):
    full_state_update = False

    def __init__(self) -> None:
        # The window has summed over the ranks already, in the same collective that carries its error flags.
        super().__init__(sync_on_compute=False, compute_with_cache=False)


class TermMetric(_SummedMetric):
    """A term's value, and what it adds to the objective: Σtotal / Σcount, or Σtotal for a plain sum."""

    sums: Tensor  # the total, the contribution and the count

    def __init__(self, *, is_plain_sum: bool = False) -> None:
        super().__init__()
        self.is_plain_sum = is_plain_sum
        self.add_state("sums", as_float64([0, 0, 0]), dist_reduce_fx="sum")

    def update(self, total: float, contribution: float, count: float) -> None:
        """``contribution`` is the total times the term's coefficient."""
        self.sums.add_(as_float64([total, contribution, count]))

    def reset(self) -> None:
        """In place, since this happens in every window, and setting a module's attributes is slow."""
        self.sums.zero_()

    def compute(self) -> Tensor:
        """``[2]``: the value, and the value with its coefficient."""
        return self.sums[:2] / (1 if self.is_plain_sum else self.sums[2])


class KeyedTermMetric(_SummedMetric):
    """As :class:`TermMetric`, for the weighted mean of Σtotal / Σcount over the non-empty keys."""

    keys: list[Tensor]
    sums: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("keys", [], dist_reduce_fx="cat")
        self.add_state("sums", [], dist_reduce_fx="cat")

    def update(self, keys: Sequence[int], sums: Sequence[Sequence[float]]) -> None:
        """``sums`` holds each key's total, contribution, count, weight and log-weight."""
        self.keys.append(torch.tensor(keys, dtype=torch.int64, device="cpu"))
        self.sums.append(as_float64(sums).view(-1, 5))

    def compute(self) -> Tensor:
        sums = torch.cat(self.sums)
        count = KeyedCount(torch.cat(self.keys), sums[:, 2], sums[:, 3], log_weights=sums[:, 4])
        return keyed_shares(count) @ sums[:, :2]
