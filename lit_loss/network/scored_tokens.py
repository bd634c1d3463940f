"""What ``TokenLossMixin.score_tokens`` gives to an objective that builds on it."""

from collections.abc import Callable

from torch import Tensor

from lit_loss.functional.reductions import Reduction, group_totals, reduction_count, reduction_factors
from lit_loss.functional.targets import Targets
from lit_loss.functional.terms import LossTerm


class ScoredTokens:
    """The log-probabilities of a token batch's targets, from one forward pass.

    Attributes:
        log_probs: ``[rows, length]``, each at the position that predicts the target, and 0 where nothing is scored.
        targets: What ``read_targets`` gives for the batch.
    """

    log_probs: Tensor
    targets: Targets

    def __init__(
        self,
        log_probs: Tensor,
        targets: Targets,
        reduction: tuple[Reduction, int | None],
        report: Callable[[LossTerm, Tensor, Tensor | None], None],
    ) -> None:
        self.log_probs, self.targets = log_probs, targets
        self._reduction, self._report = reduction, report

    def term(self, coefficient: float | Tensor = 1.0) -> LossTerm:
        """The cross-entropy under the module's ``reduction``, whose count ``TokenLossMixin.loss_counts`` gives.

        Args:
            coefficient: The term's weight in the objective.
        """
        reduction, targets = self._reduction[0], self.targets
        losses = -self.log_probs * reduction_factors(targets, reduction).to(self.log_probs.dtype)
        total = group_totals(losses, targets) if reduction == "group_mean" else losses.sum()
        return LossTerm(total, reduction_count(targets, *self._reduction), coefficient)

    def report_with(self, term: LossTerm, *, in_perplexity: bool = True) -> None:
        """Count these tokens in ``tokens_seen`` and in the perplexity, if ``term`` goes into the loss.

        Args:
            term: A term that was made from them.
            in_perplexity: With False, they count in ``tokens_seen`` alone.
        """
        self._report(term, self.targets.scored.sum(), -self.log_probs.detach().sum() if in_perplexity else None)
