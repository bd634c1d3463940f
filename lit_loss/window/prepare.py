"""The view of a window that the ``prepare_window`` hook gets."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any, TypeVar

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lit_loss.window.ranks import Ranks

T = TypeVar("T")
Number = TypeVar("Number", int, float, Tensor)


class Window:
    """The window being prepared. Every rank must call its methods in the same order.

    Attributes:
        index: The update's index, which is ``global_step`` before the update.
        rank: This rank's place in the list that :meth:`gather` returns.
        is_filler: For each of this rank's microbatches, whether it is a filler. Leave those out of what you sum.
        is_training: False for evaluation batches, which come only if the module has ``prepares_evaluation_batches``.
    """

    index: int
    rank: int
    is_filler: tuple[bool, ...]
    is_training: bool

    def __init__(self, index: int, is_filler: Sequence[bool], ranks: Ranks, *, is_training: bool = True) -> None:
        self.index = index
        self.is_training = is_training
        self.rank = ranks.rank
        self.is_filler = tuple(is_filler)
        self._ranks = ranks

    def sum(self, value: Number) -> Number:
        """The sum over the data-parallel ranks, elementwise for a tensor.

        Args:
            value: This rank's number or tensor.
        """
        return reduce(operator.add, self._gather("window.sum", value))

    def max(self, value: Number) -> Number:
        """The maximum over the data-parallel ranks, elementwise for a tensor.

        Args:
            value: This rank's number or tensor.
        """
        return reduce(torch.maximum if isinstance(value, Tensor) else max, self._gather("window.max", value))

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order.

        A tensor comes back on the device it was given on; tensors inside other values come back on the host.

        Args:
            value: This rank's value. Anything that can be pickled will do, and shapes may differ between ranks.
        """
        return self._gather("window.gather", value)

    def _gather(self, purpose: str, value: Any) -> list[Any]:
        # A copy, because pickling a view would send all of its storage.
        values = self._ranks.gather(
            purpose, lambda: apply_to_collection(value, Tensor, lambda t: t.detach().to("cpu", copy=True))
        )
        return [v.to(value.device) for v in values] if isinstance(value, Tensor) else values
