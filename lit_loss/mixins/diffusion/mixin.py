"""The mixin for masked diffusion."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from lit_loss.functional.diffusion.blocks import doubled_batch
from lit_loss.functional.diffusion.noise import CLEAN_RATE, Noise
from lit_loss.functional.diffusion.strata import variance_of_mean
from lit_loss.functional.diffusion.units import diffusion_targets
from lit_loss.functional.floats import sent_to, widest
from lit_loss.functional.options import check_whole_number
from lit_loss.functional.targets import TOKEN_KEYS, Targets, label_range
from lit_loss.functional.terms import LossTerm
from lit_loss.mixins.diffusion.generating import GeneratingMixin
from lit_loss.mixins.diffusion.likelihood import enumerating_draws, scored_draws
from lit_loss.mixins.diffusion.noise import HostBatch, StepNoise, WindowNoise
from lit_loss.mixins.token_batch import mapping_of
from lit_loss.network.continuation import on_any_rank
from lit_loss.network.inference import evaluating
from lit_loss.network.outputs import Outputs, check_labels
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
    "A step can score only its own microbatch: put a second view into it as further rows."
)


class LogLikelihood(NamedTuple):
    value: Tensor
    stderr: Tensor


class MaskedDiffusionMixin(GeneratingMixin):
    """Masked diffusion's bound on the negative log-likelihood, for any split. List it before ``LightningModule``.

    The batch is that of ``TokenLossMixin``, with clean ``input_ids``. Positions whose label is -100 are never masked
    or scored. The term is named ``tokens``, and counts the positions that may be masked. Only ``mask_token_id`` is
    required; ``DiffusionOptions`` and its bases describe the rest.
    """

    _updates_outside_trainer = 0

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
            prepared = self._noise_in_step(batch) if step is None or step.precomputed is None else step.precomputed
            batch, targets = self._on_canvas(batch, prepared)
        except (TypeError, ValueError) as error:
            return self._failed_term(error, lambda: self._keep_in_step(batch))
        if step is not None:
            expected = prepared.scored.to(targets.ids.device, non_blocking=True)
            first = prepared.scored_ids = batch["input_ids"] if prepared.scored_ids is None else prepared.scored_ids
            differs = (expected != targets.scored) | (first != batch["input_ids"])
            step.raise_later_if(differs.any(), _CHANGED_IN_TRANSFER)

        self._refuse_leaks(batch, targets, has_blocks=self.block_size is not None)

        totals, nats = [], []
        for drawn in prepared.noises:
            outputs, noise = self._noised_outputs(batch, targets, drawn, step)
            places = noise.rows * targets.ids.shape[1] + noise.columns
            index = outputs.at(noise.rows, noise.logit_columns)
            total, nll, vocab_size = self._total(outputs, targets, places, index, noise.weights)
            totals.append(total)
            buckets = noise.document_keys % _BUCKETS
            nats.append(_add_up(nll.detach() * noise.weights, buckets, _BUCKETS))
        total, by_draw = outputs.over_slices(torch.stack(totals).mean(0)), outputs.over_slices(torch.stack(nats))
        # Perplexity is per token of the text. The canvas adds to its nats, but easy padding must not dilute them.
        tokens = None if step is not None and step.is_training else prepared.targets_in_text
        return self._token_term(total, by_draw, targets, vocab_size, tokens)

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
        self._refuse_leaks(batch, targets, has_blocks=self.block_size is not None)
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

    def _noised_outputs(
        self, batch: Mapping[str, Any], targets: Targets, noise: Noise, step: Step | None
    ) -> tuple[Outputs, Noise]:
        """Run the network under noise from the host. Also returns, on the device, the part that is scored here."""
        device, dtype = targets.ids.device, self._rate_dtype()
        on_device = noise.to(device, dtype)
        noised, denoise = self._noised(batch, targets, on_device.masked, on_device.rates)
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
        self, batch: Mapping[str, Any], targets: Targets, masked: Tensor, rates: Tensor
    ) -> tuple[dict[str, Any], LogitsOf]:
        """The batch as the network sees it, and a call of :meth:`denoise` on that batch or a slice of it."""
        clean = batch["input_ids"].long()
        noised = clean.masked_fill(masked, self.mask_token_id)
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
        host = HostBatch(batch, self).checked()
        if step is not None or not (self.training and torch.is_grad_enabled()):
            return host.evaluation_noise(self.eval_draws)
        noise, index = WindowNoise([host], self), self._updates_outside_trainer
        self._updates_outside_trainer += 1
        return noise.of_lone_batch(index)

    def _keep_in_step(self, batch: Mapping[str, Any]) -> Tensor:
        """Make the forward passes that the other ranks make, since sharded weights are gathered in each."""
        step = step_of(self)
        for _ in range(1 if step is not None and step.is_training else self.eval_draws):
            zero = self._clean_outputs(batch).zero()
        return zero

    def _checked_targets(self, batch: Any) -> Targets:
        return HostBatch(mapping_of(self, batch), self).checked().targets

    def _precompute_for_window(self, batches: list[Any]) -> WindowNoise:
        return WindowNoise([HostBatch(mapping_of(self, batch), self) for batch in batches], self)

    def _precompute_for_evaluation(self, batch: Any, step_name: str) -> StepNoise | None:
        if not self._is_token_step(step_name):
            return None
        return HostBatch(mapping_of(self, batch), self).evaluation_noise(self.eval_draws)


def _add_up(values: Tensor, slots: Tensor, size: int) -> Tensor:
    values = widest(values)
    return values.new_zeros(size).index_add(0, slots, values)
