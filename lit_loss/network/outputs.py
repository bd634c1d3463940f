"""What the network gave for a microbatch, and how chosen positions of it become losses."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lit_loss.functional.cross_entropy import in_real_columns, real_columns, token_cross_entropy
from lit_loss.functional.divergence import Divergence, Teacher
from lit_loss.functional.floats import at_least_float32
from lit_loss.functional.linear import Kernel
from lit_loss.functional.softmax import Softmax, capped
from lit_loss.functional.targets import check_label_range
from lit_loss.parallel.head import marked_if_split, score_by_head, teacher_by_head
from lit_loss.parallel.sequence import SequenceSlice
from lit_loss.parallel.vocabulary import all_columns, local_columns
from lit_loss.window.step import Step

_CHANGED_IN_PLACE = (
    "The batch was changed in place after its targets were counted. Change what is scored in the collator, in "
    "`token_batch` or in `prepare_window`."
)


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
        """``(rows, length)`` of the whole rows, also where this rank has only a slice of them."""
        shape = tuple(self.values.shape[:-1])
        return shape if self.part is None or shape[1:] != (self.part.width,) else (shape[0], self.part.length)

    @property
    def is_sparse(self) -> bool:
        """Whether to pick out the scored positions. Whole logits are scored everywhere, so the host need not wait."""
        return self.head is not None or self.part is not None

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

    @torch.compiler.disable
    def locate(self, scored: Tensor, step: Step | None = None) -> tuple[Tensor, Tensor]:
        """``[n]`` each: the flat indices, in the whole rows and in these outputs, of this rank's scored positions.

        Finding n makes the host wait for the device, unless ``step.precomputed`` holds the number in each column.
        """
        start, length = 0 if self.part is None else self.part.start, scored.shape[1]
        own = slice(start, start + self.values.shape[1])
        scored = scored[:, own]
        if step is None or step.precomputed is None or len(step.precomputed) != length:
            rows, columns = scored.nonzero(as_tuple=True)
        else:
            count = int(step.precomputed[own].sum())
            step.raise_later_if(scored.sum() != count, _CHANGED_IN_PLACE)
            found = scored.flatten().to(torch.uint8).argsort(descending=True, stable=True)[:count]
            rows, columns = found // max(scored.shape[1], 1), found % max(scored.shape[1], 1)
        return rows * length + columns + start, self.at(rows, columns + start)

    def local_logits(self, index: Tensor) -> tuple[Tensor, Softmax]:
        """This rank's columns of the capped logits at an ``[n]`` flat index, and the softmax that goes with them."""
        softmax, values = self.softmax, self.values.flatten(0, 1).index_select(0, index)
        if self.head is None:
            return values, softmax
        logits, shard = local_columns(marked_if_split(self.head(values[None]), self.head), -1)
        logits = logits[0] if softmax.softcap is None else capped(at_least_float32(logits[0]), softmax.softcap)
        return logits, replace(softmax, softcap=None, shard=shard)

    def score(self, index: Tensor | None, targets: Tensor, weights: Tensor | None = None) -> Scores:
        """Score the positions of an ``[n]`` flat index, or all of them. With ``[n]`` weights, the losses are summed.

        A target outside the vocabulary would abort a CUDA kernel. It is made harmless, for the caller to refuse.
        """
        values, softmax = self.values.flatten(0, -2), self.softmax
        values = values if index is None else values.index_select(0, index)
        if self.head is not None:
            return Scores(*score_by_head(self.head, values, targets, softmax, weights, self.kernel))
        size = softmax.size(values.shape[1])
        if softmax.shard is not None or isinstance(softmax, Divergence):
            losses, nll = softmax.score(values, targets)
        else:
            logits = real_columns(values, size, without=softmax.without)
            ids = in_real_columns(targets, logits.shape[1], without=softmax.without)
            losses, nll = token_cross_entropy(
                logits, ids, label_smoothing=softmax.label_smoothing, z_loss=softmax.z_loss
            )
        return Scores(losses if weights is None else (losses * weights.to(losses.dtype)).sum(), nll, size)

    def as_teacher(self, index: Tensor, vocab_size: int | None) -> Teacher:
        """The logits at an ``[n]`` flat index, as what a student is compared with."""
        values = self.values.detach().flatten(0, 1).index_select(0, index)
        if self.head is None:
            return Teacher((), all_columns(values, self.softmax.shard), vocab_size, None)
        return teacher_by_head(self.head, values, vocab_size, self.softmax.softcap)

    def over_slices(self, values: Tensor) -> Tensor:
        """The sum over the ranks that share the rows."""
        return values if self.part is None else self.part.sum(values)

    def zero(self) -> Tensor:
        """A loss of 0. It still calls the head, because every rank must take part in gathering its weight."""
        if self.head is None or self.values.ndim != 3:
            return self.values.flatten()[:0].sum()
        nothing = self.values.new_zeros(0).long()
        return replace(self, softmax=Softmax(), kernel=None).score(nothing, nothing, nothing).losses


def logits_in(output: Any) -> Any:
    """What a network returned, or the ``logits`` in it."""
    return output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)


def check_labels(step: Step | None, lowest_and_highest: Tensor, vocab_size: int | None) -> None:
    """Refuse a label outside the vocabulary. A step does so when its window closes, so that the host need not wait."""
    if step is not None:
        step.check_later(check_labels, None, lowest_and_highest, vocab_size)
    elif not torch.compiler.is_compiling() and not lowest_and_highest.is_meta:
        lowest, highest = lowest_and_highest.tolist()
        check_label_range(lowest, highest, vocab_size)
