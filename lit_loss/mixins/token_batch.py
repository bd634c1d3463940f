"""What the mixins over tokens share: the batch, the call of the model, and the options of the cross-entropy."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, get_args

import torch
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from lit_loss.functional.reductions import Reduction, reduction_count, reduction_total
from lit_loss.functional.targets import Targets, check_label_range, label_range
from lit_loss.functional.terms import Count, LossTerm
from lit_loss.mixins.forward_call import ForwardCall
from lit_loss.mixins.isolation import BLOCK_ADVICE, PACKING_ADVICE, has_hugging_face_model, leaks_between_documents
from lit_loss.mixins.normalized import NormalizedLossMixin
from lit_loss.window.attach import trainer_of
from lit_loss.window.precision import tensors_under
from lit_loss.window.progress import progress_of
from lit_loss.window.step import TOKEN_TERM, TokenSums

_WEIGHT_KEYS = ("loss_weights", "token_scales")
_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class TokenBatchMixin(NormalizedLossMixin):
    """The base of the mixins whose one term, ``tokens``, is made of cross-entropies.

    Args:
        vocab_size: Columns of the logits from this one on are padding, and are left out of the softmax.
        reduction: How the tokens' losses are averaged over the window.
        fixed_length: The length that ``reduction="fixed_length"`` divides by.
        label_smoothing: The share of the target's probability that is spread over the vocabulary.
        z_loss: The coefficient of each token's squared log-normalizer.
    """

    def __init__(
        self,
        *args: Any,
        vocab_size: int | None = None,
        reduction: Reduction = "token_mean",
        fixed_length: int | None = None,
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.vocab_size = vocab_size
        self.reduction = reduction
        self.fixed_length = fixed_length
        self.label_smoothing = label_smoothing
        self.z_loss = z_loss
        self._forward_call = ForwardCall(self.forward)
        self._steps_see_host_batch = False
        self._leaks: bool | None = None

    def token_batch(self, batch: Any) -> Mapping[str, Any]:
        """The batch as a mapping. Override it for any other batch, such as a tuple.

        It is called both on the host and in the step, so it must leave the batch as it is.
        """
        return batch

    def token_logits(self, batch: Mapping[str, Any]) -> Tensor:
        """Run the model on what :meth:`token_batch` gave, and return ``[rows, length, columns]`` logits.

        By default this calls the module with every key of the batch that ``forward`` names.
        """
        args, kwargs = self._forward_call.arguments(batch)
        output = self(*args, **kwargs)
        logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
        if not isinstance(logits, Tensor):
            raise TypeError(
                f"`forward` must return logits or an object with `.logits`, but gave a {type(output).__name__}. "
                "Override `token_logits` to pick them out."
            )
        return logits

    def loss_counts(self, batch: Any) -> dict[str, Count]:
        return {TOKEN_TERM: reduction_count(self._checked_targets(batch), self.reduction, self.fixed_length)}

    @property
    @torch.jit.unused
    def tokens_seen(self) -> int:
        """The tokens scored in training so far, over all ranks. It is saved and restored with ``global_step``."""
        trainer = trainer_of(self)
        return 0 if trainer is None else progress_of(trainer).tokens_seen

    def _checked_targets(self, batch: Any) -> Targets:
        """The targets of a batch on the host, where values can be read without stalling a device."""
        raise NotImplementedError

    def _check_values(self, targets: Targets) -> None:
        lowest, highest = label_range(targets).tolist()
        check_label_range(lowest, highest, self.vocab_size)
        if targets.weights is not None and not ((targets.weights >= 0) & targets.weights.isfinite()).all():
            raise ValueError("`loss_weights` must be finite and not negative. Put signed factors in `token_scales`.")

    def _token_term(
        self,
        losses: Tensor,
        nats: Tensor,
        targets: Targets,
        vocab_size: int,
        *,
        tokens: Tensor | None = None,
        by_draw: Tensor | None = None,
    ) -> dict[str, LossTerm]:
        """The term of ``[rows, length]`` losses. Their plain ``nats`` are noted for the perplexity."""
        count = reduction_count(targets, self.reduction, self.fixed_length)
        term = LossTerm(reduction_total(losses, targets, self.reduction), count)
        if self._loss_step is not None:
            tokens = targets.scored.sum() if tokens is None else tokens
            sums = TokenSums(term, nats.detach(), tokens, label_range(targets), vocab_size, by_draw)
            self._loss_step.token_sums.append(sums)
        return {TOKEN_TERM: term}

    def _clean_logits(self, batch: Mapping[str, Any]) -> Tensor:
        return self.token_logits(batch)

    def _refuse_leaks(self, batch: Mapping[str, Any], targets: Targets, *, has_blocks: bool = False) -> None:
        """A Hugging Face model keeps documents apart only under some arguments, so the first such batch tests it."""
        if not has_blocks and batch.get("position_ids") is None:
            return
        if self._leaks is None:
            self._leaks = leaks_between_documents(self, batch, self._clean_logits)
        if not self._leaks:
            return
        if has_blocks:
            is_harmful, advice = torch.tensor(True), BLOCK_ADVICE
        elif targets.documents is not None:
            is_harmful, advice = targets.documents.any(), PACKING_ADVICE
        else:
            return
        if self._loss_step is not None:
            self._loss_step.alarms.append((is_harmful, advice))
        elif is_harmful:
            raise ValueError(advice)

    def _failed_term(self, error: Exception, logits: Tensor) -> dict[str, LossTerm]:
        """The other ranks are on their way into backward. This one goes along, and all raise before the update."""
        if self._loss_step is None:
            raise error
        self._loss_step.errors.append(error)
        return {TOKEN_TERM: LossTerm(logits.flatten()[:0].sum(), 0)}

    def _as_mapping(self, batch: Any) -> Mapping[str, Any]:
        batch = self.token_batch(batch)
        if not isinstance(batch, Mapping):
            raise TypeError(
                f"The batch is a {type(batch).__name__}, not a mapping. Override `token_batch` to name its parts, "
                'for example: return {"input_ids": batch[0], "labels": batch[1]}.'
            )
        return batch

    def _overrides(self, *names: str) -> bool:
        """Whether the user has replaced any of these methods."""
        homes = (getattr(getattr(type(self), name), "__module__", None) for name in names)
        return not all(str(home).startswith(f"{__package__}.") for home in homes)

    def _set_up_loss(self) -> None:
        super()._set_up_loss()
        self._leaks = None if has_hugging_face_model(self) else False
        self._check_options()
        self._forward_call = ForwardCall(self.forward)
        owners = (self, getattr(self.trainer, "datamodule", None))
        has_transfer_hooks = any(is_overridden(hook, owner) for hook in _TRANSFER_HOOKS for owner in owners)
        self._steps_see_host_batch = not (has_transfer_hooks or self._overrides("loss_terms"))

    def _check_options(self) -> None:
        if self.reduction not in get_args(Reduction):
            raise ValueError(f"reduction must be one of {get_args(Reduction)}, but is {self.reduction!r}.")
        if (self.reduction == "fixed_length") != (self.fixed_length is not None):
            raise ValueError(
                f'fixed_length goes with reduction="fixed_length", and only with that, but reduction is '
                f"{self.reduction!r} and fixed_length is {self.fixed_length}."
            )
        for name, value in (("vocab_size", self.vocab_size), ("fixed_length", self.fixed_length)):
            if value is not None and value < 1:
                raise ValueError(f"{name} must be at least 1, but is {value}.")
        if not 0 <= self.label_smoothing <= 1:
            raise ValueError(f"label_smoothing must lie between 0 and 1, but is {self.label_smoothing}.")
        if not self.z_loss >= 0:
            raise ValueError(f"z_loss must not be negative, but is {self.z_loss}.")

    def _is_token_step(self, step_name: str) -> bool:
        """Whether this step will score the very batch that the loader gave. A step of the user's may take any."""
        return self._steps_see_host_batch and not self._overrides(step_name)

    def _check_evaluation_batch(self, batch: Any, step_name: str) -> None:
        if self._is_token_step(step_name):
            self._checked_targets(batch)

    def _full_precision_tensors(self, batch: Any) -> list[Tensor]:
        views = [batch]
        if self._overrides("token_batch"):
            with suppress(Exception):  # not a token batch; if it should be, the step will say so
                views.append(self.token_batch(batch))
        return super()._full_precision_tensors(batch) + [t for v in views for t in tensors_under(_WEIGHT_KEYS, v)]
