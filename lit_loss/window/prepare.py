"""The view of a window that the ``prepare_window`` hook gets."""

import operator
from collections.abc import Mapping, Sequence
from functools import cache, reduce
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lit_loss.functional.diffusion.strata import window_strata
from lit_loss.functional.keyed_random import KeyedRandom, lots_of, read_rows, seeded_random
from lit_loss.functional.keys import key_of
from lit_loss.window.numbers import Keys, Maxima, Sums, in_order_as_ints
from lit_loss.window.ranks import Ranks

T = TypeVar("T")
Number = TypeVar("Number", int, float, Tensor)

_SMALL_TENSOR = 96  # elements, which fit the first round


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
        return self._reduce("window.sum", value, is_sum=True)

    def max(self, value: Number) -> Number:
        """The maximum over the data-parallel ranks, elementwise for a tensor.

        Args:
            value: This rank's number or tensor.
        """
        return self._reduce("window.max", value, is_sum=False)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order.

        A tensor comes back on the device it was given on; tensors inside other values come back on the host.

        Args:
            value: This rank's value. Anything that can be pickled will do, and shapes may differ between ranks.
        """
        return self._gather("window.gather", value)

    def random(self, rows: Sequence[Mapping[str, Any] | Tensor], *, seed: int = 0) -> list[KeyedRandom]:
        """Random numbers for each microbatch's rows, which are the same however the window is split.

        They are new in each update, and copies of a row get different ones. In evaluation they depend on the row
        alone. No generator is used, so a resumed run goes on with the same numbers.

        Args:
            rows: For each microbatch, fillers included, what identifies its rows. That is a token batch, whose
                documents are known by their ``sample_id`` or else their tokens. Or it is a tensor with a row for each,
                such as their indices or the data itself.
            seed: The seed of all the numbers.
        """
        if len(rows) != len(self.is_filler):
            raise ValueError(f"`window.random` takes the rows of {len(self.is_filler)} microbatches, not {len(rows)}.")
        found = [read_rows(part) for part in rows]
        seeds, window_lots = [part.fixed_seeds(seed) for part in found], None
        if self.is_training:
            real = [part for part, is_filler in zip(found, self.is_filler, strict=True) if not is_filler]
            own = [torch.stack([part.keys, part.tiebreaks], 1)[part.is_counted].numpy() for part in real]
            message = {"keys": Keys(np.concatenate([np.zeros((0, 2), np.int64), *own]))}
            keys = self._ranks.reduce("window.random", lambda: message)["keys"]
            of_window = window_strata(*torch.from_numpy(keys.rows).T, seed=seed, step=self.index)[0]
            shares = iter(of_window[keys.own].split([len(part) for part in own]))
            for part, of_part, is_filler in zip(found, seeds, self.is_filler, strict=True):
                of_part.copy_(key_of(of_part, self.index))  # for the rows that take no part in the window's draw
                if not is_filler:
                    of_part[part.is_counted] = next(shares)
            window_lots = cache(lambda name: lots_of(of_window, name).sort().values)
        return [seeded_random(s, part.index, part.offsets, window_lots) for s, part in zip(seeds, found, strict=True)]

    def _reduce(self, purpose: str, value: Any, *, is_sum: bool) -> Any:
        ranks, (form, own) = self._ranks, (None, ()) if self._ranks.is_alone else _as_numbers(value)
        message = {"value": (Sums if is_sum else Maxima)({form: own}), "forms": Maxima({form: ()})}
        found, forms = ranks.reduce(purpose, lambda: message, of_all_replicas=("forms",)).values()
        if form is None or len(forms) > 1:  # no plain numbers, or of another kind on some rank
            larger = torch.maximum if isinstance(value, Tensor) else max
            return reduce(operator.add if is_sum else larger, self._gather(purpose, value))
        if not isinstance(value, Tensor):
            (number,) = found[form]
            return np.array(number).astype(value.dtype)[()] if isinstance(value, np.number) else number
        wide = torch.float64 if value.is_floating_point() else torch.int64
        if value.numel() <= _SMALL_TENSOR:
            # An int64 wraps around, as it does in torch and in a larger tensor.
            numbers = found[form] if value.is_floating_point() else [(n + 2**63) % 2**64 - 2**63 for n in found[form]]
            result = torch.tensor(numbers, dtype=wide, device="cpu").view(value.shape)
        elif is_sum or wide == torch.int64:
            operation = dist.ReduceOp.SUM if is_sum else dist.ReduceOp.MAX
            result = ranks.reduce_tensor(value.detach().to(wide, copy=True), operation)
        else:  # as integers, since a backend's maximum may pass over a NaN
            bits = value.detach().to(wide).masked_fill(value.isnan(), torch.nan).view(torch.int64)
            result = in_order_as_ints(ranks.reduce_tensor(in_order_as_ints(bits), dist.ReduceOp.MAX)).view(wide)
        return result.to(value.dtype).to(value.device)

    def _gather(self, purpose: str, value: Any) -> list[Any]:
        # A copy, because pickling a view would send all of its storage.
        values = self._ranks.gather(
            purpose, lambda: apply_to_collection(value, Tensor, lambda t: t.detach().to("cpu", copy=True))
        )
        return [v.to(value.device) for v in values] if isinstance(value, Tensor) else values


def ranks_of(window: Window) -> Ranks:
    """For lit_loss's own objectives, whose messages are more than one sum or maximum."""
    return window._ranks


def _as_numbers(value: Any) -> tuple[Any, tuple[Any, ...]]:
    """What the ranks' values must have in common to be reduced, or None, and the numbers that go with the message."""
    if isinstance(value, np.signedinteger | np.floating):
        return type(value), (value.item(),)
    if isinstance(value, int | float):
        return "number", (value,)
    if type(value) is not Tensor or value.is_complex() or value.layout != torch.strided:
        return None, ()
    return (value.dtype, tuple(value.shape)), tuple(value.flatten().tolist()) if value.numel() <= _SMALL_TENSOR else ()
