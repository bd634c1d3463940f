"""What ``TokenLossMixin.token_terms`` is given: one checked forward pass, and the module's reduction."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from lit_loss.functional.reductions import Reduction, group_totals, reduction_count, reduction_factors
from lit_loss.functional.targets import Targets
from lit_loss.functional.terms import LossTerm
from lit_loss.network.scores import NetworkOutput


class TokenPass:
    """One forward pass of a module with ``TokenLossMixin``, for making other losses of the same targets.

    Attributes:
        batch: The microbatch as a mapping, as ``token_batch`` gave it.
        output: What ``run_network`` would give.
    """

    batch: Mapping[str, Any]
    output: NetworkOutput

    def __init__(
        self,
        batch: Mapping[str, Any],
        output: NetworkOutput,
        targets: Targets,
        reduction: tuple[Reduction, int | None],
        report: Callable[[LossTerm, Tensor, Tensor | None], None],
        usual_terms: Callable[[], dict[str, LossTerm]],
    ) -> None:
        self.batch, self.output, self._targets = batch, output, targets
        self._reduction, self._report, self._usual_terms = reduction, report, usual_terms

    @property
    def targets(self) -> Tensor:
        """``[rows, length]`` ids, each at the position that predicts it, with -100 where nothing is scored."""
        return self._targets.ids

    @property
    def token_weights(self) -> Tensor | None:
        """``[rows, length]`` factors with which losses may be summed for :meth:`term`. None under ``group_mean``."""
        reduction = self._reduction[0]
        return None if reduction == "group_mean" else reduction_factors(self._targets, reduction)

    def cross_entropy_terms(self) -> dict[str, LossTerm]:
        """The terms that ``TokenLossMixin`` makes by default, with their targets reported."""
        return self._usual_terms()

    def term(self, losses: Tensor, *, coefficient: float | Tensor = 1.0) -> LossTerm:
        """A term under the module's ``reduction`` and the batch's weights. Its count is that of ``tokens``.

        Args:
            losses: Each position's loss as ``[rows, length]``, or their sum under :attr:`token_weights`.
            coefficient: The term's weight in the objective.
        """
        targets, reduction = self._targets, self._reduction[0]
        if losses.ndim:
            losses = losses * reduction_factors(targets, reduction).to(losses.dtype)
            losses = group_totals(losses, targets) if reduction == "group_mean" else losses.sum()
        return LossTerm(losses, reduction_count(targets, *self._reduction), coefficient)

    def report_with(self, term: LossTerm, log_probs: Tensor) -> None:
        """Count the targets in ``tokens_seen`` and in the perplexity, if ``term`` goes into the loss.

        Args:
            term: A term that was made from them.
            log_probs: Each target's log-probability as ``[rows, length]``, and 0 where nothing is scored.
        """
        self._report(term, self._targets.scored.sum(), -log_probs.detach().sum())
