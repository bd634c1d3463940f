"""The methods by which a user changes the noise of training, and how they are applied to a draw."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lit_loss.functional.diffusion.bound import Levels
from lit_loss.functional.diffusion.noise import UNCHANGED, Noise, NoiseSource
from lit_loss.functional.diffusion.token_rates import check_continuous, check_ends, token_weights
from lit_loss.functional.keyed_random import KeyedRandom, seeded_random
from lit_loss.mixins.diffusion.options import DiffusionOptions
from lit_loss.network.view import overrides

HOOKS = ("token_mask_rates", "mask_rate_weight", "corrupt_tokens")


class NoiseHooks(DiffusionOptions):
    """The hooks of ``MaskedDiffusionMixin``. They run on the host, in training only, so evaluation reports the bound.

    Each gets the clean batch on its canvas, with ``position_ids`` that count from each document's start unless the
    batch has its own. Any tensor with a value for each token has moved with the tokens.
    ``mask_rate`` is ``[rows, length]`` in float64, and the same throughout a document or block.
    """

    _has_continuous_rates = False

    def token_mask_rates(self, mask_rate: Tensor, batch: Mapping[str, Any]) -> Tensor:
        """Override it to give each token a masking rate of its own, which rises from 0 to 1 as ``mask_rate`` does.

        The weights follow, so the loss is still a likelihood bound, unless a rate depends on a token that may be
        masked. It needs ``estimator="time"`` or ``"discrete"``.

        Args:
            mask_rate: The rate that was drawn for each token's document or block.
            batch: The clean batch, on the host.
        """
        return mask_rate

    def mask_rate_weight(self, mask_rate: Tensor, batch: Mapping[str, Any], is_masked: Tensor) -> Tensor:
        """Override it to multiply each token's loss by a factor. The loss is then no longer the likelihood bound.

        Args:
            mask_rate: The rate that was drawn for each token's document or block.
            batch: The clean batch, on the host.
            is_masked: ``[rows, length]``: the positions that this draw masks, for a weight by a token's context.
        """
        return torch.ones_like(mask_rate)

    def corrupt_tokens(
        self, noised_ids: Tensor, mask_rate: Tensor, batch: Mapping[str, Any], random: KeyedRandom
    ) -> Tensor:
        """Override it to change the ids that the network sees. The loss is then no longer the likelihood bound.

        The positions that were masked are scored, whatever stands there afterwards. Padding stays as it is.

        Args:
            noised_ids: ``[rows, length]`` ids, some of them masked.
            mask_rate: The rate that was drawn for each token's document or block.
            batch: The clean batch, on the host.
            random: Random numbers for each document and token, which are new in each draw.
        """
        return noised_ids

    def _check_estimator(self) -> None:
        super()._check_estimator()
        if not overrides(self, "token_mask_rates"):
            return
        if self.estimator == "count":
            raise ValueError(
                'estimator="count" masks all targets of a document alike, so it cannot follow `token_mask_rates`. '
                'Set estimator="time" or "discrete".'
            )
        if self.biased_rate_range is not None:
            raise ValueError(
                "biased_rate_range does not go with `token_mask_rates`. To train on some rates only, give the others "
                "the weight 0 in `mask_rate_weight`."
            )


def hooked_noise(
    module: NoiseHooks, batch: Mapping[str, Any], source: NoiseSource, seeds: Tensor, uniforms: Tensor
) -> Noise:
    """The draw that the units' share of ``window_strata`` stands for, as the module's hooks change it."""
    levels = Levels(source.units.lengths, seeds)
    draw = module._training_estimator().draw(levels, uniforms)
    if not overrides(module, *HOOKS) or not len(seeds):
        return source.place(draw)
    scored, rates = source.scored, source.rates_of(draw)
    batch = {**batch, "position_ids": source.offsets if batch.get("position_ids") is None else batch["position_ids"]}
    weights = source.at_positions(draw.weights)

    def rates_of(unit_rates: Tensor) -> Tensor:
        own = _factors("token_mask_rates", module, scored, unit_rates, batch)
        _refuse_if(own[scored] > 1 + 1e-6, "`token_mask_rates` gave a rate above 1.")
        return own

    if overrides(module, "token_mask_rates"):
        draw = replace(draw, masked=levels.values <= rates_of(rates)[scored])
        if not module.biased_flat_weights:
            check_ends(rates_of, scored)
            weights = token_weights(rates_of, rates, weights, module.time_steps)
            _refuse_if(weights[scored] < -1e-6, "`token_mask_rates` must rise as mask_rate does, but falls on the way.")
            if module.estimator == "time" and not module._has_continuous_rates:
                check_continuous(rates_of, scored)
                module._has_continuous_rates = True
    noise = source.place(draw)
    if overrides(module, "mask_rate_weight"):
        weights = weights * _factors("mask_rate_weight", module, scored, rates, batch, noise.masked.clone())
    noise = replace(noise, weights=weights[noise.masked])
    if not overrides(module, "corrupt_tokens"):
        return noise
    masked_ids = batch["input_ids"].long().masked_fill(noise.masked, module.mask_token_id)
    ids = module.corrupt_tokens(masked_ids.clone(), rates, batch, _random_of(source, seeds))
    if not isinstance(ids, Tensor) or ids.shape != scored.shape or ids.is_floating_point():
        raise ValueError(f"`corrupt_tokens` must return integer ids of shape {tuple(scored.shape)}, not {_kind(ids)}.")
    ids = ids.cpu().long()
    _refuse_if(ids[source.kept] < 0, "`corrupt_tokens` gave a negative id. Take clean tokens from `input_ids`.")
    return replace(noise, replacements=ids.masked_fill((ids == masked_ids) | ~source.kept, UNCHANGED))


def _random_of(source: NoiseSource, seeds: Tensor) -> KeyedRandom:
    """Further random numbers for the draw with these ``[n]`` seeds. A document's are keyed by all its units' seeds."""
    units = source.units
    of_documents = torch.zeros_like(units.contents).index_add(0, units.documents, seeds)
    return seeded_random(of_documents, units.document_of, source.offsets)


def _factors(hook: str, module: NoiseHooks, scored: Tensor, rates: Tensor, *arguments: Any) -> Tensor:
    """``[rows, length]``: what a hook returns, checked at the targets."""
    with torch.enable_grad():
        values = getattr(module, hook)(rates.clone(), *arguments)
    if not isinstance(values, Tensor) or values.shape not in (scored.shape, (len(scored), 1)):
        raise ValueError(f"`{hook}` must return a tensor of shape {tuple(scored.shape)}, not {_kind(values)}.")
    if values.requires_grad and not rates.requires_grad:
        raise ValueError(
            f"`{hook}` uses a parameter, which would never be trained, since noise is drawn before the step. Detach it."
        )
    values = values.cpu().double().expand(scored.shape)
    _refuse_if(~(values.isfinite() & (values >= 0))[scored], f"`{hook}` must give finite numbers of at least 0.")
    return values


def _refuse_if(flags: Tensor, message: str) -> None:
    if flags.any():
        raise ValueError(message)


def _kind(values: Any) -> str:
    return f"{tuple(values.shape)} of {values.dtype}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
