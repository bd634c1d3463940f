"""A vocabulary that is padded, and perhaps split over ranks."""

from typing import Protocol

from torch import Tensor

from lit_loss.functional.options import check_whole_number


class Shard(Protocol):
    """A part of the logits' ``columns``, from column ``start`` on. ``lit_loss.VocabShard`` is one."""

    columns: int
    start: int
    width: int

    def _group_name(self) -> str | None:
        """What tells the ranks that hold the parts from any other such group."""

    def _all_sum_(self, values: Tensor) -> Tensor:
        """Replace the values by their sum over all parts."""

    def _all_max_(self, values: Tensor) -> Tensor:
        """Replace the values by their maximum over all parts."""


def padded_vocab_size(vocab_size: int, *, shards: int = 1, multiple: int = 64) -> int:
    """Round a vocabulary's size up, so that each of ``shards`` ranks gets a whole ``multiple`` of columns.

    Matrix products are fastest on such sizes. Give the true ``vocab_size`` to the loss, which leaves the rest out.

    Args:
        vocab_size: The number of token ids.
        shards: The number of ranks that the output layer's columns are split over.
        multiple: Each rank's number of columns is a multiple of this.

    >>> padded_vocab_size(50257), padded_vocab_size(50257, shards=8)
    (50304, 50688)
    """
    for name, value in (("vocab_size", vocab_size), ("shards", shards), ("multiple", multiple)):
        check_whole_number(name, value, 1)
    return vocab_size + -vocab_size % (shards * multiple)


def real_size(width: int, vocab_size: int | None, shard: Shard | None = None) -> int:
    """The number of token ids, where this rank has ``width`` columns of logits."""
    if shard is not None and shard.width != width:
        raise ValueError(f"This rank's part of {shard.columns} columns is {shard.width}, but it has {width}.")
    columns = width if shard is None else shard.columns
    if vocab_size is not None and vocab_size > columns:
        raise ValueError(
            f"vocab_size is {vocab_size}, but the logits have only {columns} columns. It is the number of ids that are "
            "predicted, so give the size of another vocabulary another name."
        )
    return columns if vocab_size is None else vocab_size
