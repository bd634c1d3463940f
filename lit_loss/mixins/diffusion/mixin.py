"""The mixin for masked diffusion."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from lit_loss.functional.diffusion.blocks import doubled_batch
from lit_loss.functional.diffusion.noise import CLEAN_RATE, UNCHANGED, Noise
from lit_loss.functional.diffusion.schedules import as_function
from lit_loss.functional.diffusion.strata import variance_of_mean
from lit_loss.functional.diffusion.units import diffusion_targets
from lit_loss.functional.floats import sent_to, widest
from lit_loss.functional.options import check_whole_number
from lit_loss.functional.reductions import group_totals, reduction_count, reduction_factors
from lit_loss.functional.targets import TOKEN_KEYS, Targets, label_range
from lit_loss.functional.terms import LossTerm
from lit_loss.mixins.diffusion.generating import GeneratingMixin
from lit_loss.mixins.diffusion.hooks import NoiseHooks
from lit_loss.mixins.diffusion.likelihood import enumerating_draws, scored_draws
from lit_loss.mixins.diffusion.noise import HostBatch, StepNoise, WindowNoise, parts_of
from lit_loss.mixins.diffusion.probe.mixin import ProbingMixin
from lit_loss.mixins.diffusion.row_bounds import RowBounds, Scored
from lit_loss.mixins.token_batch import mapping_of
from lit_loss.network.continuation import on_any_rank
from lit_loss.network.inference import evaluating
from lit_loss.network.outputs import Outputs, check_labels
from lit_loss.network.reference import check_frozen, place_beside
from lit_loss.network.view import LogitsOf, Network
from lit_loss.parallel.sequence import SLICE_KEY
from lit_loss.window.objective import runs_network, step_of
from lit_loss.window.step import Step

# For the standard error, each document adds its nats to one of this many sums, chosen by its key. The sums are
# independent, even though copies of a document share their noise, and their number does not grow with the set.
_BUCKETS = 256
_CHANGED_IN_TRANSFER = (
    "The batch in the step does not score the positions that its noise was drawn for. Noise is drawn before "
    "Lightning's transfer hooks, so change rows in the collator, in `token_batch` or in `prepare_window`. "
    "A step can score only its own microbatch: put a second view into it as further rows, or into one of its "
    "`token_batches`, whose place `score_rows` takes as `part`."
)


class LogLikelihood(NamedTuple):
    value: Tensor
    stderr: Tensor


class MaskedDiffusionMixin(ProbingMixin, NoiseHooks, GeneratingMixin):
    """Masked diffusion's bound on the negative log-likelihood, for any split. List it before ``LightningModule``.

    The batch is that of ``TokenLossMixin``, with clean ``input_ids``. Positions whose label is -100 are never masked
    or scored. The term is named ``tokens``, and counts the positions that may be masked. Only ``mask_token_id`` is
    required; ``DiffusionOptions`` and its bases describe the rest.
    """

    _updates_outside_trainer = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.schedule = as_function(self.schedule)  # a checkpoint holds a function as its path or as a table

    def denoise(self, noised_ids: Tensor, mask_rate: Tensor, batch: Mapping[str, Any]) -> Tensor:
        """Run the model, and return ``[rows, length, columns]`` logits.

        By default this is :meth:`token_logits` on the noised ids, with ``mask_rate`` if ``forward`` names it.

        Args:
            noised_ids: ``[rows, length]`` ids, some of them masked. With ``block_size``, each noised row is followed by
                its clean copy.
            mask_rate: ``[rows, length]`` masking rates in (0, 1], the same throughout a document or block.
            batch: The clean batch, in the shape of ``noised_ids``. Its ``input_ids`` hold the answers.
        """
        methods = Network(self).methods
        rate = {"mask_rate": mask_rate} if "mask_rate" in methods.forward_call.names or not methods.has_forward else {}
        return self.token_logits({**batch, "input_ids": noised_ids, **rate})

    def loss_terms(self, batch: Any) -> dict[str, LossTerm]:
        batch, step = mapping_of(self, batch), step_of(self)
        try:
            prepared, noises, batch, targets = self._ready_to_score(batch, part=0, draws=1)
        except (TypeError, ValueError) as error:
            return self._failed_term(error, lambda: self._keep_in_step(batch, draws=1))
        self._refuse_leaks(batch, targets)

        totals, nats = [], []
        for drawn in noises:
            outputs, noise = self._noised_outputs(batch, targets, drawn, step)
            places = noise.rows * targets.ids.shape[1] + noise.columns
            index = outputs.at(noise.rows, noise.logit_columns)
            total, nll, vocab_size = self._total(outputs, targets, places, index, noise.weights)
            totals.append(total)
            nats.append(_by_bucket(nll, noise))
        total, by_draw = outputs.over_slices(torch.stack(totals).mean(0)), outputs.over_slices(torch.stack(nats))
        return self._token_term(total, by_draw, targets, vocab_size, self._reported_tokens(prepared, targets))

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
        self._check_options()
        network = Network(self)
        network.check_inputs(inputs.keys() - TOKEN_KEYS)
        if attention_mask is None and ("attention_mask" in network.forward_call.names or network.is_called_by_user()):
            attention_mask = torch.ones_like(input_ids, dtype=torch.long)
        given = {"input_ids": input_ids, "labels": labels, "attention_mask": attention_mask} | inputs
        given = {k: v.to(self.device) if isinstance(v, Tensor) else v for k, v in given.items() if v is not None}
        host = HostBatch(given, self).checked()
        draws = enumerating_draws(host.source) if draws == "exact" else draws
        check_whole_number("draws", draws, 1)
        batch, targets = self._on_canvas(given, host.with_noise([]))
        self._probe_for_scoring(given)
        self._refuse_leaks(batch, targets)
        goes_on, vocab_size = on_any_rank(self, self.device), None

        def run(drawn: Noise, *, is_idle: bool = False) -> Tensor:
            nonlocal vocab_size
            if not is_idle:
                goes_on(True)
            outputs, noise = self._noised_outputs(batch, targets, drawn, None)
            index = outputs.at(noise.rows, noise.logit_columns)
            _, nll, vocab_size = outputs.score(index, targets.ids[noise.rows, noise.columns])
            return nll

        nats = []
        with evaluating(self):
            for noise, nll in scored_draws(host.source, run, seed=self.seed if seed is None else seed, draws=draws):
                rows = noise.rows.to(nll.device, non_blocking=True)
                nats.append(_add_up(nll * sent_to(noise.weights, nll.device), rows, len(input_ids)))
            while goes_on(False):  # another rank needs more passes, and sharded weights are gathered in each
                run(noise, is_idle=True)
        check_labels(None, label_range(host.targets), vocab_size)
        by_draw = torch.stack(nats)
        return LogLikelihood(-by_draw.mean(0).to(nll.dtype), variance_of_mean(by_draw).sqrt().to(nll.dtype))

    def _ready_to_score(
        self, batch: Mapping[str, Any], *, part: int, draws: int
    ) -> tuple[StepNoise, tuple[Noise, ...], Mapping[str, Any], Targets]:
        """The noise of one of the step's token batches, and that batch on its canvas."""
        step = step_of(self)
        if step is None or step.precomputed is None:
            prepared = self._noise_in_step(batch)
        elif 0 <= part < len(step.precomputed):
            prepared = step.precomputed[part]
        else:
            raise ValueError(f"part is {part}, but `token_batches` gave {len(step.precomputed)} for this microbatch.")
        noises = prepared.noises if draws == 1 else _redrawn(prepared, draws)
        if prepared.errors and step is None:
            raise prepared.errors[0]
        batch, targets = self._on_canvas(batch, prepared)
        if step is not None:
            step.errors += prepared.errors
            expected = prepared.scored.to(targets.ids.device, non_blocking=True)
            first = prepared.scored_ids = batch["input_ids"] if prepared.scored_ids is None else prepared.scored_ids
            differs = (expected != targets.scored) | (first != batch["input_ids"])
            step.raise_later_if(differs.any(), _CHANGED_IN_TRANSFER)
        return prepared, noises, batch, targets

    def _reported_tokens(self, prepared: StepNoise, targets: Targets) -> Tensor:
        """Perplexity is per token of the text. The canvas adds to its nats, but easy padding must not dilute them."""
        step = step_of(self)
        return targets.scored.sum() if step is not None and step.is_training else prepared.targets_in_text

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
            scorer._refuse_leaks(batch, targets)
            for drawn in noises:
                outputs, noise = scorer._noised_outputs(batch, targets, drawn, step if model is None else None)
                index = outputs.at(noise.rows, noise.logit_columns)
                own, nll, vocab_size = outputs.score(index, targets.ids[noise.rows, noise.columns])
                places = noise.rows * targets.ids.shape[1] + noise.columns
                losses = losses.index_add(0, places, own * noise.weights / len(noises))
                nats.append(_by_bucket(nll, noise))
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
        (zero,) = self._failed_term(error, lambda: self._keep_in_step(batch, draws, model)).values()
        return Scored(zero.total.expand(batch["input_ids"].shape), lambda _: zero, lambda *_: None)

    @contextmanager
    def _scoring_with(self, model: nn.Module | None) -> Iterator["MaskedDiffusionMixin"]:
        """This module as it is, or a frozen one that is checked against it."""
        if model is None:
            yield self
            return
        if not isinstance(model, MaskedDiffusionMixin):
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

    def _noised_outputs(
        self, batch: Mapping[str, Any], targets: Targets, noise: Noise, step: Step | None
    ) -> tuple[Outputs, Noise]:
        """Run the network under noise from the host. Also returns, on the device, the part that is scored here."""
        device, dtype = targets.ids.device, self._rate_dtype()
        on_device = noise.to(device, dtype)
        noised, denoise = self._noised(batch, targets, on_device.masked, on_device.rates, on_device.replacements)
        outputs = Network(self).run(noised, step, denoise)
        # The clean half needs no logits, unless they predict each block's first token.
        shapes = [noised["input_ids"].shape] + [targets.ids.shape] * (not self.shift_logits and outputs.part is None)
        if outputs.shape not in shapes:
            raise ValueError(
                f"`{'denoise' if outputs.head is None else 'hidden_states'}` got ids of shape {tuple(shapes[0])} and "
                f"must return one row of {'logits' if outputs.head is None else 'features'} for each, but gave "
                f"{tuple(outputs.values.shape)}."
            )
        part = outputs.part
        return outputs, on_device if part is None else noise.within(part.start, part.width).to(device, dtype)

    def _noised(
        self,
        batch: Mapping[str, Any],
        targets: Targets,
        masked: Tensor,
        rates: Tensor,
        replacements: Tensor | None = None,
    ) -> tuple[dict[str, Any], LogitsOf]:
        """The batch as the network sees it, and a call of :meth:`denoise` on that batch or a slice of it."""
        clean = batch["input_ids"].long()
        noised = clean.masked_fill(masked, self.mask_token_id)
        if replacements is not None:
            noised = torch.where(replacements == UNCHANGED, noised, replacements)
        if self.block_size is not None:
            batch = doubled_batch(batch, targets, self.block_size, takes_visibility=Network(self).takes_visibility())
            noised, rates = torch.cat([noised, clean], 1), torch.cat([rates, torch.full_like(rates, CLEAN_RATE)], 1)

        def denoise(seen: Mapping[str, Any]) -> Tensor:
            rest = {key: values for key, values in seen.items() if key != "mask_rate"}
            answers = seen[SLICE_KEY].take(batch["input_ids"]) if SLICE_KEY in seen else batch["input_ids"]
            return self.denoise(seen["input_ids"], seen["mask_rate"], rest | {"input_ids": answers})

        return {**batch, "input_ids": noised, "mask_rate": rates}, denoise

    def _unmasked(self, batch: Mapping[str, Any]) -> tuple[dict[str, Any], LogitsOf]:
        targets = diffusion_targets(batch, shift_logits=False)
        nothing = torch.zeros_like(targets.scored)
        return self._noised(batch, targets, nothing, torch.ones_like(nothing, dtype=self._rate_dtype()))

    def _network_logits(self, batch: Mapping[str, Any]) -> Tensor:
        if "mask_rate" not in batch:
            raise ValueError("A denoiser's batch needs `mask_rate`, of shape [rows, length], beside the noised ids.")
        return self.denoise(batch["input_ids"], batch["mask_rate"], {k: batch[k] for k in batch if k != "mask_rate"})

    def _clean_logits(self, batch: Mapping[str, Any]) -> Tensor:
        seen, denoise = self._unmasked(batch)
        return denoise(seen)

    def _clean_outputs(self, batch: Mapping[str, Any]) -> Outputs:
        seen, denoise = self._unmasked(batch)
        return Network(self).run(seen, step_of(self), denoise)

    def _on_canvas(self, batch: Mapping[str, Any], prepared: StepNoise) -> tuple[Mapping[str, Any], Targets]:
        if getattr(batch.get("input_ids"), "shape", None) != prepared.shape:
            raise ValueError(_CHANGED_IN_TRANSFER)
        batch = batch if prepared.canvas is None else prepared.canvas.apply(batch)
        return batch, diffusion_targets(batch, shift_logits=self.shift_logits)

    @torch.compiler.disable
    def _noise_in_step(self, batch: Mapping[str, Any]) -> StepNoise:
        """For a batch that no window has seen. Outside a Trainer, each training call is a window of its own."""
        if (step := step_of(self)) is None:
            self._check_options()
        self._probe_for_scoring(batch)
        host = HostBatch(batch, self).checked()
        if step is not None or not (self.training and torch.is_grad_enabled()):
            return host.evaluation_noise(self.eval_draws)
        if not self._updates_outside_trainer:
            self._check_training()
        noise, index = WindowNoise([[host]], self), self._updates_outside_trainer
        self._updates_outside_trainer += 1
        return noise.of_lone_batch(index)

    def _keep_in_step(self, batch: Mapping[str, Any], draws: int, model: nn.Module | None = None) -> Tensor:
        """Make the forward passes that the other ranks make, since sharded weights are gathered in each."""
        step = step_of(self)
        with self._scoring_with(model) as scorer:
            passes = range(draws if step is not None and step.is_training else self.eval_draws)
            return torch.stack([scorer._clean_outputs(batch).zero() for _ in passes]).sum()

    def _checked_targets(self, batch: Any) -> Targets:
        return HostBatch(mapping_of(self, batch), self).checked().targets

    def _precompute_for_window(self, batches: list[Any]) -> WindowNoise:
        return WindowNoise([parts_of(self, batch) for batch in batches], self)

    def _precompute_for_evaluation(self, batch: Any, step_name: str) -> list[StepNoise] | None:
        if not self._is_token_step(step_name):
            return None
        return [host.evaluation_noise(self.eval_draws) for host in parts_of(self, batch)]


@torch.compiler.disable
def _redrawn(prepared: StepNoise, draws: int) -> tuple[Noise, ...]:
    return prepared.noises if prepared.redraw is None else prepared.redraw(draws)


def _by_bucket(nll: Tensor, noise: Noise) -> Tensor:
    return _add_up(nll.detach() * noise.weights, noise.document_keys % _BUCKETS, _BUCKETS)


def _add_up(values: Tensor, slots: Tensor, size: int) -> Tensor:
    values = widest(values)
    return values.new_zeros(size).index_add(0, slots, values)
