"""Nodes may have disks of their own, so one path can name different things on them, or nothing on some.

Ranks that started from different checkpoints or data would train on without an error, or wait for each other for ever.
"""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from lightning.pytorch import Trainer

from lit_loss.loops.coming_checkpoint import coming_checkpoint
from lit_loss.window.ranks import Processes, Ranks

T = TypeVar("T")

_INDEX_FILES = (".metadata", "meta.pt", "latest")  # of FSDP2's folders and of DeepSpeed's. The first rank writes them.
_TAIL_BYTES = 2**22  # a checkpoint is a zip file, which ends with a checksum of each of its entries

SHARE_THE_FOLDER = "Save to a file system that all nodes share, or merge the nodes' folders into one on every node."


def ranks_of(trainer: Trainer) -> Ranks:
    return Ranks(cast(Processes, trainer.strategy))


def require_alike(trainer: Trainer, purpose: str, describe: Callable[[], T], explain: Callable[[T, T], str]) -> None:
    """Raise on every rank if ``describe`` raises on any, or gives another result than on the first.

    ``explain`` makes the message of the first rank's result and the one that differs.
    """
    ranks = ranks_of(trainer)
    own = ranks.each(purpose, describe)
    first = trainer.strategy.broadcast(own)

    def compare() -> None:
        if own != first:
            raise ValueError(explain(first, own))

    ranks.each(purpose, compare)


def compare_checkpoints(trainer: Trainer, connect_ranks: Callable[[], None]) -> None:
    """Once the ranks can reach each other, and before any of them reads the checkpoint."""
    connect_ranks()
    path, node = coming_checkpoint(trainer), trainer.node_rank

    def explain(first: tuple[str, str], own: tuple[str, str]) -> str:
        found = f"Node 0 has {first[0]}, but node {node} has {'another' if own[0] == first[0] else own[0]}"
        advice = "Copy one checkpoint to the same path on every node, or use a file system that they share."
        where = "" if path is None else f" at {path}"
        return f"{found}{where}. {SHARE_THE_FOLDER if 'folder' in first[0] + own[0] else advice}"

    require_alike(trainer, "comparing checkpoints", lambda: _described(path), explain)


def compare_steps(trainer: Trainer, finish_resuming: Callable[[], None]) -> None:
    """DeepSpeed's index is the same in every checkpoint, so an outdated copy shows only when it has been loaded."""
    finish_resuming()

    def explain(first: int, own: int) -> str:
        return (
            f"Node 0 resumes at update {first}, but node {trainer.node_rank} at update {own}, so its copy of the "
            f"checkpoint is another. {SHARE_THE_FOLDER}"
        )

    require_alike(trainer, "comparing steps", lambda: trainer.global_step, explain)


def has_index(folder: Any) -> bool:
    return any(Path(folder, name).is_file() for name in _INDEX_FILES)


def _described(path: Any) -> tuple[str, str]:
    """In words, and by a digest that is quick to take."""
    if path is None:
        return "no checkpoint to resume from", ""
    if os.path.isfile(path):
        return "a checkpoint", _digest(Path(path))
    if not os.path.isdir(path):
        return ("a checkpoint", str(path)) if "://" in str(path) else ("no such file", "")
    if not has_index(path):
        return "a part of a checkpoint's folder", ""
    return "a checkpoint's folder", "".join(_digest(Path(path, name)) for name in _INDEX_FILES)


def _digest(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        file.seek(max((size := path.stat().st_size) - _TAIL_BYTES, 0))
        return f"{size} {hashlib.sha256(file.read()).hexdigest()}"
