"""The gradient of a loss over the whole window, in the memory of one microbatch (Gao et al. 2021, arXiv:2101.06983).

1. Before the window's first step, the features of all later microbatches are computed without a graph.
2. The first step computes its own with a graph, joins all ranks' features, and evaluates the loss. Its backward pass
   reaches the loss's own parameters and the first microbatch, and leaves the gradient of every other row behind.
3. Each later step computes its features again, with a graph and the same random draws, and passes that gradient on.

So the first microbatch runs only once, and without accumulation nothing runs twice.

The loss enters the window as a plain sum. Each of the R ranks that have data adds loss / R, which gives the loss's own
parameters their gradient once. A row's gradient comes from its own rank alone, so that is multiplied by R.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lit_loss.functional.floats import at_least_float32, reciprocal_or_zero
from lit_loss.functional.terms import LossTerm
from lit_loss.window.batches import copy_of
from lit_loss.window.objective import WholeLoss
from lit_loss.window.step import Step, attached_zero
from lit_loss.window.whole.features import Features, FeatureTable, Joined, checked_features, checked_loss, form_of
from lit_loss.window.whole.repeating import RandomState, without_side_effects
from lit_loss.window.worker import Worker

_FLOAT32_TOLERANCE = 1e-4  # a pass without a graph may take other kernels
_ROUNDINGS = 4  # the tolerance in half precision, in units of its last place
_CHANGED = (
    "`row_features` gave another {key!r} when it ran on the same microbatch again, so the gradient would be wrong. "
    "Only the global generators of torch, NumPy and Python are replayed, so draw from those. Update a moving average "
    "of weights only when a window ends. Keep layers that change with each call, such as spectral norm, out of the "
    "features. Change batches only in the collator, in `prepare_window` or in a transfer hook."
)
_TAKEN_TWICE = (
    "This step calls `normalized_loss` several times, so say which loss includes the window's: give that call "
    "`with_window_loss=True`, and the others False. Only under manual optimization without accumulation may several "
    "calls include it."
)


@dataclass
class _Draws:
    """Where the generators stood in a microbatch's first pass."""

    before_transfer: RandomState
    before_features: RandomState


class GradientCache:
    """One rank's part of one training window. The window calls the methods in their order here."""

    def __init__(self, worker: Worker, loss: WholeLoss, dealt_batch_size: int | None, is_manual: bool) -> None:
        self.was_computed = self.was_trained_on = False  # in the current step
        self._is_manual, self._is_whole_window = is_manual, False
        self._worker, self._loss, self._dealt_batch_size = worker, loss, dealt_batch_size
        self._table = FeatureTable()
        self._draws: dict[int, _Draws] = {}
        self._before_replay: RandomState | None = None
        self._has_joined = self.is_empty = False
        self._tolerance = _FLOAT32_TOLERANCE
        self._gradients = _Gradients()
        self._differentiable: set[str] = set()

    def before_transfer(self, position: int) -> None:
        """The transfer hooks may augment a batch at random, and must do so as they did for the first pass."""
        if position in self._draws:
            self._before_replay = RandomState(self._worker.ranks.device)
            self._draws[position].before_transfer.restore()

    def before_step(self, position: int, later: Sequence[Any], real: int) -> None:
        """``later`` are the microbatches after this one, on the host, and ``real`` is this rank's number in all."""
        if self._before_replay is not None:
            self._before_replay.restore()
            self._before_replay = None
        self.was_computed = self.was_trained_on = False
        self._is_whole_window = position == 0 and not later
        if position == 0:
            self._table, self._has_joined = FeatureTable(), False
            for later_position, batch in enumerate(later, start=1):
                self._run_without_graph(later_position, batch, is_filler=later_position >= real)

    def term(self, step: Step, batch: Any, position: int, is_filler: bool, is_asked_for: bool) -> LossTerm | None:
        """Called inside the step, where an engine has gathered the weights, for each of its normalized losses."""
        if not torch.is_grad_enabled():
            return None
        if self.was_computed:
            if not (is_asked_for or self._is_manual):  # the step returns one sum of its losses
                return None
            if not (is_asked_for and self._is_manual and self._is_whole_window):
                raise RuntimeError(_TAKEN_TWICE)
            self._table = FeatureTable()
        self.was_computed = True
        total = self._first_total(batch, is_filler) if position == 0 else self._later_total(step, batch, position)
        if total.requires_grad:
            total.register_hook(partial(_note_backward, weakref.proxy(self)))
        else:  # only the loss's own parameters train, and they have their gradient already
            self.was_trained_on = True
        return LossTerm(total, 0 if self.is_empty else None)

    def raise_if_awaited(self, error: Exception) -> None:
        """If the first step has left the loss out, the other ranks are waiting for its features. Send them this."""
        if not self._has_joined:
            self._table.error = error
            self._table.join(self._worker.ranks, None)

    def _run_without_graph(self, position: int, batch: Any, *, is_filler: bool) -> None:
        worker = self._worker
        before_transfer = RandomState(worker.ranks.device)
        with torch.no_grad(), without_side_effects(worker.module):
            batch = worker.engine.transfer(copy_of(batch))  # a copy, because hooks and steps may change it in place

        def run() -> None:
            draws = self._draws[position] = _Draws(before_transfer, RandomState(worker.ranks.device))
            draws.before_features.restore()  # cuDNN's recurrent layers seed their dropout only when the state is set
            with without_side_effects(worker.module):
                self._table.add(position, batch, self._loss.row_features, is_filler=is_filler)

        worker.engine.call_inside(run)

    def _first_total(self, batch: Any, is_filler: bool) -> Tensor:
        own = self._table.add(0, batch, self._loss.row_features, is_filler=is_filler)
        self._has_joined = True
        joined = self._table.join(self._worker.ranks, self._dealt_batch_size)
        self._differentiable, self.is_empty = joined.differentiable, joined.rows == 0
        self._tolerance = _tolerance(self._worker.module, self._worker.ranks.device, own)
        if self.is_empty:
            return _zero_attached_to(own, self._worker.ranks.device)
        features = joined.features | {
            key: self._attach(key, own[key], joined) for key in own if key in self._differentiable
        }
        loss = at_least_float32(checked_loss(self._worker.window_loss(features))) / joined.ranks_with_data
        if loss.requires_grad:
            loss.register_hook(self._gradients.note_scale)
        else:
            raise ValueError("What `window_loss` returned has no gradient. Don't detach it, or all of its features.")
        return loss

    def _attach(self, key: str, first: Tensor, joined: Joined) -> Tensor:
        """The joined features of one key, whose gradient goes to the first microbatch and is kept for the others."""
        rows = {position: len(part[key]) for position, part in sorted(self._table.parts.items())}
        split = partial(self._gradients.split, key, joined.own_places, rows, joined.ranks_with_data)
        first = first if first.requires_grad else first.detach().requires_grad_()
        return _Rerouted.apply(first[: rows.get(0, 0)], lambda: joined.features.pop(key), split)

    def _later_total(self, step: Step, batch: Any, position: int) -> Tensor:
        with self._draws.pop(position).before_features.replayed():
            features = checked_features(self._loss.row_features(batch))
        first = self._table.parts.pop(position, None)
        is_usable = first is not None and self._compare(step, first, features)
        total = torch.zeros((), device=self._worker.ranks.device)
        for key, values in features.items():
            if values.requires_grad and (self.is_empty or key in self._gradients.by_key):
                if is_usable and not self.is_empty:
                    resumed = partial(self._gradients.scaled, self._gradients.by_key[key].pop(position))
                    total = total + _Rerouted.apply(values, partial(torch.zeros_like, total), resumed)
                else:
                    total = total + attached_zero([values])
        return total

    def _compare(self, step: Step, first: Features, second: Features) -> bool:
        """Have the window raise if the features have changed. False if they no longer even have the same shapes."""
        for key in first | second:
            if form_of(first).get(key) != form_of(second).get(key) or len(first[key]) != len(second[key]):
                step.errors.append(ValueError(_CHANGED.format(key=key)))
                return False
            if second[key].requires_grad and key not in self._differentiable:
                step.errors.append(
                    ValueError(
                        f"The feature {key!r} has a gradient in some microbatches, but not in the window's first. "
                        "Compute it by the network for every row, and mask the rows that lack it in `window_loss`."
                    )
                )
            step.raise_later_if(_differ(first[key], second[key].detach(), self._tolerance), _CHANGED.format(key=key))
        return True


