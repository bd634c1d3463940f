"""Each row's bound with a gradient, for objectives that are built on it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lit_loss.functional.diffusion.noise import Noise
from lit_loss.functional.diffusion.units import diffusion_targets
from lit_loss.functional.floats import widest
from lit_loss.functional.options import check_whole_number
from lit_loss.functional.reductions import group_totals, reduction_count, reduction_factors
from lit_loss.functional.targets import Targets, label_range
from lit_loss.functional.terms import LossTerm
from lit_loss.mixins.diffusion.noise import StepNoise
from lit_loss.mixins.diffusion.steps import NoisedSteps, nats_by_bucket
from lit_loss.mixins.token_batch import mapping_of
from lit_loss.network.inference import evaluating
from lit_loss.network.outputs import check_labels
from lit_loss.network.reference import check_frozen, place_beside
from lit_loss.window.objective import step_of


class Scored(NamedTuple):
    """What the passes over one token batch have found."""

    by_token: Tensor  # [rows, length] of the batch as it was given
    term: Callable[[float | Tensor], LossTerm]
    report: Callable[[LossTerm, bool], None]


class RowBounds:
    """An estimate of the ELBO of each row of a token batch, in nats, with a gradient.

    Attributes:
        by_row: ``[rows]``: each row's ELBO, which for a packed row is the sum of its documents'.
        by_token: ``[rows, length]``: each target's share of it, and 0 elsewhere. A document's sum is its ELBO. The
            tokens that a canvas adds are put down to the answer's last token.
    """

    by_row: Tensor
    by_token: Tensor

    def __init__(self, score: Callable[[nn.Module | None], Scored], model: nn.Module | None = None) -> None:
        self._score, self._scored = score, score(model)
        self.by_token = self._scored.by_token
        self.by_row = self.by_token.sum(1)

    def again(self, model: nn.Module | None = None) -> "RowBounds":
        """Score the same rows under the same masks, so that most of the noise cancels in a difference.

        Args:
            model: A frozen module with ``MaskedDiffusionMixin``, which is run without gradients or dropout. By
                default the module itself, such as inside ``StartingWeights.in_place``.
        """
        return RowBounds(self._score, model)

    def term(self, *, coefficient: float | Tensor = 1.0) -> LossTerm:
        """The usual loss of these passes, under the module's ``reduction``. Its count is that of ``tokens``.

        Args:
            coefficient: The term's weight in the objective.
        """
        return self._scored.term(coefficient)

    def report_with(self, term: LossTerm, *, in_perplexity: bool = True) -> None:
        """Count the targets in ``tokens_seen`` and in the perplexity, if ``term`` goes into the loss.

        Args:
            term: A term that was made from them.
            in_perplexity: With False, they count in ``tokens_seen`` alone.
        """
        self._scored.report(term, in_perplexity)


class RowScoring(NoisedSteps):
    """A base of ``MaskedDiffusionMixin``."""

    def read_targets(self, batch: Any) -> Targets:
        """Which positions of a token batch may be masked. It reads no value, so a step may call it.

        The result's ``ids``, ``scored`` and ``documents`` are ``[rows, length]``, without what a canvas adds.
        ``documents`` counts from 0 in each row, and is None for a batch without ``position_ids``.

        Args:
            batch: A token batch, in whatever form ``token_batch`` takes.
        """
        return diffusion_targets(mapping_of(self, batch), shift_logits=self.shift_logits)

    def score_rows(self, batch: Any, *, draws: int = 1, part: int = 0) -> RowBounds:
        """Estimate each row's ELBO with a gradient, for a ``loss_terms`` of your own. The noise is the step's.

        Args:
            batch: The step's microbatch, or one of its ``token_batches``.
            draws: In training, the number of masks to average over, each at a rate of its own. Each takes a forward
                pass and keeps its activations. Evaluation takes ``eval_draws``.
            part: The place of ``batch`` among the ``token_batches``.
        """
        check_whole_number("draws", draws, 1)
        if self.label_smoothing or self.z_loss:
            raise ValueError(f"{type(self).__name__} needs log-probabilities. Leave label_smoothing and z_loss at 0.")
        given = mapping_of(self, batch)
        try:
            ready = self._ready_to_score(given, part=part, draws=draws)
        except (TypeError, ValueError) as error:
            return RowBounds(partial(self._failed_rows, error, given, draws))
        return RowBounds(partial(self._scored_rows, *ready))

    def _scored_rows(
        self,
        prepared: StepNoise,
        noises: tuple[Noise, ...],
        batch: Mapping[str, Any],
        targets: Targets,
        model: nn.Module | None,
    ) -> Scored:
        step, nats, losses = step_of(self), [], widest(torch.zeros_like(targets.ids)).flatten()
        with self._scoring_with(model) as scorer:
            if model is None:
                self._refuse_leaks(batch, targets)
            else:
                self._check_reference_on(scorer, batch, targets)
            for drawn in noises:
                outputs, noise = scorer._noised_outputs(batch, targets, drawn, step if model is None else None)
                index = outputs.at(noise.rows, noise.logit_columns)
                own, nll, vocab_size = outputs.score(index, targets.ids[noise.rows, noise.columns])
                places = noise.rows * targets.ids.shape[1] + noise.columns
                losses = losses.index_add(0, places, own * noise.weights / len(noises))
                nats.append(nats_by_bucket(nll, noise))
        losses = outputs.over_slices(losses).view_as(targets.ids).to(own.dtype)
        by_draw = outputs.over_slices(torch.stack(nats))
        check_labels(step, label_range(targets), vocab_size)

        def term(coefficient: float | Tensor) -> LossTerm:
            scaled = losses * reduction_factors(targets, self.reduction).to(losses.dtype)
            total = group_totals(scaled, targets) if self.reduction == "group_mean" else scaled.sum()
            return LossTerm(total, reduction_count(targets, self.reduction, self.fixed_length), coefficient)

        def report(term: LossTerm, in_perplexity: bool) -> None:
            self._report_tokens(term, self._reported_tokens(prepared, targets), by_draw, in_perplexity=in_perplexity)

        if prepared.canvas is None:
            return Scored(-losses, term, report)
        sources = prepared.canvas.sources.to(losses.device, non_blocking=True)
        return Scored(losses.new_zeros(prepared.shape).scatter_add(1, sources, -losses), term, report)

    def _failed_rows(self, error: Exception, batch: Mapping[str, Any], draws: int, model: nn.Module | None) -> Scored:
        with self._scoring_with(model) as scorer:
            (zero,) = self._failed_term(
                error, lambda: scorer._keep_in_step(batch, self._passes_in_step(draws))
            ).values()
        return Scored(zero.total.expand(batch["input_ids"].shape), lambda _: zero, lambda *_: None)

    def _check_reference_on(self, model: "RowScoring", batch: Mapping[str, Any], targets: Targets) -> None:
        """Refuse packs that a frozen model would mix up. It is in no step, so it would raise on one rank alone."""
        if model._packing_probe is not None and self._packing_probe is not None:
            model._packing_probe.packs = self._packing_probe.packs
        try:
            model._refuse_leaks(batch, targets)
        except ValueError as error:
            self._refuse_if(torch.tensor(True), f"In the frozen reference: {error}")

    @contextmanager
    def _scoring_with(self, model: nn.Module | None) -> Iterator["RowScoring"]:
        """This module as it is, or a frozen one that is checked against it."""
        if model is None:
            yield self
            return
        if not isinstance(model, RowScoring):
            raise TypeError(
                f"The reference must have MaskedDiffusionMixin, which says how it sees masked rows, but is a "
                f"{type(model).__name__}. Give a second module of the class that training starts from."
            )
        check_frozen(model)
        for name in ("mask_token_id", "vocab_size", "block_size", "shift_logits", "label_smoothing", "z_loss"):
            if getattr(model, name) != getattr(self, name):
                raise ValueError(
                    f"The reference has {name}={getattr(model, name)}, but the model {getattr(self, name)}. "
                    "Give both the same."
                )
        place_beside(model, self)
        with evaluating(model):
            yield model
