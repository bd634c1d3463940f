"""Each rank reads all the data, and takes its share of the rows. So all must read the same, on one node or on many.

That they also deal the rows out alike is checked by the window, since a seed may still change after ``setup``.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerStatus

from lit_loss.data.corpus import RowSet
from lit_loss.loops.nodes import ranks_of, require_alike

T = TypeVar("T")


def is_on_all_ranks(trainer: Trainer, stage: str) -> bool:
    """Whether several ranks set this stage up together. A callback may set up another stage on one rank alone."""
    is_running = trainer.state.status == TrainerStatus.RUNNING and trainer.state.fn == stage
    return is_running and trainer.world_size > 1 and dist.is_available() and dist.is_initialized()


def on_every_rank(trainer: Trainer, read: Callable[[], T]) -> T:
    """A file that is missing or broken on one rank raises on all."""
    return ranks_of(trainer).each("reading the data", read)


def compare_rows(trainer: Trainer, row_sets: Mapping[str, Sequence[RowSet]]) -> None:
    """Raise on every rank unless all have the same rows in each split."""

    def describe() -> dict[str, str]:
        return {split: _digest(sets) for split, sets in row_sets.items()}

    def explain(first: dict[str, str], own: dict[str, str]) -> str:
        split = next(split for split in own if own[split] != first.get(split))
        return (
            f"Rank {trainer.global_rank} on node {trainer.node_rank} has other {split} data than rank 0, so their "
            "shares would not add up to one set of rows. Give every rank all the data, with the same tokenizer and "
            "options. If you shuffle or split a dataset first, use one seed for that on all ranks."
        )

    require_alike(trainer, "comparing the data", describe, explain)


def _digest(row_sets: Sequence[RowSet]) -> str:
    digest = hashlib.sha256()
    for portion in (portion for row_set in row_sets for portion in row_set.portions):
        rows = portion.rows
        digest.update(rows.cache.digests.data)
        digest.update(repr((rows.tokens, rows.scored_tokens, [len(each) for each in portion.epoch])).encode())
    return digest.hexdigest()
