"""What the network gave for a microbatch, and how chosen positions of it become losses."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from lit_loss.functional.cross_entropy import in_real_columns, real_columns, token_cross_entropy
from lit_loss.functional.linear import Kernel
from lit_loss.functional.softmax import Softmax
from lit_loss.parallel.head import score_by_head
from lit_loss.parallel.sequence import SequenceSlice


class Scores(NamedTuple):
    losses: Tensor  # [n], or their weighted sum
    nll: Tensor  # [n]
    vocab_size: int


@dataclass(frozen=True, eq=False)
class Outputs:
    """``[rows, width, columns]`` logits or, with a ``head``, ``[rows, width, H]`` hidden states."""

    values: Tensor
    softmax: Softmax
    head: nn.Module | None
    kernel: Kernel | None
    part: SequenceSlice | None  # of the rows, if this rank does not have them whole

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the positions which all slices cover together."""
        shape = tuple(self.values.shape[:-1])
        return shape if self.part is None or shape[1:] != (self.part.width,) else (shape[0], self.part.length)

    def check_shape(self, of_labels: tuple[int, ...]) -> None:
        if self.shape != tuple(of_labels):
            kind, last = ("logits", "vocabulary") if self.head is None else ("hidden states", "features")
            raise ValueError(
                f"The {kind} have shape {tuple(self.values.shape)} but the labels have shape {tuple(of_labels)}"
                f"{'' if self.part is None else f', in slices of {self.part.width}'}. "
                f"There must be one row of {kind} per label, with the {last} last."
            )

    def at(self, rows: Tensor, columns: Tensor) -> Tensor:
        """The flat index of these positions of the whole rows, which lie in this rank's slice."""
        return rows * self.values.shape[1] + columns - (0 if self.part is None else self.part.start)

    def score(self, index: Tensor | None, targets: Tensor, weights: Tensor | None = None) -> Scores:
        """Score the positions of an ``[n]`` flat index, or all of them. With ``[n]`` weights, the losses are summed.

        A target outside the vocabulary would abort a CUDA kernel. It is made harmless, for the caller to refuse.
        """
        values, softmax = self.values.flatten(0, -2), self.softmax
        values = values if index is None else values.index_select(0, index)
        if self.head is not None:
            return Scores(*score_by_head(self.head, values, targets, softmax, weights, self.kernel))
        size = softmax.size(values.shape[1])
        if softmax.shard is not None:
            losses, nll = softmax.score(values, targets)
        else:
            logits = real_columns(values, size, without=softmax.without)
            ids = in_real_columns(targets, logits.shape[1], without=softmax.without)
            losses, nll = token_cross_entropy(
                logits, ids, label_smoothing=softmax.label_smoothing, z_loss=softmax.z_loss
            )
        return Scores(losses if weights is None else (losses * weights.to(losses.dtype)).sum(), nll, size)

    def over_slices(self, values: Tensor) -> Tensor:
        """The sum over the ranks that share the rows."""
        return values if self.part is None else self.part.sum(values)

    def zero(self) -> Tensor:
        """A loss of nothing, for which the head is run too, since the other ranks gather its weight."""
        if self.head is None or self.values.ndim != 3:
            return self.values.flatten()[:0].sum()
        nothing = self.values.new_zeros(0).long()
        return replace(self, softmax=Softmax(), kernel=None).score(nothing, nothing, nothing).losses


def logits_in(output: Any) -> Any:
    """What a network returned, or the ``logits`` in it."""
    return output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
