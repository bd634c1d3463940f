"""The mixin for cross-entropy over tokens."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lit_loss.functional.cross_entropy import IGNORE_INDEX, real_columns
from lit_loss.functional.endings import Endings, Stop
from lit_loss.functional.sampling import TokenSampler
from lit_loss.functional.targets import Targets, label_key, label_range, token_targets
from lit_loss.functional.terms import LossTerm
from lit_loss.mixins.regroup import padded_part
from lit_loss.mixins.token_batch import TokenBatchMixin, mapping_of
from lit_loss.network.continuation import Continuation, between_passes, with_other_ranks
from lit_loss.network.inference import Prompts, evaluating
from lit_loss.network.keywords import keyword_options
from lit_loss.network.outputs import Outputs, check_labels
from lit_loss.network.scores import Counted, NetworkOutput
from lit_loss.network.token_pass import TokenPass
from lit_loss.network.view import Network
from lit_loss.parallel.vocabulary import all_columns
from lit_loss.window.batches import tensors_in
from lit_loss.window.objective import PaddedPart, Precomputation, runs_network, step_of
from lit_loss.window.step import Step

_LOOKS_LIKE_LABELS = ("label", "label_ids", "target", "targets", "target_ids")
_ENOUGH_LABELS = 8  # so that they do not match by chance


@keyword_options
class TokenLossMixin(TokenBatchMixin):
    """Cross-entropy over tokens, normalized over the whole window. List it before ``LightningModule``.

    A batch is a mapping with ``labels``, where -100 is ignored, or with ``input_ids`` and ``attention_mask`` alone.
    The term is named ``tokens``; add others through ``super()``.

    Args:
        shift: True predicts the next token. False takes the labels as aligned with the logits.
        **kwargs: The options of ``TokenBatchMixin`` and its bases, such as ``vocab_size`` and ``reduction``.
    """

    shift: bool

    _has_seen_labels = False

    def loss_terms(self, batch: Any) -> dict[str, LossTerm]:
        given, batch = batch, mapping_of(self, batch)
        with self._checking_pass(batch):
            outputs = Network(self).run(batch, step_of(self))
        try:
            targets = token_targets(batch, shift=self.shift)
            self._refuse_leaks(batch, targets)
            outputs.check_shape(targets.ids.shape)
            return self.token_terms(self._token_pass(batch, outputs, targets, self._counted(given, outputs, targets)))
        except (TypeError, ValueError) as error:
            return self._failed_term(error, outputs.zero)

    def token_terms(self, tokens: TokenPass) -> dict[str, LossTerm]:
        """Turn the forward pass into terms. Override it for another loss over the same targets, such as distillation.

        A ValueError that it raises in a step is raised on all ranks, before the update.

        Args:
            tokens: The pass, its targets, and the module's reduction.
        """
        return tokens.cross_entropy_terms()

    def read_targets(self, batch: Any) -> Targets:
        """Which positions of a token batch are scored, and against what. It reads no value, so a step may call it.

        The result's ``ids``, ``scored`` and ``documents`` are ``[rows, length]``, at the position that predicts each
        target. ``documents`` counts from 0 in each row, and is None for a batch without ``position_ids``.

        Args:
            batch: A token batch, in whatever form ``token_batch`` takes.
        """
        return token_targets(mapping_of(self, batch), shift=self.shift)

    def score_tokens(self, batch: Any, *, in_perplexity: bool = True) -> tuple[TokenPass, Tensor]:
        """Make a pass with all this mixin's checks, for a ``loss_terms`` of your own that needs more than one.

        Args:
            batch: The step's microbatch, or one of its ``token_batches``.
            in_perplexity: With False, the pass's ``report_with`` counts its targets in ``tokens_seen`` alone.

        Returns:
            The pass, and each target's log-probability as ``[rows, length]``, with 0 where nothing is scored.
        """
        if self.label_smoothing or self.z_loss:
            raise ValueError(f"{type(self).__name__} needs log-probabilities. Leave label_smoothing and z_loss at 0.")
        step, given, batch = step_of(self), batch, mapping_of(self, batch)
        targets = token_targets(batch, shift=self.shift)
        with self._checking_pass(batch):
            outputs = Network(self).run(batch, step)
        counted = self._counted(given, outputs, targets)
        try:
            self._refuse_leaks(batch, targets)
            outputs.check_shape(targets.ids.shape)
            ids = targets.ids.flatten()
            if not outputs.is_sparse:
                losses, _, vocab_size = outputs.score(None, ids)
            else:
                places, index = outputs.locate(targets.scored, counted.step)
                losses, _, vocab_size = outputs.score(index, ids[places])
                losses = outputs.over_slices(losses.new_zeros(len(ids)).index_put((places,), losses))
            log_probs = torch.where(targets.scored, -losses.view_as(targets.ids), 0)
            check_labels(step, label_range(targets), vocab_size)
        except (TypeError, ValueError) as error:
            (failed,) = self._failed_term(error, outputs.zero).values()
            log_probs = failed.total.expand_as(targets.ids)
        return self._token_pass(batch, outputs, targets, counted, in_perplexity), log_probs

    @runs_network
    def generate(
        self,
        input_ids: Tensor,
        *,
        max_new_tokens: int,
        attention_mask: Tensor | None = None,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int | None = None,
        end_token_id: int | Sequence[int] | None = None,
        stop: Stop | None = None,
        seed: int = 0,
        sample_id: Tensor | None = None,
        cache: bool = True,
        **inputs: Any,
    ) -> Tensor:
        """Continue each row from left to right, and return it with its prompt.

        Args:
            input_ids: ``[rows, length]`` prompts.
            max_new_tokens: How many tokens to add.
            attention_mask: ``[rows, length]``, with 0 at padding.
            temperature: The logits are divided by it. At 0 the likeliest token is taken.
            top_p: Sample from the smallest set of likeliest tokens that holds this much probability.
            top_k: Sample from this many likeliest tokens. It applies before ``top_p``.
            end_token_id: One id or several. A row that draws one is filled up with it, and the call returns once every
                row has drawn one. By default ``PretrainedCausalLM`` stops where its export would, and other modules
                never do. ``[]`` never stops.
            stop: Called with a row's index and its new tokens, whenever it has more. True ends the row, which is filled
                up with the first end token.
            seed: The same seed gives the same text.
            sample_id: ``[rows]`` integers that seed each row's random draws, together with ``seed``. By default, the
                row's index.
            cache: Use the model's cache, if it is a ``PretrainedCausalLM`` that has one. The tokens are the
                same without it, up to rounding.
            **inputs: Further inputs of the network, which are added to the batch.
        """
        if not self.shift:
            raise ValueError("`generate` needs a model that predicts the next token, but shift is False.")
        with with_other_ranks(self, self.device) as goes_on, evaluating(self):
            newer, own_inputs = Network(self).options_and_inputs(top_k=top_k, stop=stop)
            sampler, inputs = TokenSampler(temperature, top_p, newer["top_k"]), inputs | own_inputs
            end_ids = self._default_end_ids() if end_token_id is None else end_token_id
            endings = Endings(end_ids, between_passes(newer["stop"]))
            if newer["stop"] is not None and not 0 <= endings.end_ids[0] < (self.vocab_size or torch.inf):
                raise ValueError(f"`stop` fills rows with end_token_id={endings.end_ids[0]}, which is no token's id.")
            prompts = Prompts(input_ids, attention_mask, max_new_tokens, 0, seed, sample_id)
            if max_new_tokens and not prompts.lengths.all():
                raise ValueError("A prompt is empty, so nothing predicts its first token. Start it with a start token.")
            batch_of = prompts.batcher(Network(self), inputs, self.device, sees_padding=False, may_fuse=False)
            goes_on(True)  # a bad argument on one rank is raised on all, before they try the cache together
            cached = self._cached_logits(prompts.ids.shape[1]) if cache and not inputs else None
            rows = Continuation(prompts, endings, in_step=cached is not None)
            self._continue(rows, sampler, batch_of, cached, goes_on)
        return prompts.as_given(rows.ids)[:, : input_ids.shape[1] + rows.new_tokens]

    def _continue(
        self,
        rows: Continuation,
        sampler: TokenSampler,
        batch_of: Callable[[Tensor], dict[str, Any]],
        cached: Callable[[Tensor], Tensor] | None,
        goes_on: Callable[[bool], bool],
    ) -> None:
        def next_logits() -> Tensor:
            ids = rows.ids[:, : int(rows.columns.max())]
            if cached is not None:
                return all_columns(cached(ids.to(self.device)))
            return all_columns(self.token_logits(batch_of(ids)))[torch.arange(len(ids), device="cpu"), rows.columns - 1]

        def draw(logits: Tensor, uniforms: Tensor) -> Tensor:
            return sampler(real_columns(logits, self.vocab_size), uniforms)[0]

        while goes_on(not rows.is_finished):
            if rows.is_finished:  # only for the other ranks' sake
                all_columns(self.token_logits(batch_of(rows.ids)))
            else:
                rows.advance(next_logits(), draw)

    def _counted(self, given: Any, outputs: Outputs, targets: Targets) -> Counted:
        return Counted(targets.ids, self._step_for(given) if outputs.is_sparse else None)

    def _token_pass(
        self, batch: Mapping[str, Any], outputs: Outputs, targets: Targets, counted: Counted, in_perplexity: bool = True
    ) -> TokenPass:
        output = NetworkOutput(outputs, step_of(self), counted=counted)
        report = partial(self._report_tokens, in_perplexity=in_perplexity)
        usual = partial(self._cross_entropy_terms, outputs, targets, counted.step)
        return TokenPass(batch, output, targets, (self.reduction, self.fixed_length), report, usual)

    def _cross_entropy_terms(self, outputs: Outputs, targets: Targets, counted: Step | None) -> dict[str, LossTerm]:
        places, index = outputs.locate(targets.scored, counted) if outputs.is_sparse else (None, None)
        total, nll, vocab_size = self._total(outputs, targets, places, index)
        nats = (nll if outputs.is_sparse else nll * targets.scored.flatten()).detach().sum()
        return self._token_term(outputs.over_slices(total), outputs.over_slices(nats), targets, vocab_size)

    def _cached_logits(self, length: int) -> Callable[[Tensor], Tensor] | None:
        """If the model has a cache for rows of this length: a function from growing rows to their last logits."""
        return None

    def _default_end_ids(self) -> Sequence[int]:
        return ()

    def _checked_targets(self, batch: Any) -> Targets:
        batch = mapping_of(self, batch)
        targets = token_targets(batch, shift=self.shift)
        self._warn_of_missing_labels(batch)
        self._warn_of_shifted_labels(batch)
        self._check_values(targets)
        if self._steps_see_host_batch and not Network(self).is_called_by_user():
            Network(self).forward_call.arguments(batch)
        return targets

    def _padded_part(self, given: Any) -> PaddedPart:
        return padded_part(given, mapping_of(self, given), self.read_targets(given))

    def _precompute_for_window(self, batches: list[Any]) -> Precomputation:
        return Precomputation(batches, self._scored_by_column)

    def _precompute_for_evaluation(self, batch: Any, step_name: str) -> Any:
        return self._scored_by_column(batch) if self._is_token_step(step_name) else None

    def _scored_by_column(self, batch: Any) -> Tensor | dict[int, Tensor] | None:
        """``[length]``: the number of scored positions in each column, if the step will need it on the host.

        A microbatch of several token batches has one for each, by where its tensors start among the microbatch's.
        """
        if self._has_transfer_hooks or not (Network(self).methods.can_fuse or self._shares_rows):
            return None
        with suppress(TypeError, ValueError):  # the step will say so, where the error reaches all ranks
            parts = [(part, self.read_targets(part).scored.sum(0).cpu()) for part in self.token_batches(batch)]
            if len(parts) == 1 and parts[0][0] is batch:
                return parts[0][1]
            return {start: counts for part, counts in parts for start in _starts_of(part, tensors_in(batch))}
        return None

    @torch.compiler.disable
    def _step_for(self, batch: Any) -> Step | None:
        """The current step, if this is the very batch, or part of it, whose scored positions were counted for it."""
        step = step_of(self)
        if step is not None and isinstance(step.precomputed, dict):
            starts = [start for start in _starts_of(batch, step.inputs) if start in step.precomputed]
            return replace(step, precomputed=step.precomputed[starts[0]]) if starts else None
        is_own = step is not None and [*map(id, step.inputs)] == [*map(id, tensors_in(batch))]
        return step if is_own else None

    def _warn_of_missing_labels(self, batch: Mapping[str, Any]) -> None:
        if label_key(batch) != "input_ids":
            return
        shape = batch["input_ids"].shape
        if not self.shift or any(getattr(batch.get(key), "shape", None) == shape for key in _LOOKS_LIKE_LABELS):
            warnings.warn(
                f"The batch has no `labels`, so its `input_ids` are the targets; its keys are {list(batch)}. "
                "Name the targets `labels`, in the collator or in `token_batch`.",
                stacklevel=1,
            )

    def _warn_of_shifted_labels(self, batch: Mapping[str, Any]) -> None:
        """The first batch with enough labels decides."""
        ids, labels = batch.get("input_ids"), batch[label_key(batch)]
        if self._has_seen_labels or not self.shift or label_key(batch) != "labels" or not isinstance(ids, Tensor):
            return
        is_scored = (labels[:, :-1] != IGNORE_INDEX) & (labels[:, 1:] != IGNORE_INDEX)  # a row's last has no next input
        if ids.shape == labels.shape and is_scored.sum() >= _ENOUGH_LABELS:
            self._has_seen_labels = True
            is_next, is_own = (((labels[:, :-1] == part) | ~is_scored).all() for part in (ids[:, 1:], ids[:, :-1]))
            if is_next and not is_own:
                warnings.warn(
                    "Each label is the next input id already, so shift=True trains the model to predict two tokens "
                    "ahead. Set shift=False.",
                    stacklevel=1,
                )

    def _check_options(self) -> None:
        if not isinstance(self.shift, bool):
            raise ValueError(
                f"shift must be True (predict the next token) or False (labels are aligned), but is {self.shift!r}."
            )
        super()._check_options()


def _starts_of(part: Any, tensors: list[Tensor]) -> list[int]:
    own, everyone = [*map(id, tensors_in(part))], [*map(id, tensors)]
    return [start for start in range(len(everyone)) if everyone[start : start + len(own)] == own]
