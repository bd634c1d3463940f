"""What masked diffusion works out on the host before a step: the canvas, and noise that is spread over the window."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_loss.functional.diffusion.canvas import Canvas, plan_canvas
from lit_loss.functional.diffusion.noise import Noise, NoiseSource
from lit_loss.functional.diffusion.strata import window_strata
from lit_loss.functional.diffusion.units import check_clean, diffusion_targets
from lit_loss.functional.targets import TOKEN_KEYS
from lit_loss.mixins.diffusion.options import DiffusionOptions
from lit_loss.mixins.token_batch import mapping_of
from lit_loss.network.view import Network
from lit_loss.window.numbers import Keys
from lit_loss.window.objective import Precomputation


@dataclass(eq=False)
class StepNoise:
    """What a step needs besides its batch. Its loss is the mean over ``noises``."""

    shape: tuple[int, ...]  # of the ids as they were given, before any are added for the canvas
    targets_in_text: Tensor  # also without the canvas; a tensor, so that `torch.compile` does not specialize on it
    canvas: Canvas | None
    scored: Tensor
    noises: tuple[Noise, ...]
    scored_ids: Tensor | None = None  # the rows that the step scored first, which no other batch may follow


class HostBatch:
    """A batch's tokens on the host, and on the canvas if there is one."""

    def __init__(self, batch: Mapping[str, Any], options: DiffusionOptions) -> None:
        self._options = options
        self.batch = {k: v.cpu() if k in TOKEN_KEYS and isinstance(v, Tensor) else v for k, v in batch.items()}
        self.targets = diffusion_targets(self.batch, shift_logits=options.shift_logits)
        self._given, self._given_targets = self.batch, self.targets
        self.canvas = None
        if options.end_token_id is not None:
            sizes = {"canvas_length": options.canvas_length, "block_size": options.block_size}
            self.canvas = plan_canvas(self.targets, options.end_token_id, **sizes)
            self.batch = self.canvas.apply(self.batch)
            self.targets = diffusion_targets(self.batch, shift_logits=options.shift_logits)

    @cached_property
    def source(self) -> NoiseSource:
        return NoiseSource(self.batch, self.targets, self._options.block_size, self._options.shift_logits)

    def with_noise(self, noises: Iterable[Noise]) -> StepNoise:
        given = self._given_targets
        return StepNoise(tuple(given.ids.shape), given.scored.sum(), self.canvas, self.targets.scored, tuple(noises))

    def evaluation_noise(self, draws: int) -> StepNoise:
        return self.with_noise(self.source.for_evaluation(self._options.seed, draws))

    def checked(self) -> "HostBatch":
        """Refuse what cannot be scored, and warn of what would let the layout reach the network."""
        options, batch, targets = self._options, self._given, self._given_targets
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


class WindowNoise(Precomputation):
    """Every rank learns the keys of all the window's documents or blocks, and so finds the same strata."""

    def __init__(self, batches: list[HostBatch], options: DiffusionOptions) -> None:
        self._options, self._own = options, batches
        keys = [torch.stack([host.source.units.keys, host.source.units.tiebreaks], 1).numpy() for host in self._own]
        self.shared = Keys(np.concatenate([np.zeros((0, 2), np.int64), *keys]))

    def of_lone_batch(self, index: int) -> StepNoise:
        """For a window that is one batch on one rank."""
        return next(self.for_each_microbatch(self.shared, index=index, fillers=[]))

    def for_each_microbatch(self, shared: Any, *, index: int, fillers: list[Any]) -> Iterator[StepNoise]:
        options, estimator = self._options, self._options._training_estimator()
        rows, own = shared
        seeds, uniforms = window_strata(*torch.from_numpy(rows).T, seed=options.seed, step=index)
        end = own.start or 0
        for host in self._own:
            start, end = end, end + len(host.source.units.keys)
            yield host.with_noise([host.source.for_training(estimator, seeds[start:end], uniforms[start:end])])
        for filler in fillers:  # they take no stratum, and any noise will do
            yield HostBatch(mapping_of(options, filler), options).evaluation_noise(draws=1)
