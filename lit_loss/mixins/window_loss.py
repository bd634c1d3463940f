"""The mixin for a loss in which the rows depend on each other."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lit_loss.functional.terms import Count, LossTerm
from lit_loss.loops.attach import compiled_like_steps
from lit_loss.mixins.normalized import NormalizedLossMixin
from lit_loss.network.keywords import keyword_options
from lit_loss.window.objective import WHOLE_TERM, WholeLoss, step_of
from lit_loss.window.whole.features import checked_features, checked_loss


@keyword_options
class WindowLossMixin(NormalizedLossMixin):
    """Computes one loss over all of a window's rows, on all ranks, in the memory of one microbatch.

    Write :meth:`row_features` and :meth:`window_loss`. List it before ``LightningModule``. If the module has
    ``loss_counts`` and ``loss_terms`` too, its own or another mixin's, their terms are added.

    Args:
        evaluation_group_size: Validation and testing report the loss over the whole set. With this, they report its
            mean over groups of this many rows, in the data's order.
    """

    evaluation_group_size: int | None = None

    def row_features(self, batch: Any) -> Mapping[str, Tensor]:
        """Run the model, and return what the loss needs of each row, as ``[rows, ...]`` tensors by name.

        A row's features must depend on that row alone. With accumulation, this runs twice on all of a window's
        microbatches but the first, with the same random draws.

        Args:
            batch: One microbatch, as a step gets it.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `row_features(batch)`: tensors by name.")

    def window_loss(self, features: Mapping[str, Tensor]) -> Tensor:
        """Return the loss of all these rows, as a scalar. It may use parameters, such as a temperature.

        Args:
            features: What :meth:`row_features` returned, joined over the window's microbatches on all ranks. The
                loss must not depend on the order of the rows.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `window_loss(features)`: a scalar.")

    def loss_counts(self, batch: Any) -> Mapping[str, Count]:
        return super().loss_counts(batch) if self._inherits("loss_counts") else {}

    def loss_terms(self, batch: Any) -> Mapping[str, LossTerm]:
        return super().loss_terms(batch) if self._inherits("loss_terms") else {}

    def normalized_loss(self, terms: Mapping[str, LossTerm], *, with_window_loss: bool | None = None) -> Tensor:
        """As in ``NormalizedLossMixin``, with the window's loss added to the terms.

        In evaluation the result leaves that loss out, since it is computed once the whole set has been seen.

        Args:
            terms: This microbatch's ordinary terms by name. There may be none.
            with_window_loss: In a step with several calls, whether this is the one that includes the window's loss. By
                default the first is. Under manual optimization, where each has its own backward pass, you must say.
        """
        if isinstance(terms, Mapping) and with_window_loss is not False:
            terms = self._with_window_term(terms, is_asked_for=with_window_loss is True)
        return super().normalized_loss(terms)

    @torch.compiler.disable  # so that both passes call `row_features` alike, whatever is compiled around them
    def _with_window_term(self, terms: Mapping[str, LossTerm], *, is_asked_for: bool) -> Mapping[str, LossTerm]:
        if WHOLE_TERM in terms:
            raise ValueError(f"{WHOLE_TERM!r} is the name of the window's own term. Give your term another.")
        step = step_of(self)
        term = None if step is None or step.whole_term is None else step.whole_term(is_asked_for)
        return terms if term is None else {**terms, WHOLE_TERM: term}

    def _default_step(self, batch: Any) -> Tensor:
        loss = super()._default_step(batch)
        if step_of(self) is None:  # outside a Trainer, this batch is the whole window
            loss = loss + checked_loss(self.window_loss(checked_features(self.row_features(batch))))
        return loss

    def _inherits(self, name: str) -> bool:
        """Whether a mixin that is listed after this one has terms."""
        return getattr(super(), name).__func__ is not getattr(NormalizedLossMixin, name)

    def _whole_loss(self) -> WholeLoss:
        return WholeLoss(compiled_like_steps(self, self.row_features), self.window_loss, self.evaluation_group_size)

    def _set_up_loss(self) -> None:
        super()._set_up_loss()
        size = self.evaluation_group_size
        if size is not None and (not isinstance(size, int) or size < 1):
            raise ValueError(f"evaluation_group_size must be a number of rows or None, but is {size!r}.")
        if getattr(self.trainer.strategy, "sequence_parallel_size", 1) > 1:
            raise ValueError(
                "`row_features` needs whole rows, and sequence parallelism gives each rank a slice. "
                "Leave sequence_parallel_size at 1."
            )
