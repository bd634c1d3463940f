"""The mixin for DPO, IPO and SimPO. It asks nothing of the other mixins that a user's own objective could not."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from lit_loss.functional.options import check_choice, check_whole_number
from lit_loss.functional.preferences import PairValues, PreferenceLoss, count_documents, pair_values, scored_pairs
from lit_loss.functional.terms import Count, LossTerm
from lit_loss.mixins.diffusion import MaskedDiffusionMixin
from lit_loss.mixins.grpo import DiffusionGRPOMixin
from lit_loss.mixins.normalized import NormalizedLossMixin
from lit_loss.mixins.preference.answers import DiffusionScores, TokenScores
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
        train_draws: Over diffusion, the number of masks from which training estimates an answer's ELBO. Each takes a
            forward pass and keeps its activations.
    """

    preference_loss: PreferenceLoss = "dpo"
    beta: float = 0.1
    target_margin: float = 0.0
    token_loss_weight: float = 0.0
    train_draws: int = 1


class PreferenceMixin(PreferenceOptions):
    """DPO, IPO or SimPO, as a mean over the window's pairs. List it before ``TokenLossMixin``.

    Before ``MaskedDiffusionMixin`` instead, an answer's score is an estimate of its ELBO, under the same masks for the
    model and the reference. With DPO, that is VRPO.

    A batch is ``{"chosen": ..., "rejected": ...}``, each a padded or packed batch of ``TokenLossMixin``, with their
    documents in the same order. A pair counts if both of its sides have a scored token.

    Args:
        **kwargs: The options of ``PreferenceOptions`` and of the mixin that follows.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kinds = type(self).__mro__
        following = kinds[kinds.index(PreferenceMixin) :]
        if not {TokenLossMixin, MaskedDiffusionMixin}.intersection(following) or DiffusionGRPOMixin in kinds:
            raise TypeError(
                f"PreferenceMixin scores answers with TokenLossMixin or MaskedDiffusionMixin. List one of them after "
                f"it: class {type(self).__name__}(PreferenceMixin, TokenLossMixin, LightningModule)."
            )
        if TokenLossMixin in following and type(self).token_terms is not TokenLossMixin.token_terms:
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
        scores = [self._scores_of(side, part) for part, side in enumerate(sides)]
        first, second = self._reference_scores(scores)
        values = pair_values(
            scores[0].by_token - first,
            chosen,
            scores[1].by_token - second,
            rejected,
            kind=self.preference_loss,
            beta=self.beta,
            target_margin=self.target_margin,
        )
        loss, *reported = (part.sum().to(scores[0].by_token.dtype) for part in values)
        pairs = scored_pairs(chosen, rejected).sum()
        terms = {_TERM: LossTerm(loss, pairs)}
        terms |= {name: LossTerm(total.detach(), pairs, 0.0) for name, total in zip(_REPORTED, reported, strict=True)}
        if self.token_loss_weight:
            terms[_TOKEN_TERM] = scores[0].term(self.token_loss_weight)
        for side in scores:
            side.report_with(terms[_TERM])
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

    def _scores_of(self, side: Any, part: int) -> TokenScores | DiffusionScores:
        if isinstance(self, MaskedDiffusionMixin):
            return DiffusionScores(self, side, part=part, draws=self.train_draws, in_perplexity=not part)
        return TokenScores(self, side, in_perplexity=not part)

    @torch.compiler.disable
    def _reference_scores(self, scores: list[TokenScores | DiffusionScores]) -> list[Tensor | float]:
        if self.preference_loss == "simpo":
            return [0.0, 0.0]
        model = self.reference_model()
        if model is not None and self._checked_reference != id(model):
            FrozenReference(model).check_vocabulary(self)
            self._checked_reference = id(model)
        with self.starting_weights.in_place() if model is None else nullcontext():
            return [side.of_reference(model) for side in scores]

    def _reference_to_probe(self) -> nn.Module | None:
        return None if self.preference_loss == "simpo" else self.reference_model()

    def _compares_with_start(self) -> bool:
        return self.preference_loss != "simpo" and self.reference_model() is None

    def _check_preference_options(self) -> None:
        check_choice("preference_loss", self.preference_loss, PreferenceLoss)
        if not 0 < self.beta < math.inf:
            raise ValueError(f"beta must be finite and above 0, but is {self.beta}.")
        for name in ("target_margin", "token_loss_weight"):
            if not 0 <= getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be finite and not negative, but is {getattr(self, name)}.")
        check_whole_number("train_draws", self.train_draws, 1)
        if self.train_draws != 1 and not isinstance(self, MaskedDiffusionMixin):
            raise ValueError("train_draws is for MaskedDiffusionMixin. TokenLossMixin's scores are exact in one pass.")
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
