"""What passes between the window and a mixin during one microbatch's step."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from lit_loss.functional.floats import at_least_float32
from lit_loss.functional.terms import KeyedCount, LossTerm

# Sums that are reported beside the terms and play no part in the gradient. The window adds them up by name.
Statistics = dict[str, Any]


@dataclass
class KeyedScale:
    """A factor per key, on the step's device."""

    sorted_keys: Tensor
    factors: Tensor

    def of(self, keys: Tensor) -> Tensor:
        keys = keys.to(self.sorted_keys).contiguous()
        slots = torch.searchsorted(self.sorted_keys, keys).clamp(max=len(self.sorted_keys) - 1)
        return self.factors[slots] * (self.sorted_keys[slots] == keys)


@dataclass
class Scales:
    """(real microbatches in the window) / (global count), for each term that has a count.

    These are tensors so that ``torch.compile`` does not specialize on their values. Scalars stay on the host, where
    any device's kernel can read them without a transfer.
    """

    of_plain_sum: Tensor
    of_mean: dict[str, Tensor]
    of_keyed: dict[str, KeyedScale]

    def apply(self, name: str, term: LossTerm) -> Tensor:
        total = at_least_float32(term.total)
        if term.count is None:
            return total * self.of_plain_sum.to(total.dtype)
        if isinstance(term.count, KeyedCount):
            if name in self.of_keyed:
                return (total * self.of_keyed[name].of(term.count.keys).to(total)).sum()
        elif name in self.of_mean:
            return total * self.of_mean[name].to(total.dtype)
        return total.sum() * 0  # empty in the whole window; still attached, so that every rank reduces its gradients


@dataclass
class Step:
    """Plain data, so that a compiled step can read and write it. The window looks at it afterwards."""

    scales: Scales | None  # None in evaluation
    is_empty: bool = False  # whether every announced count is 0
    precomputed: Any = None  # what the mixin worked out on the host for this microbatch, such as its noise
    inputs: list[Tensor] = field(default_factory=list)  # the microbatch's tensors, as the step was given them
    sequence_mesh: DeviceMesh | None = None  # the ranks that each take a slice of its rows
    # Computes its part of a loss over the whole window. It is told whether the user has asked for that by name.
    whole_term: Callable[[bool], LossTerm | None] | None = None
    is_loss_unused: bool = False  # whether backward has yet to reach what `normalized_loss` returned
    terms: list[Mapping[str, LossTerm]] = field(default_factory=list)
    statistics: list[tuple[LossTerm, Statistics]] = field(default_factory=list)  # each with the term it describes
    errors: list[Exception] = field(default_factory=list)  # raised when the window closes, on all ranks together
    checks: list[tuple[Callable[..., None], tuple[Any, ...]]] = field(default_factory=list)

    @property
    def is_training(self) -> bool:
        return self.scales is not None

    def check_later(self, check: Callable[..., None], *arguments: Any) -> None:
        """Call ``check`` when the window closes, with its tensors on the host. What it raises reaches all ranks."""
        self.checks.append((check, arguments))

    def raise_later_if(self, flag: Tensor, message: str) -> None:
        """A ValueError, if the flag on the device turns out to be True."""
        self.check_later(_raise_if, flag, message)

    def watch(self, loss: Tensor) -> None:
        """Notice a step that calls ``normalized_loss`` but trains on another loss. A compiled graph hides that."""
        if self.is_training and loss.requires_grad and not torch.compiler.is_compiling():
            self.is_loss_unused = True
            step = weakref.proxy(self)  # a hook that held the step would keep its graph alive in a cycle
            loss.register_hook(lambda _: setattr(step, "is_loss_unused", False))

    def counted_statistics(self) -> list[Statistics]:
        """The statistics of the terms that went into the loss.

        A step may compute other terms only to log them, such as a teacher's, and their tokens must not be counted.
        """
        used = {id(part) for terms in self.terms for term in terms.values() for part in (term.total, term.count)}
        used.discard(id(None))
        counted = [values for term, values in self.statistics if used & {id(term.total), id(term.count)}]
        return counted or [values for _, values in self.statistics]  # the user has merged them into a new term


def _raise_if(flag: Tensor, message: str) -> None:
    if flag:
        raise ValueError(message)


def attached_zero(parameters: Iterable[Tensor]) -> Tensor | int:
    """A zero whose backward pass reaches each trainable parameter, as engines expect of every rank."""
    own = (p.to_local() if isinstance(p, DTensor) else p for p in parameters if p.requires_grad)
    return sum(p.flatten()[:0].sum(dtype=torch.float32) for p in own)
