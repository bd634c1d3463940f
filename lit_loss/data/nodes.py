"""Each node reads its own copy of the data, and takes its share of the rows. So the copies must be the same."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from lightning.pytorch import Trainer

from lit_loss.data.corpus import RowSet
from lit_loss.loops.nodes import is_running_on_nodes, ranks_of, require_alike

T = TypeVar("T")


def on_every_node(trainer: Trainer | None, read: Callable[[], T]) -> T:
    """A file that is missing or broken on one node raises on all."""
    if trainer is None or not is_running_on_nodes(trainer):
        return read()
    return ranks_of(trainer).each("reading the data", read)


def compare_rows(trainer: Trainer | None, row_sets: Mapping[str, Sequence[RowSet]], seed: int) -> None:
    """Raise on every rank unless all have the same rows in each split, and will shuffle them alike."""
    if trainer is None or not is_running_on_nodes(trainer):
        return
    node = trainer.node_rank

    def describe() -> dict[str, object]:
        return {split: _digest(sets) for split, sets in row_sets.items()} | {"seed": "train" in row_sets and seed}

    def explain(first: dict[str, object], own: dict[str, object]) -> str:
        if (name := next(name for name in own if own[name] != first.get(name))) == "seed":
            return (
                f"The first rank shuffles the data with seed {first[name]}, but one on node {node} with {seed}, so "
                "some rows would be trained on twice and others never. Give the DataModule the same `seed` everywhere."
            )
        return (
            f"Node {node} has other {name} data than node 0, so their shares would not add up to one set of rows. "
            "Give every node the same files, the same tokenizer and the same data options."
        )

    require_alike(trainer, "comparing the data", describe, explain)


def _digest(row_sets: Sequence[RowSet]) -> str:
    digest = hashlib.sha256()
    for portion in (portion for row_set in row_sets for portion in row_set.portions):
        rows = portion.rows
        digest.update(rows.cache.digests.data)
        digest.update(repr((rows.tokens, rows.scored_tokens, [len(each) for each in portion.epoch])).encode())
    return digest.hexdigest()
