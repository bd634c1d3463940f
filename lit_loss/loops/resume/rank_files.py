"""In a checkpoint that is a folder of shards, each rank's part of the position is a file that the rank writes.

Otherwise the first rank would write the parts of all, and under ZeRO-3 every rank would.
"""

from pathlib import Path
from typing import Any

import torch

from lit_loss.window.ranks import Ranks

FILE_COUNT = "rank_files"  # in a stored position, whose "ranks" is then None
_FOLDER = "lit_loss"


def write_rank_files(checkpoint: dict[str, Any], folder: Any, ranks: Ranks) -> dict[str, Any]:
    """Write this rank's share of the parts, and return the checkpoint without any."""
    position = _position_in(checkpoint)
    if ranks.is_alone or not position.get("ranks"):
        return checkpoint

    def write() -> None:
        for index in _own_share(len(position["ranks"]), ranks):
            _file(folder, index).parent.mkdir(parents=True, exist_ok=True)
            torch.save(position["ranks"][index], _file(folder, index))

    ranks.each("saving the ranks' positions", write)
    loops, fit_loop = checkpoint["loops"], checkpoint["loops"]["fit_loop"]
    entry = fit_loop["lit_loss"] | {"position": position | {"ranks": None, FILE_COUNT: len(position["ranks"])}}
    return checkpoint | {"loops": loops | {"fit_loop": fit_loop | {"lit_loss": entry}}}


def read_rank_files(checkpoint: dict[str, Any], folder: Any, ranks: Ranks, *, weights_only: bool | None) -> None:
    """Put the parts back, if all are there. In the same layout each rank reads its own, so nodes need share no disk."""
    position = _position_in(checkpoint)
    if FILE_COUNT not in position:
        return

    def read() -> dict[int, Any]:
        files = {index: _file(folder, index) for index in _own_share(position[FILE_COUNT], ranks)}
        return {
            index: torch.load(file, map_location="cpu", weights_only=weights_only)
            for index, file in files.items()
            if file.is_file()
        }

    parts = {index: part for own in ranks.gather("reading the ranks' positions", read) for index, part in own.items()}
    if len(parts) == position[FILE_COUNT]:
        position["ranks"] = [parts[index] for index in range(position.pop(FILE_COUNT))]


def _position_in(checkpoint: dict[str, Any]) -> dict[str, Any]:
    return checkpoint.get("loops", {}).get("fit_loop", {}).get("lit_loss", {}).get("position") or {}


def _own_share(count: int, ranks: Ranks) -> range:
    return range(ranks.rank, count if ranks.is_first_replica else 0, ranks.size)


def _file(folder: Any, index: int) -> Path:
    return Path(folder, _FOLDER, f"rank_{index}.pt")
