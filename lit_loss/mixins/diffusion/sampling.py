"""The options of sampling from a diffusion model, and the loop that ``generate`` and rollouts share."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lit_loss.functional.diffusion.own_sampler import OwnSampler, Sampler
from lit_loss.functional.diffusion.progress import Pass, Proposal
from lit_loss.functional.diffusion.unmasking import SamplerName, Unmasker
from lit_loss.functional.endings import Ending, Endings, Stop
from lit_loss.functional.options import check_whole_number
from lit_loss.functional.sampling import TokenSampler
from lit_loss.mixins.diffusion.caching import why_inexact, why_not_offered
from lit_loss.mixins.diffusion.generation import Denoising
from lit_loss.mixins.diffusion.options import DiffusionOptions
from lit_loss.mixins.diffusion.prediction import check_planner
from lit_loss.mixins.diffusion.probe.mixin import probe_for_sampling
from lit_loss.network.cache import CachedRows
from lit_loss.network.inference import Prompts
from lit_loss.network.view import is_ours


def can_draw(module: DiffusionOptions, token: int) -> bool:
    return token != module.mask_token_id and 0 <= token < (module.vocab_size or token + 1)


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The options, as ``generate`` describes them. Here an ``end_token_id`` of None ends no row.

    ``closing_id`` ends a row only as the last token of one of a block model's blocks.
    """

    sampler: SamplerName | Sampler = "ancestral"
    steps: int | None = None
    threshold: float | None = None
    block_size: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None
    end_token_id: int | Sequence[int] | None = None
    stop: Stop | None = None
    cache: bool | None = None
    closing_id: int | None = None

    def checked(self, module: DiffusionOptions) -> tuple[Unmasker | OwnSampler, TokenSampler, Endings]:
        """What chooses the positions, the tokens and the rows' ends, for one batch. Bad options are refused."""
        if self.cache not in (None, True, False):
            raise ValueError(f"cache must be True, False or None, but is {self.cache!r}.")
        endings = Endings(self.end_token_id, self.stop)
        for token in endings.end_ids:
            if not can_draw(module, token):
                raise ValueError(f"end_token_id holds {token}, which is never drawn: the mask id, or no token's id.")
        in_stages = getattr(module, "_draws_in_stages", False)  # not in released modules, whose seeds keep their texts
        return self._unmasker(module), TokenSampler(self.temperature, self.top_p, self.top_k, in_stages), endings

    def _unmasker(self, module: DiffusionOptions) -> Unmasker | OwnSampler:
        schedule = module._training_estimator().schedule
        if self.steps is not None:
            check_whole_number("steps", self.steps, 1)
        if not callable(self.sampler):
            unmasker = Unmasker(self.sampler, schedule, self.steps, self.threshold)
            if self.sampler == "planner":
                check_planner(module)
            return unmasker
        if self.threshold is not None:
            raise ValueError('threshold goes with sampler="threshold" or "planner", and does not reach your own.')
        return OwnSampler(self.sampler, schedule, self.steps, module.mask_token_id)


