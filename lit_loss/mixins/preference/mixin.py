"""The mixin for DPO, IPO and SimPO. It asks nothing of the other mixins that a user's own objective could not."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from lit_loss.functional.options import check_choice
from lit_loss.functional.preferences import PairValues, PreferenceLoss, count_documents, pair_values, scored_pairs
from lit_loss.functional.terms import Count, LossTerm
from lit_loss.mixins.normalized import NormalizedLossMixin
from lit_loss.mixins.token import TokenLossMixin
from lit_loss.network.keywords import keyword_options
from lit_loss.network.reference import FrozenReference
from lit_loss.network.starting_weights import StartingWeights
from lit_loss.window.objective import PaddedPart

if TYPE_CHECKING:
    _Base = TokenLossMixin
else:
    _Base = NormalizedLossMixin  # the module itself lists the mixin that scores an answer

_SIDES = ("chosen", "rejected")
_TERM, _TOKEN_TERM = "preference", "tokens"
_REPORTED = PairValues._fields[1:]
_UNPAIRED = "The i-th document of `chosen` belongs with the i-th of `rejected`, so both must hold equally many"


@keyword_options
class PreferenceOptions(_Base):
    """Holds the options of ``PreferenceMixin``.

    Args:
        preference_loss: ``"dpo"``, ``"ipo"`` or ``"simpo"``.
        beta: The factor that turns an answer's score into its reward. A higher one keeps the model nearer its start.
        target_margin: For SimPO, the gamma by which the chosen answer's reward should lead.
        token_loss_weight: The weight of a second term, ``tokens``: the cross-entropy of the chosen answers.
    """

    preference_loss: PreferenceLoss = "dpo"
    beta: float = 0.1
    target_margin: float = 0.0
    token_loss_weight: float = 0.0


class PreferenceMixin(PreferenceOptions):
    """DPO, IPO or SimPO, as a mean over the window's pairs. List it before ``TokenLossMixin``.

    A batch is ``{"chosen": ..., "rejected": ...}``, each a padded or packed batch of ``TokenLossMixin``, with their
    documents in the same order. A pair counts if both of its sides have a scored token.

    Args:
        **kwargs: The options of ``PreferenceOptions`` and of ``TokenLossMixin``.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kinds = type(self).__mro__
        if TokenLossMixin not in kinds[kinds.index(PreferenceMixin) :]:
            raise TypeError(
                f"PreferenceMixin scores answers with TokenLossMixin, and not yet by diffusion. List both, in this "
                f"order: class {type(self).__name__}(PreferenceMixin, TokenLossMixin, LightningModule)."
            )
        if type(self).token_terms is not TokenLossMixin.token_terms:
            raise TypeError(
                f"{type(self).__name__} has its own `token_terms`, as for distillation, which PreferenceMixin would "
                "pass over. Add your terms in `loss_counts` and `loss_terms`."
            )
        super().__init__(*args, **kwargs)
        self._checked_reference = 0
        self._starting_weights = StartingWeights(self, is_needed=self._compares_with_start)

    @property
    @torch.jit.unused
    def starting_weights(self) -> StartingWeights:
        """The reference, unless :meth:`reference_model` gives one. Call its ``reset`` before a new round."""
        return self._starting_weights

    def reference_model(self) -> nn.Module | None:
        """A frozen module to compare with, in place of the starting weights. It is asked for in every step."""
        return None

    def token_batches(self, batch: Any) -> list[Any]:
        self._check_preference_options()
        sides = _sides_of(batch)
        chosen, rejected = (int(count_documents(self.read_targets(side))) for side in sides)
        if chosen != rejected:
            raise ValueError(f"{_UNPAIRED}, but they hold {chosen} and {rejected}. Keep a pair in one microbatch.")
        for key in () if self.token_loss_weight else ("loss_weights", "token_scales"):
            if any(self.token_batch(side).get(key) is not None for side in sides):
                raise ValueError(f"`{key}` applies to the token loss alone. Remove it, or set token_loss_weight.")
        return sides

    def loss_counts(self, batch: Any) -> dict[str, Count]:
        chosen, rejected = self.token_batches(batch)
        tokens = super().loss_counts(chosen)
        super().loss_counts(rejected)  # for its checks
        pairs = scored_pairs(self.read_targets(chosen), self.read_targets(rejected)).sum()
        return dict.fromkeys((_TERM, *_REPORTED), pairs) | (tokens if self.token_loss_weight else {})

    def loss_terms(self, batch: Any) -> dict[str, LossTerm]:
        sides = _sides_of(batch)
        chosen, rejected = map(self.read_targets, sides)
        self.refuse_if(count_documents(chosen) != count_documents(rejected), f"{_UNPAIRED}.")
        passes, log_probs = zip(*(self.score_tokens(s, in_perplexity=not i) for i, s in enumerate(sides)), strict=True)
        first, second = self._reference_log_probs(sides)
        values = pair_values(
            log_probs[0] - first,
            chosen,
            log_probs[1] - second,
            rejected,
            kind=self.preference_loss,
            beta=self.beta,
            target_margin=self.target_margin,
        )
        loss, *reported = (part.sum().to(log_probs[0].dtype) for part in values)
        pairs = scored_pairs(chosen, rejected).sum()
        terms = {_TERM: LossTerm(loss, pairs)}
        terms |= {name: LossTerm(total.detach(), pairs, 0.0) for name, total in zip(_REPORTED, reported, strict=True)}
        if self.token_loss_weight:
            terms[_TOKEN_TERM] = passes[0].term(-log_probs[0], coefficient=self.token_loss_weight)
        for tokens, own in zip(passes, log_probs, strict=True):
            tokens.report_with(terms[_TERM], own)
        return terms

    def _padded_part(self, given: Any) -> PaddedPart:
        part, targets = super()._padded_part(given), self.read_targets(given)
        # Without shift, the mask is not read for documents, so new padding could start one.
        if targets.documents is not None and (targets.kept is None or targets.documents.any()):
            raise ValueError(
                "regroup=True moves a row of `chosen` together with the same row of `rejected`, so each row must hold "
                "one answer. Pad the pairs, without `position_ids`, or leave regroup off."
            )
        return part

    @torch.compiler.disable
    def _reference_log_probs(self, sides: list[Any]) -> list[Tensor | float]:
        if self.preference_loss == "simpo":
            return [0.0, 0.0]
        if (model := self.reference_model()) is None:
            with self.starting_weights.in_place():
                return [self.score_tokens(side)[1] for side in sides]
        reference = FrozenReference(model)
        if self._checked_reference != id(model):
            reference.check_vocabulary(self)
            self._checked_reference = id(model)
        return [reference.run(self.token_batch(s), beside=self).log_probs(self.read_targets(s).ids) for s in sides]

    def _compares_with_start(self) -> bool:
        return self.preference_loss != "simpo" and self.reference_model() is None

    def _check_preference_options(self) -> None:
        check_choice("preference_loss", self.preference_loss, PreferenceLoss)
        if not 0 < self.beta < math.inf:
            raise ValueError(f"beta must be finite and above 0, but is {self.beta}.")
        for name in ("target_margin", "token_loss_weight"):
            if not 0 <= getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be finite and not negative, but is {getattr(self, name)}.")
        if self.target_margin and self.preference_loss != "simpo":
            raise ValueError(f'target_margin is for preference_loss="simpo", not {self.preference_loss!r}.')
        if self.reduction != "token_mean" and not self.token_loss_weight:
            raise ValueError("reduction applies to the token loss alone. Leave it out, or set token_loss_weight.")


def _sides_of(batch: Any) -> list[Any]:
    if not isinstance(batch, Mapping) or not all(side in batch for side in _SIDES):
        found = f"has the keys {list(batch)}" if isinstance(batch, Mapping) else f"is a {type(batch).__name__}"
        raise ValueError(
            f"A batch of preferences maps `chosen` and `rejected` to a token batch each, but this one {found}. "
            "With TextDataModule, set pairs=True, and give it records with those two fields."
        )
    return [batch[side] for side in _SIDES]
