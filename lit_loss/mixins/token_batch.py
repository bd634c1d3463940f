"""What the mixins over tokens share: the batch, its checks, and the reduction."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

import torch
from torch import Tensor

from lit_loss.functional.diffusion.strata import variance_of_mean
from lit_loss.functional.floats import as_float64
from lit_loss.functional.options import check_choice
from lit_loss.functional.reductions import Reduction, group_totals, reduction_count, reduction_factors
from lit_loss.functional.targets import TOKEN_KEYS, Targets, label_range
from lit_loss.functional.terms import Count, LossTerm
from lit_loss.loops.attach import trainer_of
from lit_loss.loops.compat.packages import package_of
from lit_loss.loops.resume.progress import progress_of
from lit_loss.mixins.normalized import NormalizedLossMixin
from lit_loss.mixins.regroup import RegroupOption
from lit_loss.mixins.wrapped import share_vocab_size
from lit_loss.network.isolation import PackingProbe, Packs, has_hugging_face_model
from lit_loss.network.keywords import keyword_options
from lit_loss.network.options import HeadOptions
from lit_loss.network.outputs import Outputs, Scores, check_labels
from lit_loss.network.view import Network, overrides, read_methods
from lit_loss.window.batches import tensors_under
from lit_loss.window.objective import PaddedPart, runs_network, step_of
from lit_loss.window.prepare import Window
from lit_loss.window.ranks import replicas_of
from lit_loss.window.step import Statistics

TOKEN_TERM = "tokens"  # and the name of the statistic that counts them

_NATS, _NATS_BY_DRAW = "tokens/nats", "tokens/nats_by_draw"
_OTHER_TOKENS = "tokens/others"  # which were scored, but are no part of the perplexity
_WEIGHT_KEYS = ("loss_weights", "token_scales")
_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


@keyword_options
class TokenBatchOptions(HeadOptions, NormalizedLossMixin):
    """The options that say how a batch of tokens is read and averaged.

    Args:
        reduction: How the tokens' losses are averaged over the window.
        fixed_length: The length that ``reduction="fixed_length"`` divides by.
        batch_keys: The names of the parts of a batch that is a tuple, such as ``("input_ids", "labels")``.
    """

    reduction: Reduction = "token_mean"
    fixed_length: int | None = None
    batch_keys: Sequence[str] | None = None

    def _check_options(self) -> None:
        Network(self).check_options()
        keys = self.batch_keys
        if keys is not None and (isinstance(keys, str) or len(set(keys)) < len(keys)):
            raise ValueError(f'batch_keys must be distinct names, such as ("input_ids", "labels"), but is {keys!r}.')
        check_choice("reduction", self.reduction, Reduction)
        if (self.reduction == "fixed_length") != (self.fixed_length is not None):
            raise ValueError(
                f'fixed_length goes with reduction="fixed_length", and only with that, but reduction is '
                f"{self.reduction!r} and fixed_length is {self.fixed_length}."
            )
        if self.fixed_length is not None and self.fixed_length < 1:
            raise ValueError(f"fixed_length must be at least 1, but is {self.fixed_length}.")


class TokenBatchMixin(RegroupOption, TokenBatchOptions):
    """The base of the mixins whose one term, ``tokens``, is made of cross-entropies.

    Args:
        vocab_size: The number of token ids. Any further columns of the logits are padding, and are left out of the
            softmax.
    """

    vocab_size: int | None
    _can_slice_rows = True
    # None for a module without a Hugging Face model. TorchScript would try to compile the class of an annotation.
    _packing_probe = cast(PackingProbe | None, None)

    def __init__(self, *args: Any, vocab_size: int | None = None, **kwargs: Any) -> None:
        given = vocab_size
        # Under its own name, since a wrapped class's `save_hyperparameters` reads this frame too.
        vocab_size, shared = share_vocab_size(type(self), given, args)
        super().__init__(*args, **kwargs, **shared)
        if not hasattr(self, "vocab_size") or given not in (None, self.vocab_size):
            self.vocab_size = given
        self._has_transfer_hooks = self._steps_see_host_batch = self._shares_rows = False
        self._packing_probe = PackingProbe()
        read_methods(self)

    @runs_network
    def token_logits(self, batch: Mapping[str, Any]) -> Tensor:
        """Run the model on what :meth:`token_batch` gave, and return ``[rows, length, columns]`` logits.

        By default this calls the module with every key of the batch that ``forward`` names. Without a ``forward``, it
        puts ``hidden_states`` through ``output_head``.

        Args:
            batch: The network's inputs by name, such as ``input_ids``.
        """
        return Network(self).logits(batch)

    def token_batch(self, batch: Any) -> Mapping[str, Any]:
        """The batch as a mapping. Override it for a batch that ``batch_keys`` cannot describe.

        It is called both on the host and in the step, so it must leave the batch as it is.

        Args:
            batch: One microbatch, in whatever form your collator makes.
        """
        if self.batch_keys is None or isinstance(batch, Mapping):
            return batch
        parts = batch if isinstance(batch, list | tuple) else [batch]
        if len(parts) != len(self.batch_keys):
            raise ValueError(f"The batch has {len(parts)} parts, but batch_keys is {self.batch_keys}. Name each part.")
        return dict(zip(self.batch_keys, parts, strict=True))

    def token_batches(self, batch: Any) -> Sequence[Any]:
        """The parts of a microbatch that the network runs on. Override it for one that holds several, such as a pair.

        Each part is checked as a batch by itself is. It is called on the host, where an error reaches all ranks.

        Args:
            batch: One microbatch, in whatever form your collator makes.
        """
        return [batch]

    def refuse_if(self, is_harmful: Tensor, message: str) -> None:
        """Raise a ValueError if a flag is True. A step does so on all ranks when its window closes, before the update.

        Args:
            is_harmful: A scalar. In a step it is not read, so a GPU does not wait.
            message: What is wrong, and what to do.
        """
        self._refuse_if(is_harmful, message)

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

    def _padded_parts(self, batch: Any) -> list[PaddedPart]:
        parts = [self._padded_part(part) for part in self.token_batches(batch)]
        if len(rows := {len(part.used) for part in parts}) > 1:
            raise ValueError(
                f"regroup=True moves a row of each of the `token_batches` together, but they have {sorted(rows)} rows. "
                "Give them equally many, or leave regroup off."
            )
        return parts

    def _padded_part(self, given: Any) -> PaddedPart:
        raise NotImplementedError

    def _check_values(self, targets: Targets) -> None:
        check_labels(None, label_range(targets), self.vocab_size)
        if targets.weights is not None and not ((targets.weights >= 0) & targets.weights.isfinite()).all():
            raise ValueError("`loss_weights` must be finite and not negative. Put signed factors in `token_scales`.")

    def _total(
        self, outputs: Outputs, targets: Targets, places: Tensor | None, index: Tensor | None, scale: Tensor | float = 1
    ) -> Scores:
        """The term's total over the targets at these flat ``places``, which the outputs at ``index`` predict."""
        ids, factors = targets.ids.flatten(), reduction_factors(targets, self.reduction).flatten()
        if places is not None:
            ids, factors = ids[places], factors[places]
        if self.reduction != "group_mean":
            return outputs.score(index, ids, factors * scale)
        scores = outputs.score(index, ids)  # each group has its own divisor, so nothing can be summed yet
        losses = scores.losses * (factors * scale).to(scores.losses.dtype)
        if places is not None:
            losses = losses.new_zeros(targets.ids.numel()).index_put((places,), losses)
        return scores._replace(losses=group_totals(losses.view_as(targets.ids), targets))

    def _token_term(
        self, total: Tensor, nats: Tensor, targets: Targets, vocab_size: int, tokens: Tensor | None = None
    ) -> dict[str, LossTerm]:
        """The term with this total. The plain ``nats`` are for the perplexity: a sum, or ``[draws, buckets]``."""
        term = LossTerm(total, reduction_count(targets, self.reduction, self.fixed_length))
        self._report_tokens(term, targets.scored.sum() if tokens is None else tokens, nats, in_perplexity=True)
        check_labels(step_of(self), label_range(targets), vocab_size)
        return {TOKEN_TERM: term}

    def _report_tokens(self, term: LossTerm, tokens: Tensor, nats: Tensor | None, *, in_perplexity: bool) -> None:
        if (step := step_of(self)) is None:
            return
        statistics = {TOKEN_TERM: tokens, _NATS: nats} if in_perplexity else {_OTHER_TOKENS: tokens}
        if in_perplexity and nats is not None and nats.ndim:
            statistics |= {_NATS: nats.mean(0).sum()} | ({_NATS_BY_DRAW: nats} if len(nats) > 1 else {})
        step.statistics.append((term, statistics))

    def _metrics_of_window(self, statistics: Statistics, seconds: float | None) -> dict[str, Tensor]:
        if TOKEN_TERM not in statistics and _OTHER_TOKENS not in statistics:
            return {}
        progress, tokens = progress_of(self.trainer), statistics.get(TOKEN_TERM, 0) + statistics.get(_OTHER_TOKENS, 0)
        progress.tokens_seen += tokens
        speed = {} if seconds is None else {"tokens_per_second": as_float64(tokens / seconds)}
        return {"tokens_seen": as_float64(progress.tokens_seen)} | speed

    def _metrics_of_evaluation_set(self, statistics: Statistics) -> dict[str, Tensor]:
        """The perplexity, with its standard error where the nats are a mean over draws of noise."""
        if not (tokens := statistics.get(TOKEN_TERM)):
            return {}
        perplexity = as_float64(statistics[_NATS] / tokens).exp()
        if _NATS_BY_DRAW not in statistics:
            return {"perplexity": perplexity}
        error = variance_of_mean(statistics[_NATS_BY_DRAW]).sum().sqrt()
        return {"perplexity": perplexity, "perplexity_stderr": perplexity * error / tokens}

    def _network_logits(self, batch: Mapping[str, Any]) -> Tensor:
        return self.token_logits(batch)

    _clean_logits = _network_logits  # what the test for leaks calls, on a batch without noise

    def _clean_outputs(self, batch: Mapping[str, Any]) -> Outputs:
        return Network(self).run(batch, step_of(self))

    def _survey_window(self, batches: list[Any]) -> Packs | None:
        return None if self._packing_probe is None else Packs.joined(map(Packs.of, self._readable(batches)))

    def _agree_on_window(self, survey: tuple[Any, ...], batches: list[Any], window: Window) -> None:
        if self._packing_probe is not None:
            self._packing_probe.packs = Packs(*survey)

    def _readable(self, batches: list[Any]) -> Iterator[Mapping[str, Any]]:
        """Those that are token batches already on the host. A step or a hook of the user's may take any other kind."""
        for batch in batches:
            try:
                mappings = [mapping_of(self, part) for part in self.token_batches(batch)]
            except Exception:
                continue
            yield from mappings

    def _refuse_leaks(self, batch: Mapping[str, Any], targets: Targets) -> None:
        """A Hugging Face model keeps documents apart only under some arguments, so the first such batch tests it."""
        probe = self._packing_probe
        if probe is None or not (probe.packs.has_positions or batch.get("position_ids") is not None):
            return
        probe.try_what_is_due(self, batch, self._clean_logits, self._clean_outputs)
        if (harm := probe.harm(targets.documents, targets.kept)) is not None:
            self._refuse_if(*harm)

    def _refuse_if(self, is_harmful: Tensor, advice: str) -> None:
        """In a step, the error is raised on all ranks when the window closes."""
        if (step := step_of(self)) is not None:
            step.raise_later_if(is_harmful, advice)
        elif is_harmful:
            raise ValueError(advice)

    def _failed_term(self, error: Exception, zero: Callable[[], Tensor]) -> dict[str, LossTerm]:
        """Raising now would leave the other ranks waiting in backward. So give 0, and raise when the window closes."""
        if (step := step_of(self)) is None:
            raise error
        step.errors.append(error)
        return {TOKEN_TERM: LossTerm(zero(), 0)}

    def _set_up_loss(self) -> None:
        super()._set_up_loss()
        read_methods(self)  # again, since `forward` may have been replaced
        self._check_options()
        self._packing_probe = PackingProbe() if has_hugging_face_model(self) else None
        owners = (self, getattr(self.trainer, "datamodule", None))
        is_overridden = package_of(self).utilities.model_helpers.is_overridden
        self._has_transfer_hooks = any(is_overridden(hook, owner) for hook in _TRANSFER_HOOKS for owner in owners)
        self._shares_rows = replicas_of(self.trainer.strategy) > 1
        self._steps_see_host_batch = not (self._has_transfer_hooks or overrides(self, "loss_terms"))
        unread = [key for key in self.batch_keys or () if key not in TOKEN_KEYS and not Network(self).receives(key)]
        if unread and self._steps_see_host_batch:
            warnings.warn(
                f"batch_keys has `{unread[0]}`, which neither the loss nor `forward` reads. The targets are `labels`.",
                stacklevel=1,
            )

    def _is_token_step(self, step_name: str) -> bool:
        """Whether this step will score the very batch that the loader gave. A step of the user's may take any."""
        return self._steps_see_host_batch and not overrides(self, step_name)

    def _check_evaluation_batch(self, batch: Any, step_name: str) -> None:
        if self._is_token_step(step_name):
            for part in self.token_batches(batch):
                self._checked_targets(part)

    def _full_precision_tensors(self, batch: Any) -> list[Tensor]:
        views = [batch]
        if self.batch_keys is not None or overrides(self, "token_batch"):
            with suppress(Exception):  # not a token batch; if it should be, the step will say so
                views += map(self.token_batch, self.token_batches(batch))
        return super()._full_precision_tensors(batch) + [t for v in views for t in tensors_under(_WEIGHT_KEYS, v)]


def mapping_of(module: TokenBatchMixin, batch: Any) -> Mapping[str, Any]:
    """What the module's ``token_batch`` makes of a batch, checked."""
    if not isinstance(batch := module.token_batch(batch), Mapping):
        raise TypeError(
            f"The batch is a {type(batch).__name__}, not a mapping. Name its parts, as in "
            'batch_keys=("input_ids", "labels"), or override `token_batch`.'
        )
    if batch.keys() == {"chosen", "rejected"}:
        raise ValueError(
            "The batch holds pairs of `chosen` and `rejected`, which this loss can't compare. Use PreferenceMixin, or "
            "give TextDataModule pairs=False to train on the chosen answers alone."
        )
    return batch