class _Gradients:
    """What the first backward pass leaves for the later ones."""

    def __init__(self) -> None:
        self.by_key: dict[str, dict[int, Tensor]] = {}  # and then by position; only the keys that the loss has used
        self._first_scale = torch.ones(())

    def note_scale(self, scale: Tensor) -> None:
        self._first_scale = scale.detach()

    def split(self, key: str, own_places: Tensor, rows: dict[int, int], ranks: int, gradient: Tensor) -> Tensor:
        """Keep this rank's rows of the gradient by microbatch, and return the first one's."""
        own = gradient.detach()[own_places] * ranks
        self.by_key[key] = dict(zip(rows, own.split(list(rows.values())), strict=False)) if rows else {}
        return self.by_key[key].pop(0, own)

    def scaled(self, kept: Tensor, scale: Tensor) -> Tensor:
        """A kept gradient has the first step's factors in it, float16's loss scale too. Put in this one's."""
        return kept * (scale * reciprocal_or_zero(self._first_scale)).to(kept.dtype)


class _Rerouted(torch.autograd.Function):
    """A value that was not computed from ``source``, and a function that turns its gradient into that of ``source``."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, value: Any, to_source: Any) -> Tensor:
        ctx.to_source, ctx.device = to_source, source.device
        return value()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.to_source(gradient).to(ctx.device), None, None


def _note_backward(cache: GradientCache, _: Tensor) -> None:
    cache.was_trained_on = True


def _zero_attached_to(features: Features, device: torch.device) -> Tensor:
    return torch.zeros((), device=device) + attached_zero(features.values())


def _tolerance(module: nn.Module, device: torch.device, features: Features) -> float:
    """By the narrowest format that the features have passed through."""
    dtypes = {tensor.dtype for tensor in (*module.parameters(), *features.values()) if tensor.is_floating_point()}
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        dtypes.add(torch.get_autocast_dtype(device.type))
    if device.type == "cuda":
        dtypes.add(torch.float16)  # TF32 has as many digits
    return max([_FLOAT32_TOLERANCE, *(_ROUNDINGS * torch.finfo(dtype).eps for dtype in dtypes if dtype.itemsize > 1)])


def _differ(first: Tensor, second: Tensor, tolerance: float) -> Tensor:
    """A flag on the device. Values that are not finite are left to the window's own check."""
    if not first.is_floating_point():
        return (first != second).any()
    first, second = (at_least_float32(values).nan_to_num(0, 0, 0) for values in (first, second))
    return (first - second).norm() > tolerance * first.norm()
