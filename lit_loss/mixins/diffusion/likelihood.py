"""``log_likelihood``, which makes a pass for each draw, unless the draws only repeat each other's masks."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from lit_loss.functional.diffusion.noise import Noise, NoiseSource
from lit_loss.functional.diffusion.strata import draws_to_enumerate, stratum_of, subset_counts, variance_of_mean
from lit_loss.functional.floats import sent_to
from lit_loss.functional.options import check_whole_number
from lit_loss.functional.targets import TOKEN_KEYS, label_range
from lit_loss.mixins.diffusion.noise import HostBatch
from lit_loss.mixins.diffusion.steps import NoisedSteps, add_up
from lit_loss.network.continuation import with_other_ranks
from lit_loss.network.inference import evaluating
from lit_loss.network.outputs import check_labels
from lit_loss.network.view import Network
from lit_loss.window.objective import runs_network

_LONGEST_EXACT = 16
# Near both ends, where a network that bins the rate must differ too, and not symmetric, as t · (1 - t) is.
_TRIAL_RATES = (0.001, 0.9995)


class LogLikelihood(NamedTuple):
    value: Tensor
    stderr: Tensor


class LikelihoodScoring(NoisedSteps):
    """A base of ``MaskedDiffusionMixin``."""

    @runs_network
    def log_likelihood(
        self,
        input_ids: Tensor,
        labels: Tensor | None = None,
        *,
        attention_mask: Tensor | None = None,
        draws: int | Literal["exact"],
        seed: int | None = None,
        **inputs: Any,
    ) -> LogLikelihood:
        """The ELBO of each row's labelled tokens given the rest, in nats, and its standard error.

        A row's result does not depend on the others. It takes no gradient.

        Args:
            input_ids: ``[rows, length]`` clean tokens.
            labels: The same tokens, with -100 at the prompt. By default every token is scored.
            attention_mask: ``[rows, length]``, with 0 at padding.
            draws: The number of masks, each of which takes a forward pass. A document or block of L targets is
                enumerated, and so exact, from 2 · (2^L - 1) draws on, and the passes stop once all of the batch is.
                ``"exact"`` takes as many as that needs. One draw has no standard error.
            seed: The seed of the noise. By default, the module's.
            **inputs: Further keys of the batch, such as ``position_ids`` or ``sample_id``.

        Returns:
            ``value`` and ``stderr``, each ``[rows]``.
        """
        with with_other_ranks(self, self.device) as goes_on:
            given = self._batch_to_score({"input_ids": input_ids, "labels": labels, **inputs}, attention_mask)
            host = HostBatch(given, self).checked()
            draws = _enumerating_draws(host.source) if draws == "exact" else draws
            check_whole_number("draws", draws, 1)
            batch, targets = self._on_canvas(given, host.with_noise([]))
            goes_on(True)  # so that bad input on one rank is raised on all, before any waits in the probe
            with torch.no_grad():  # so that the probe does not take this for training
                self._probe_for_scoring(given)
            self._refuse_leaks(batch, targets)
            vocab_size, nats = None, []

            def losses_under(drawn: Noise) -> Tensor:
                nonlocal vocab_size
                outputs, noise = self._noised_outputs(batch, targets, drawn, None)
                index = outputs.at(noise.rows, noise.logit_columns)
                _, nll, vocab_size = outputs.score(index, targets.ids[noise.rows, noise.columns])
                return nll

            def run(drawn: Noise) -> Tensor:
                goes_on(True)
                return losses_under(drawn)

            with evaluating(self):
                for noise, nll in _scored_draws(host.source, run, self.seed if seed is None else seed, draws):
                    rows = noise.rows.to(nll.device, non_blocking=True)
                    nats.append(add_up(nll * sent_to(noise.weights, nll.device), rows, len(input_ids)))
                while goes_on(False):  # another rank needs more passes, and sharded weights are gathered in each
                    losses_under(noise)
        check_labels(None, label_range(host.targets), vocab_size)
        by_draw = torch.stack(nats)
        return LogLikelihood(-by_draw.mean(0).to(nll.dtype), variance_of_mean(by_draw).sqrt().to(nll.dtype))

    def _batch_to_score(self, given: dict[str, Any], attention_mask: Tensor | None) -> dict[str, Any]:
        self._check_options()
        network = Network(self)
        network.check_inputs(given.keys() - TOKEN_KEYS)
        if attention_mask is None and ("attention_mask" in network.forward_call.names or network.is_called_by_user()):
            attention_mask = torch.ones_like(given["input_ids"], dtype=torch.long)
        given = given | {"attention_mask": attention_mask}
        return {k: v.to(self.device) if isinstance(v, Tensor) else v for k, v in given.items() if v is not None}


def _enumerating_draws(source: NoiseSource) -> int:
    """What ``draws="exact"`` stands for."""
    longest = _longest_unit(source)
    if longest > _LONGEST_EXACT:
        raise ValueError(
            f"draws=\"exact\" tries every subset of a document's or block's targets, so it takes at most "
            f"{_LONGEST_EXACT}, but one has {longest}. Give a number of draws, and read the standard error."
        )
    return draws_to_enumerate(longest)


def _scored_draws(
    source: NoiseSource, run: Callable[[Noise], Tensor], seed: int, draws: int
) -> Iterator[tuple[Noise, Tensor]]:
    """Each draw, with the losses at its masked positions. ``run`` makes a forward pass to find such losses.

    Once every unit is enumerated, further draws repeat its masks at other rates. If the network ignores the rate, each
    mask is therefore run once and looked up afterwards. The losses are the same, so no row depends on its batch mates.
    """
    needed = draws_to_enumerate(_longest_unit(source))
    known = _losses_by_mask(source, run, seed, draws) if draws >= max(needed, 3) else None
    subsets = subset_counts(source.units.lengths).repeat_interleave(source.units.lengths)
    for index, noise in enumerate(source.for_evaluation(seed, draws)):
        if known is None:
            yield noise, run(noise)
        else:
            places = source.places_of(noise)
            masks = stratum_of(index, draws) % subsets[places]
            yield noise, known[masks.to(known.device), places.to(known.device)]


def _losses_by_mask(source: NoiseSource, run: Callable[[Noise], Tensor], seed: int, draws: int) -> Tensor | None:
    """``[masks, targets]``: the losses under each unit's subsets in turn. None if they depend on the masking rate."""
    units, first = source.units, source.evaluation_draw(seed, 0, draws)
    in_unit = units.of_position < len(units.lengths)
    low, high = (run(replace(first, rates=first.rates.masked_fill(in_unit, rate))) for rate in _TRIAL_RATES)
    if not torch.equal(low, high):
        return None
    known = low.new_zeros(draws_to_enumerate(_longest_unit(source)) // 2, int(units.lengths.sum()))
    for stratum in range(len(known)):
        noise = source.evaluation_draw(seed, 2 * stratum, draws)
        known[stratum, source.places_of(noise).to(known.device)] = run(noise) if stratum else low
    return known


def _longest_unit(source: NoiseSource) -> int:
    return max([0, *source.units.lengths.tolist()])
