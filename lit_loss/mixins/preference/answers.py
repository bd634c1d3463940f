"""How the answers of one side are scored, by next-token prediction or by diffusion.

In both classes ``by_token`` is ``[rows, length]``, and sums to each answer's score. ``of_reference`` gives the same for
a frozen model or, with None, for the module as it is then.
"""

from typing import Any

from torch import Tensor, nn

from lit_loss.functional.terms import LossTerm
from lit_loss.mixins.diffusion import MaskedDiffusionMixin
from lit_loss.mixins.token import TokenLossMixin
from lit_loss.network.reference import FrozenReference


class TokenScores:
    """One side's log-probabilities."""

    def __init__(self, module: TokenLossMixin, side: Any, *, in_perplexity: bool) -> None:
        self._module, self._side = module, side
        self._pass, self.by_token = module.score_tokens(side, in_perplexity=in_perplexity)

    def of_reference(self, model: nn.Module | None) -> Tensor:
        module, side = self._module, self._side
        if model is None:
            return module.score_tokens(side)[1]
        output = FrozenReference(model).run(module.token_batch(side), beside=module)
        return output.log_probs(module.read_targets(side).ids)

    def term(self, coefficient: float) -> LossTerm:
        return self._pass.term(-self.by_token, coefficient=coefficient)

    def report_with(self, term: LossTerm) -> None:
        self._pass.report_with(term, self.by_token)


class DiffusionScores:
    """One side's ELBO, in place of its log-probability. That is VRPO, as in LLaDA 1.5."""

    def __init__(self, module: MaskedDiffusionMixin, side: Any, *, part: int, draws: int, in_perplexity: bool) -> None:
        self._bounds, self._in_perplexity = module.score_rows(side, draws=draws, part=part), in_perplexity
        self.by_token = self._bounds.by_token

    def of_reference(self, model: nn.Module | None) -> Tensor:
        return self._bounds.again(model).by_token

    def term(self, coefficient: float) -> LossTerm:
        return self._bounds.term(coefficient=coefficient)

    def report_with(self, term: LossTerm) -> None:
        self._bounds.report_with(term, in_perplexity=self._in_perplexity)
