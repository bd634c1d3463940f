"""What ``score_rows`` returns: each row's bound with a gradient, for objectives that are built on it."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from lit_loss.functional.terms import LossTerm


class Scored(NamedTuple):
    """What the passes over one token batch have found."""

    by_token: Tensor  # [rows, length] of the batch as it was given
    term: Callable[[float | Tensor], LossTerm]
    report: Callable[[LossTerm, bool], None]


class RowBounds:
    """An estimate of the ELBO of each row of a token batch, in nats, with a gradient.

    Attributes:
        by_row: ``[rows]``: each row's ELBO, which for a packed row is the sum of its documents'.
        by_token: ``[rows, length]``: each target's share of it, and 0 elsewhere. A document's sum is its ELBO. The
            tokens that a canvas adds are put down to the answer's last token.
    """

    by_row: Tensor
    by_token: Tensor

    def __init__(self, score: Callable[[nn.Module | None], Scored], model: nn.Module | None = None) -> None:
        self._score, self._scored = score, score(model)
        self.by_token = self._scored.by_token
        self.by_row = self.by_token.sum(1)

    def again(self, model: nn.Module | None = None) -> "RowBounds":
        """Score the same rows under the same masks, so that most of the noise cancels in a difference.

        Args:
            model: A frozen module with ``MaskedDiffusionMixin``, which is run without gradients or dropout. By
                default the module itself, such as inside ``StartingWeights.in_place``.
        """
        return RowBounds(self._score, model)

    def term(self, *, coefficient: float | Tensor = 1.0) -> LossTerm:
        """The usual loss of these passes, under the module's ``reduction``. Its count is that of ``tokens``.

        Args:
            coefficient: The term's weight in the objective.
        """
        return self._scored.term(coefficient)

    def report_with(self, term: LossTerm, *, in_perplexity: bool = True) -> None:
        """Count the targets in ``tokens_seen`` and in the perplexity, if ``term`` goes into the loss.

        Args:
            term: A term that was made from them.
            in_perplexity: With False, they count in ``tokens_seen`` alone.
        """
        self._scored.report(term, in_perplexity)
