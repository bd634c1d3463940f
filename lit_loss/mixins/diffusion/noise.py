"""What masked diffusion works out on the host before a step: the canvas, and noise that is spread over the window."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_loss.functional.diffusion.canvas import Canvas
from lit_loss.functional.diffusion.noise import Noise, NoiseSource
from lit_loss.functional.diffusion.strata import one_of_several, window_strata
from lit_loss.functional.diffusion.units import Units, check_clean, diffusion_targets, tiebreaks_together
from lit_loss.functional.keyed_random import read_rows
from lit_loss.functional.keys import key_of
from lit_loss.functional.targets import TOKEN_KEYS
from lit_loss.mixins.diffusion.hooks import HOOKS, NoiseHooks, hooked_noise
from lit_loss.mixins.token_batch import mapping_of
from lit_loss.network.view import Network, overrides
from lit_loss.window.numbers import Keys
from lit_loss.window.objective import Precomputation


@dataclass(eq=False)
class StepNoise:
    """What a step needs besides its batch. There is one for each of its token batches."""

    shape: tuple[int, ...]  # of the ids as they were given, before any are added for the canvas
    targets_in_text: Tensor  # also without the canvas; a tensor, so that `torch.compile` does not specialize on it
    canvas: Canvas | None
    scored: Tensor
    noises: tuple[Noise, ...]  # the loss is the mean over these
    # In training, `noises` is one draw. This makes any number of them, for an objective that asks for more.
    redraw: Callable[[int], tuple[Noise, ...]] | None = None
    errors: list[Exception] = field(default_factory=list)  # of the user's hooks, for the step to raise on all ranks
    scored_ids: Tensor | None = None  # the rows that the step scored first, which no other batch may follow


class HostBatch:
    """A batch's tokens on the host, and on the canvas if there is one."""

    def __init__(self, batch: Mapping[str, Any], options: NoiseHooks) -> None:
        self._options = options
        self.batch = {k: v.cpu() if k in TOKEN_KEYS and isinstance(v, Tensor) else v for k, v in batch.items()}
        self.targets = diffusion_targets(self.batch, shift_logits=options.shift_logits)
        self._given, self._given_targets = self.batch, self.targets
        self.canvas = options._canvas_for(self.targets)
        if self.canvas is not None:
            self.batch = self.canvas.apply(self.batch)
            self.targets = diffusion_targets(self.batch, shift_logits=options.shift_logits)

    @cached_property
    def source(self) -> NoiseSource:
        return NoiseSource(self.batch, self.targets, self._options.block_size, self._options.shift_logits)

    @cached_property
    def for_hooks(self) -> dict[str, Any]:
        """The batch with the user's own tensors on the host too, and those for each token on the canvas."""
        if not overrides(self._options, *HOOKS):  # nothing reads them, and a copy would wait for the device
            return self.batch
        own = {k: v.cpu() for k, v in self._given.items() if k not in TOKEN_KEYS and isinstance(v, Tensor)}
        if self.canvas is not None:
            own |= {k: self.canvas.move(v) for k, v in own.items() if v.shape[:2] == self._given_targets.ids.shape}
        return self.batch | own

    def window_units(self) -> Units:
        """A hook may read any entry, so rows that differ in one are no copies, whose noise could be swapped."""
        units = self.source.units
        if not overrides(self._options, *HOOKS):
            return units
        contents = key_of(units.contents, read_rows(self.for_hooks).tiebreaks)
        return replace(units, contents=contents, tiebreaks=contents[units.documents])

    def with_noise(self, noises: Iterable[Noise]) -> StepNoise:
        given = self._given_targets
        return StepNoise(tuple(given.ids.shape), given.scored.sum(), self.canvas, self.targets.scored, tuple(noises))

    def evaluation_noise(self, draws: int) -> StepNoise:
        return self.with_noise(self.source.for_evaluation(self._options.seed, draws))

    def training_noise(self, share: tuple[Tensor, Tensor] | None) -> StepNoise:
        """From the units' share of ``window_strata``. A filler has none, and any noise will do for it."""
        errors: list[Exception] = []

        def draw(index: int, draws: int) -> Noise:
            try:
                if share is not None:
                    seeds, uniforms = one_of_several(*share, index=index, draws=draws)
                    return hooked_noise(self._options, self.for_hooks, self.source, seeds, uniforms)
            except Exception as error:  # this is outside any collective, so raising would leave the other ranks waiting
                errors.append(error)
            return self.source.evaluation_draw(self._options.seed, index, draws)

        def redraw(draws: int) -> tuple[Noise, ...]:
            return tuple(draw(index, draws) for index in range(draws))

        return replace(self.with_noise(redraw(1)), redraw=redraw, errors=errors)

    def checked(self) -> "HostBatch":
        """Refuse what cannot be scored, and warn of what would let the layout reach the network."""
        options, batch, targets = self._options, self._given, self._given_targets
        if batch.get("mask_rate") is not None:
            raise ValueError(
                "The batch has a `mask_rate`, but the rates are drawn for it, and the network gets those. Remove it. "
                "To choose the rates yourself, give it another name, and read it in `token_mask_rates`."
            )
        check_clean(batch, targets, options.mask_token_id)
        options._check_values(targets)
        has_own_mask = batch.get("attention_mask") is not None and targets.kept is None
        if has_own_mask and (options.block_size is not None or self.canvas is not None):
            raise ValueError(
                "With block_size or canvas_length the rows change, so `attention_mask` must have shape [rows, length], "
                f"not {tuple(batch['attention_mask'].shape)}. Mark packed documents by `position_ids`."
            )
        if not has_own_mask:
            self._warn_of_visible_layout(batch)
        if options._steps_see_host_batch and not Network(options).is_called_by_user():
            added = ["mask_rate"] + ["attention_mask", "position_ids"] * (options.block_size is not None)
            try:
                Network(options).forward_call.arguments(dict.fromkeys(added) | self.batch)
            except ValueError as error:
                raise ValueError(f"{error} A time input must be named `mask_rate`, or passed in `denoise`.") from None
        return self

    def _warn_of_visible_layout(self, batch: Mapping[str, Any]) -> None:
        network, targets = Network(self._options), self._given_targets
        if targets.kept is None:
            unscored_ends = (targets.scored.flip(1).cumsum(1) == 0).sum(1)[targets.scored.any(1)]
            if len(unscored_ends.unique()) > 1:
                _warn("The rows look padded, but the batch has no `attention_mask`. Add one in the collator")
        has_padding = self.targets.kept is not None and not self.targets.kept.all()
        if has_padding and not network.receives("attention_mask"):
            _warn("The rows are padded, but `forward` takes no `attention_mask`. Add it there")
        if targets.documents is not None and targets.documents.any() and not network.receives("position_ids"):
            _warn("The rows are packed, but `forward` takes no `position_ids`. Add it there")


