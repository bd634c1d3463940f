"""What passes between the window and a mixin during one microbatch's step."""

import itertools
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lit_loss.functional.floats import widen
from lit_loss.functional.terms import Count, KeyedCount, LossTerm

TOKEN_TERM = "tokens"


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
        total = widen(term.total)
        if term.count is None:
            return total * self.of_plain_sum.to(total.dtype)
        if isinstance(term.count, KeyedCount):
            if name in self.of_keyed:
                return (total * self.of_keyed[name].of(term.count.keys).to(total)).sum()
        elif name in self.of_mean:
            return total * self.of_mean[name].to(total.dtype)
        return total.sum() * 0  # empty in the whole window; still attached, so that every rank reduces its gradients


@dataclass
class TokenSums:
    """What perplexity and the token counter need, whatever the reduction."""

    term: LossTerm
    nats: Tensor
    tokens: Tensor
    label_range: Tensor
    vocab_size: int
    nats_by_draw: Tensor | None = None  # where `nats` is a Monte Carlo estimate: see `metrics.MonteCarloError`


@dataclass
class Step:
    """Plain data, so that a compiled step can read and write it. The window looks at it afterwards."""

    scales: Scales | None  # None in evaluation
    is_empty: bool = False  # whether every announced count is 0
    plan: Any = None  # what the mixin worked out on the host for this microbatch, such as its noise
    inputs: list[Tensor] = field(default_factory=list)  # the microbatch's tensors, as the step was given them
    sequence_mesh: Any = None  # the ranks that each take a slice of its rows
    is_loss_unused: bool = False  # whether backward has yet to reach what `normalized_loss` returned
    terms: list[Mapping[str, LossTerm]] = field(default_factory=list)
    token_sums: list[TokenSums] = field(default_factory=list)
    errors: list[Exception] = field(default_factory=list)  # raised later, on all ranks together
    alarms: list[tuple[Tensor, str]] = field(default_factory=list)  # likewise, if the flag on the device is True

    @property
    def is_training(self) -> bool:
        return self.scales is not None

    def watch(self, loss: Tensor) -> None:
        """Notice a step that calls ``normalized_loss`` but trains on another loss. A compiled graph hides that."""
        if self.is_training and loss.requires_grad and not torch.compiler.is_compiling():
            self.is_loss_unused = True
            step = weakref.proxy(self)  # a hook that held the step would keep its graph alive in a cycle
            loss.register_hook(lambda _: setattr(step, "is_loss_unused", False))

    def counted_token_sums(self) -> list[bool]:
        """Which of ``token_sums`` belong to the objective, and not to a teacher's pass, say, that was only logged."""
        used = {id(part) for terms in self.terms for term in terms.values() for part in (term.total, term.count)}
        is_used = [not used.isdisjoint({id(s.term.total), id(s.term.count)} - {id(None)}) for s in self.token_sums]
        return is_used if any(is_used) else [True] * len(is_used)  # the user has merged them into a new term


class Planner:
    """Lets a mixin plan its steps over the whole window. The batches stay as they are."""

    shared: Any = None  # sent to the other ranks with this rank's counts

    def plans(self, shared_by_rank: list[Any], *, rank: int, index: int, fillers: list[Any]) -> Iterator[Any]:
        """Each microbatch's ``Step.plan``, then each filler's. ``index`` is the update's."""
        return itertools.repeat(None)


class Objective(Protocol):
    """What the window asks of a module that has one of the mixins."""

    on_nonfinite: str
    _loss_step: Step | None
    _on_filler: bool
    # It may also have `_window_uses`: the number of updates that each prepared window serves.

    def loss_counts(self, batch: Any) -> Mapping[str, Count]: ...
    def log_name(self, stage: str, metric: str) -> str | None: ...
    def _set_up_loss(self) -> None: ...
    def _check_evaluation_batch(self, batch: Any, step_name: str) -> None: ...
    def _plan_evaluation(self, batch: Any, step_name: str) -> Any: ...
    def _planner(self, batches: list[Any]) -> Planner: ...
    def _full_precision_tensors(self, batch: Any) -> list[Tensor]: ...


def attached_zero(parameters: Iterable[Tensor]) -> Tensor | int:
    """A zero whose backward pass reaches each trainable parameter, as engines expect of every rank."""
    own = (p.to_local() if isinstance(p, DTensor) else p for p in parameters if p.requires_grad)
    return sum(p.flatten()[:0].sum(dtype=torch.float32) for p in own)
