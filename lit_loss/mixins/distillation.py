"""The mixin for distillation. It asks nothing of the other mixins that a user's own objective could not."""

import inspect
import math
from typing import Any

import torch
from lightning.pytorch.utilities.parsing import collect_init_args
from torch import nn

from lit_loss.functional.terms import Count, LossTerm
from lit_loss.mixins.normalized import NormalizedLossMixin
from lit_loss.mixins.token import TokenLossMixin
from lit_loss.network import FrozenReference, NetworkOutput, TokenPass
from lit_loss.network.keywords import keyword_options

_TERM, _KL, _CROSS_ENTROPY = "tokens", "kl", "cross_entropy"
_Teacher = nn.Module | FrozenReference


@keyword_options
class DistillationOptions(NormalizedLossMixin):
    """Holds the options of ``DistillationMixin``.

    Args:
        teacher: Any module that ``run_network`` can run, or a ``FrozenReference``. It may also be assigned later, and
            does not become a submodule.
        reverse_kl: Take KL(student ‖ teacher), rather than KL(teacher ‖ student).
        temperature: Both models' logits are divided by it for the KL, which is multiplied by its square.
        kl_weight: The weight of the KL in each token's loss.
        token_loss_weight: The weight of the label's cross-entropy in each token's loss.
    """

    teacher: nn.Module | FrozenReference | None = None
    reverse_kl: bool = False
    temperature: float = 1.0
    kl_weight: float = 1.0
    token_loss_weight: float = 0.0


class DistillationMixin(TokenLossMixin, DistillationOptions):
    """Teaches a module a frozen teacher's distribution at each scored position. List it before ``TokenLossMixin``.

    A token's loss, in the term ``tokens``, is ``kl_weight · temperature² · KL + token_loss_weight · cross-entropy``.
    ``kl`` and ``cross_entropy`` are logged too, without those factors.

    Args:
        **kwargs: The options of ``DistillationOptions`` and of ``TokenLossMixin``.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "teacher":
            super().__setattr__(name, value)
            return
        # Past `nn.Module`, which would register it, so that it would be saved, sharded and set to train.
        vars(self).update(teacher=value, _checked_teacher=None)
        if isinstance(value, _Teacher):  # hyperparameters may have been saved before, with the teacher under any name
            for key in [key for key, saved in self.hparams.items() if saved is value]:
                del self.hparams[key]
                vars(self).get("_hparams_initial", {}).pop(key, None)

    def save_hyperparameters(self, *args: Any, ignore: Any = None, frame: Any = None, **kwargs: Any) -> None:
        frame = frame or inspect.currentframe().f_back  # type: ignore[union-attr]
        given = {
            key: value for part in collect_init_args(frame, [], classes=(type(self),)) for key, value in part.items()
        }
        own = vars(self).get("teacher")
        teachers = [key for key, value in given.items() if own is not None and value is own]
        if isinstance(given.get("teacher"), _Teacher | None):  # and not a name, from which the module loads one
            teachers.append("teacher")
        ignored = [ignore] if isinstance(ignore, str) else list(ignore or ())
        super().save_hyperparameters(*args, ignore=ignored + teachers, frame=frame, **kwargs)

    def loss_counts(self, batch: Any) -> dict[str, Count]:
        counts = super().loss_counts(batch)
        return counts | dict.fromkeys((_KL, _CROSS_ENTROPY), counts[_TERM])

    def token_terms(self, tokens: TokenPass) -> dict[str, LossTerm]:
        self._check_distillation_options()
        found = tokens.output.kl_divergence(
            self._run_teacher(tokens),
            tokens.targets,
            token_weights=tokens.token_weights,
            reverse=self.reverse_kl,
            temperature=self.temperature,
            kl_weight=self.kl_weight * self.temperature**2,
            cross_entropy_weight=self.token_loss_weight,
        )
        term = tokens.term(found.loss)
        tokens.report_with(term, found.log_probs)
        # One gradient is made for the mix, in one pass over the logits. So its two parts are only reported.
        parts = {_KL: found.kl, _CROSS_ENTROPY: found.cross_entropy}
        return {_TERM: term} | {name: tokens.term(losses, coefficient=0.0) for name, losses in parts.items()}

    @torch.compiler.disable
    def _run_teacher(self, tokens: TokenPass) -> NetworkOutput:
        reference = vars(self)["_checked_teacher"] or self._frozen_teacher()
        vars(self)["_checked_teacher"] = reference
        try:
            return reference.run(tokens.batch, beside=self)
        except IndexError as error:  # as a ValueError, it reaches the other ranks
            raise ValueError(
                f"The teacher cannot read this batch ({error}). It needs the student's vocabulary, and as many "
                "positions as a row has."
            ) from error

    def _frozen_teacher(self) -> FrozenReference:
        """Not before the first step, since the student may be built as a copy of its teacher, which must train."""
        teacher = self.teacher
        if isinstance(teacher, nn.Module):
            trained = {id(parameter) for parameter in self.parameters() if parameter.requires_grad}
            if shared := [name for name, parameter in teacher.named_parameters() if id(parameter) in trained]:
                raise ValueError(
                    f"The teacher's {shared[0]} is also among the weights that train. Give it a copy of its own, "
                    "and keep it in no attribute but `teacher`."
                )
            if getattr(teacher, "shift", self.shift) != self.shift:
                raise ValueError("The teacher and the student differ in `shift`, so they predict different tokens.")
            teacher = FrozenReference(teacher.requires_grad_(False))
        if not isinstance(teacher, FrozenReference):
            raise ValueError(
                f"{type(self).__name__} needs a module as its `teacher`, but has {teacher!r:.80}. Pass or assign one, "
                "also after loading a checkpoint, which does not hold it."
            )
        teacher.check_vocabulary(self)
        return teacher

    def _check_distillation_options(self) -> None:
        if not isinstance(self.reverse_kl, bool):
            raise ValueError(f"reverse_kl must be True or False, but is {self.reverse_kl!r}.")
        for name in ("kl_weight", "token_loss_weight"):
            if not 0 <= getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be finite and not negative, but is {getattr(self, name)}.")
        if not (self.kl_weight or self.token_loss_weight):
            raise ValueError("kl_weight and token_loss_weight are both 0, so nothing would be learned.")
        if (self.label_smoothing or self.z_loss) and not self.token_loss_weight:
            raise ValueError("label_smoothing and z_loss are part of the token loss. Set token_loss_weight for them.")
        if self.head_kernel is not None:
            raise ValueError("head_kernel computes cross-entropy alone, and no KL. Leave it out.")