def _warn(finding: str) -> None:
    warnings.warn(f"{finding}, or a network that looks both ways sees what a row was batched with.", stacklevel=1)


def parts_of(module: NoiseHooks, batch: Any) -> list[HostBatch]:
    return [HostBatch(mapping_of(module, part), module) for part in module.token_batches(batch)]


class WindowNoise(Precomputation):
    """Every rank learns the keys of all the window's documents or blocks, and so finds the same strata.

    ``batches`` has the `parts_of` each microbatch.
    """

    def __init__(self, batches: list[list[HostBatch]], options: NoiseHooks) -> None:
        self._options, self._own, keys = options, batches, [np.zeros((0, 2), np.int64)]
        for parts in batches:
            units = [host.window_units() for host in parts]
            named = zip(units, tiebreaks_together(units), strict=True)
            keys += [torch.stack([part.keys, tiebreaks], 1).numpy() for part, tiebreaks in named]
        self.shared = Keys(np.concatenate(keys))

    def of_lone_batch(self, index: int) -> StepNoise:
        """For a window that is one token batch on one rank."""
        return next(self.for_each_microbatch(self.shared, index=index, fillers=[]))[0]

    def for_each_microbatch(self, shared: Any, *, index: int, fillers: list[Any]) -> Iterator[list[StepNoise]]:
        rows, own = shared
        drawn = window_strata(*torch.from_numpy(rows).T, seed=self._options.seed, step=index)
        sizes = [len(host.source.units.keys) for parts in self._own for host in parts]
        shares = zip(*(values[own].split(sizes) for values in drawn), strict=True)
        for parts in self._own:
            yield [host.training_noise(next(shares)) for host in parts]
        for filler in fillers:
            yield [host.training_noise(None) for host in parts_of(self._options, filler)]