class Sample:
    """One batch on its way from prompts to text. Call :meth:`passes` without gradients or dropout.

    ``skips_finished`` and ``may_fuse`` are those of ``Denoising``.
    """

    def __init__(
        self,
        module: DiffusionOptions,
        prompts: Prompts,
        inputs: Mapping[str, Any],
        sampling: Sampling,
        *,
        skips_finished: bool = False,
        may_fuse: bool = True,
    ) -> None:
        self._module, self._prompts, self._inputs, self._may_fuse = module, prompts, inputs, may_fuse
        self._unmasker, self._draw, self._endings = sampling.checked(module)
        self._closing_id = sampling.closing_id
        self._wants_cache, self._with_planner = sampling.cache, sampling.sampler == "planner"
        self._denoising = denoising = Denoising(
            module,
            prompts,
            inputs,
            sampling.block_size,
            module.device,
            skips_finished=skips_finished,
            may_fuse=may_fuse,
        )
        self.masked, self._progress = denoising.masked, denoising.start()  # the masks at the start
        self._ended: dict[int, Ending] = {}
        self._checked = torch.zeros_like(prompts.lengths)  # how many of each row's new tokens hold no ending
        self.count = 0  # of the passes so far, with those that were made for other ranks' sake
        self.reveal_step = torch.full_like(prompts.ids, -1)  # the last pass that wrote each token, or -1

    @property
    def ids(self) -> Tensor:
        """The rows as the sampler left them. After its end, a row keeps its masks and any tokens revealed there."""
        return self._progress.ids

    def text(self) -> Tensor:
        """The rows, each filled up after its end with the end token."""
        ids = self.ids.clone()
        for row, ending in self._ended.items():
            ids[row, int(self._prompts.lengths[row]) + ending.length : int(self._prompts.kept[row].sum())] = ending.fill
        return ids

    def passes(self, goes_on: Callable[[bool], object] = bool) -> Iterator[Pass]:
        """Each pass that works on this rank's rows.

        Sharded weights are gathered in every pass. So before each, ``goes_on`` is told whether this rank needs one, and
        says whether any does. A rank that is finished makes a pass and drops its result.
        """
        progress, cached = self._progress, None
        while goes_on(has_more := bool(progress.pending.any())):
            if self.count == 0:
                probe_for_sampling(self._module, self._prompts, self._inputs, may_fuse=self._may_fuse)
                cached = self._cache()
            if has_more:
                done = self._unmasker.advance(progress, partial(self._propose, cached))
                self.reveal_step[done.revealed] = self.count
                self._end_rows()
                yield done
            else:
                ids = progress.ids
                self._propose(None, ids, torch.ones_like(ids), progress.pending, ids.new_zeros(0).double())
            self.count += 1

    def _propose(
        self, cached: CachedRows | None, ids: Tensor, rates: Tensor, wanted: Tensor, uniforms: Tensor
    ) -> Proposal:
        prediction = self._denoising.predict(ids, rates, wanted, cached)
        return prediction.propose(wanted, uniforms, self._draw, self._with_planner)

    def _end_rows(self) -> None:
        """An end token counts once all that comes before it is final, so the text is that of a run without stops."""
        if not self._endings.end_ids and self._closing_id is None:
            return
        progress, prompts = self._progress, self._prompts
        final = ((progress.pending.cumsum(1) == 0).sum(1) - prompts.lengths).clamp(0, prompts.new_tokens)
        for row in (final > self._checked).nonzero()[:, 0].tolist():
            tokens = progress.ids[row, int(prompts.lengths[row]) :][: int(final[row])]
            if ending := self._endings.find(row, tokens, int(self._checked[row])) or self._closed_block(row, tokens):
                self._ended[row], final[row] = ending, prompts.new_tokens
                progress.pending[row] = False
        self._checked = final

    def _closed_block(self, row: int, tokens: Tensor) -> Ending | None:
        """The ending at the first block among a row's final new tokens whose last is the closing id."""
        if self._closing_id is None or (size := self._module.block_size) is None:
            return None
        lengths = (tokens == self._closing_id).nonzero()[:, 0] + 1
        lengths = lengths[(self._prompts.lengths[row] + lengths) % size == 0]
        return Ending(int(lengths[0]), self._closing_id) if len(lengths) else None

    def _cache(self) -> CachedRows | None:
        """Every rank makes the trial's passes, so its own rows' length can rule the cache out only afterwards."""
        module, shape = self._module, self._prompts.ids.shape
        rows, length = shape
        if self._wants_cache is False:
            return None
        reason, is_expected = why_not_offered(module, with_planner=self._with_planner), bool(self._wants_cache)
        if reason is None:
            reason = why_inexact(module, self._inputs, shape, may_fuse=self._may_fuse, with_planner=self._with_planner)
            is_expected = is_expected or not is_ours(module.forward)
        if reason is None and length > (longest := getattr(module, "_longest_cached_row", length)):
            reason = f"its positions are encoded differently in rows of more than {longest} tokens"
        if reason is None:
            self._denoising.skips_finished |= not self._inputs  # which need not be tensors of rows
            return CachedRows(rows, length)
        if is_expected:
            warnings.warn(f"{type(module).__name__} generates without a key-value cache: {reason}.", stacklevel=1)
        return None
