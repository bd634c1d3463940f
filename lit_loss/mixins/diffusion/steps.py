"""The usual loss of a step, and how the step comes by the noise that the window has drawn for it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lit_loss.functional.diffusion.noise import Noise
from lit_loss.functional.diffusion.units import diffusion_targets
from lit_loss.functional.floats import widest
from lit_loss.functional.targets import Targets
from lit_loss.functional.terms import LossTerm
from lit_loss.mixins.diffusion.noise import HostBatch, StepNoise, WindowNoise, parts_of
from lit_loss.mixins.diffusion.passes import NoisedPasses
from lit_loss.mixins.token_batch import mapping_of
from lit_loss.window.objective import step_of

# For the standard error, each document adds its nats to one of this many sums, chosen by its key. The sums are
# independent, even though copies of a document share their noise, and their number does not grow with the set.
_BUCKETS = 256
_CHANGED_IN_TRANSFER = (
    "The batch in the step does not score the positions that its noise was drawn for. Noise is drawn before "
    "Lightning's transfer hooks, so change rows in the collator, in `token_batch` or in `prepare_window`. "
    "A step can score only its own microbatch: put a second view into it as further rows, or into one of its "
    "`token_batches`, whose place `score_rows` takes as `part`."
)


class NoisedSteps(NoisedPasses):
    """A base of ``MaskedDiffusionMixin``."""

    _updates_outside_trainer = 0

    def loss_terms(self, batch: Any) -> dict[str, LossTerm]:
        batch, step = mapping_of(self, batch), step_of(self)
        try:
            prepared, noises, batch, targets = self._ready_to_score(batch, part=0, draws=1)
        except (TypeError, ValueError) as error:
            return self._failed_term(error, lambda: self._keep_in_step(batch, self._passes_in_step(1)))
        self._refuse_leaks(batch, targets)

        totals, nats = [], []
        for drawn in noises:
            outputs, noise = self._noised_outputs(batch, targets, drawn, step)
            places = noise.rows * targets.ids.shape[1] + noise.columns
            index = outputs.at(noise.rows, noise.logit_columns)
            total, nll, vocab_size = self._total(outputs, targets, places, index, noise.weights)
            totals.append(total)
            nats.append(nats_by_bucket(nll, noise))
        total, by_draw = outputs.over_slices(torch.stack(totals).mean(0)), outputs.over_slices(torch.stack(nats))
        return self._token_term(total, by_draw, targets, vocab_size, self._reported_tokens(prepared, targets))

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

    def _keep_in_step(self, batch: Mapping[str, Any], passes: int) -> Tensor:
        """Make the forward passes that the other ranks make, since sharded weights are gathered in each."""
        return torch.stack([self._clean_outputs(batch).zero() for _ in range(passes)]).sum()

    def _passes_in_step(self, draws: int) -> int:
        step = step_of(self)
        return draws if step is not None and step.is_training else self.eval_draws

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


def nats_by_bucket(nll: Tensor, noise: Noise) -> Tensor:
    return add_up(nll.detach() * noise.weights, noise.document_keys % _BUCKETS, _BUCKETS)


def add_up(values: Tensor, slots: Tensor, size: int) -> Tensor:
    values = widest(values)
    return values.new_zeros(size).index_add(0, slots, values)
