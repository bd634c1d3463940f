"""The mixin for any loss that is made of totals and counts."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import dropwhile
from typing import Any, Literal

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lit_loss.functional.terms import Count, LossTerm
from lit_loss.loops.attach import is_in_training_step, trainer_of
from lit_loss.loops.compat.packages import is_lightning_module
from lit_loss.mixins.manual import ManualOptimization
from lit_loss.network.keywords import keyword_options
from lit_loss.network.view import Network, has_head_methods
from lit_loss.patches import unexpected
from lit_loss.strategies.base import attach_for_mixin
from lit_loss.window.batches import tensors_under
from lit_loss.window.objective import step_of
from lit_loss.window.prepare import Window
from lit_loss.window.step import attached_zero


@keyword_options
class NormalizedLossMixin(ManualOptimization):
    """Normalizes each term of a loss over the whole window. List it before ``LightningModule``.

    Write :meth:`loss_counts` and :meth:`loss_terms`. The steps, the scaling and the logging are provided.

    Args:
        on_nonfinite: When a window's loss or gradient is NaN or infinite, all ranks raise an error, or skip the update
            with a warning.
        full_precision_keys: Batch keys, or positions in a tuple, whose floats are not cast to half precision.

    Attributes:
        prepares_evaluation_batches: Set it to True in a class whose :meth:`prepare_window` is for validation and
            testing too.
    """

    on_nonfinite: Literal["raise", "skip"] = "raise"
    full_precision_keys: Sequence[str | int] = ()

    prepares_evaluation_batches = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        hidden = dropwhile(lambda base: not is_lightning_module(base), cls.__mro__)
        if mixin := next((base for base in hidden if issubclass(base, NormalizedLossMixin)), None):
            raise TypeError(
                f"{cls.__name__} lists {mixin.__name__} after LightningModule, which hides the mixin's hooks. "
                f"List it first: class {cls.__name__}({mixin.__name__}, LightningModule)."
            )
        super().__init_subclass__(**kwargs)

    def loss_counts(self, batch: Any) -> Mapping[str, Count]:
        """Return, by the name of each term, the number of items that it will score. Don't run the model.

        It sees the batch on the host, after :meth:`prepare_window` and before Lightning's transfer hooks.

        Args:
            batch: One microbatch, still on the host.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `loss_counts(batch)`: each term's count by name.")

    def loss_terms(self, batch: Any) -> Mapping[str, LossTerm]:
        """Run the model, and return each term by name.

        Args:
            batch: One microbatch, as a step gets it.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `loss_terms(batch)`: each LossTerm by name.")

    def prepare_window(self, microbatches: list[Any], window: Window) -> Sequence[Any]:
        """Change a window's microbatches before they are counted, and return the same number of them.

        It runs on every rank, fillers included, without gradients, under the step's precision and through the engine's
        forward. The microbatches are still on the host. In evaluation a window is just a few batches that were read
        together, so what is done to a row there must not depend on the others.

        Args:
            microbatches: This rank's microbatches of the window, still on the host.
            window: Says which microbatches are fillers, and combines values over the ranks.
        """
        return microbatches

    prepare_window.is_default = True  # type: ignore[attr-defined]

    def log_name(self, stage: str, metric: str) -> str | None:
        """The name that a metric is logged under, or None to leave it out of the logs.

        Args:
            stage: ``"train"``, ``"val"`` or ``"test"``.
            metric: The name of the metric without its stage, such as ``"loss"``.
        """
        return f"{stage}_{metric}"

    def normalized_loss(self, terms: Mapping[str, LossTerm]) -> Tensor:
        """Record the terms for logging, and return the loss that a step of your own should return.

        In training the result is scaled so that its mean over the window's microbatches is the objective: don't log
        it. In evaluation, and outside a Trainer, it is the objective of this batch alone.

        Args:
            terms: This microbatch's terms by name, as :meth:`loss_terms` returns them.
        """
        if not isinstance(terms, Mapping) or not all(isinstance(term, LossTerm) for term in terms.values()):
            raise TypeError('`normalized_loss` takes LossTerms by name, such as {"mse": LossTerm(total, count)}.')
        step = step_of(self)
        if step is None:
            self._refuse_training_without_window()
        else:
            step.terms.append(dict(terms))
        scales = None if step is None else step.scales
        parts = [
            term.coefficient * (term.local_value() if scales is None else scales.apply(name, term))
            for name, term in terms.items()
        ]
        loss = sum(parts[1:], parts[0]) if parts else torch.zeros((), device=self.device)
        if not loss.requires_grad and step is not None and step.is_empty:  # the model was not run
            loss = loss + attached_zero(self.parameters())
        if step is not None:
            step.watch(loss)
        return loss

    def training_step(self, batch: Any, batch_idx: int = 0) -> Any:
        return self._default_step(batch)

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        return self._default_step(batch)

    validation_step.is_default = True  # type: ignore[attr-defined]

    def test_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        return self._default_step(batch)

    @property
    @torch.jit.unused
    def is_filler(self) -> bool:
        """Whether the current batch only keeps this rank in step with the others, and must not be counted."""
        return self._on_filler

    @property
    def trainer(self) -> Trainer:
        return super().trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        # The one call that Lightning makes at the start of every run and that users don't override.
        super(NormalizedLossMixin, type(self)).trainer.fset(self, trainer)  # type: ignore[attr-defined]
        attach_for_mixin(trainer, self)

    def _default_step(self, batch: Any) -> Tensor:
        return self.normalized_loss(self.loss_terms(batch))

    def _refuse_training_without_window(self) -> None:
        trainer = trainer_of(self)
        if trainer is not None and trainer.training and trainer.lightning_module is not self and self.training:
            raise RuntimeError(
                f"{type(self).__name__} is nested in {type(trainer.lightning_module).__name__}, so its loss would be "
                "averaged per microbatch. Give the outer module the mixin, and call its `normalized_loss`."
            )
        if is_in_training_step(self) and torch.is_grad_enabled():
            raise unexpected("Lightning ran `training_step` outside a window")

    def _set_up_loss(self) -> None:
        """Check the options, which may be changed until ``setup``."""
        super()._set_up_loss()
        if self.on_nonfinite not in ("raise", "skip"):
            raise ValueError(f'on_nonfinite must be "raise" or "skip", but is {self.on_nonfinite!r}.')
        if isinstance(self.full_precision_keys, str):
            raise ValueError(f"full_precision_keys must be a list of keys, such as [{self.full_precision_keys!r}].")

    def _full_precision_tensors(self, batch: Any) -> list[Tensor]:
        return tensors_under(self.full_precision_keys, batch)

    def _head_to_gather(self) -> nn.Module | None:
        with suppress(TypeError):  # an `output_head` that means something else; if it is ours, the step says so
            return Network(self).fused_head() if has_head_methods(type(self)) else None
        return None
