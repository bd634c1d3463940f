"""In a checkpoint that is a folder of shards, each rank's part of the position is a file that the rank writes.

Otherwise the first rank would write the parts of all, and under ZeRO-3 every rank would.
"""

from pathlib import Path
from typing import Any

import torch

from lit_loss.window.numbers import Maxima, Message
from lit_loss.window.ranks import Ranks

FILE_COUNT = "rank_files"  # in a stored position, whose "ranks" is then None
_FOLDER = "lit_loss"


def write_rank_files(checkpoint: dict[str, Any], folder: Any, ranks: Ranks) -> dict[str, Any]:
    """Write this rank's share of the parts, and return the checkpoint without any."""
    position = _position_in(checkpoint)
    if ranks.is_alone or not position.get("ranks"):
        return checkpoint

    def write() -> None:
        for index in _own_share(len(position["ranks"]), ranks) if ranks.is_first_replica else ():
            _file(folder, index).parent.mkdir(parents=True, exist_ok=True)
            torch.save(position["ranks"][index], _file(folder, index))

    ranks.each("saving the ranks' positions", write)
    loops, fit_loop = checkpoint["loops"], checkpoint["loops"]["fit_loop"]
    entry = fit_loop["lit_loss"] | {"position": position | {"ranks": None, FILE_COUNT: len(position["ranks"])}}
    return checkpoint | {"loops": loops | {"fit_loop": fit_loop | {"lit_loss": entry}}}


def read_rank_files(
    checkpoint: dict[str, Any], folder: Any, ranks: Ranks, *, weights_only: bool | None, saves_shards: bool = True
) -> None:
    """Put the parts back, if all are there. In the same layout each rank reads its own, so nodes need share no disk.

    Of the other ranks' parts it gets only what it may need to find its place, since rollouts and random states are
    large. Without ``saves_shards`` it gets them whole, since the first rank may have to write them all again.
    """
    position = _position_in(checkpoint)
    if FILE_COUNT not in position:
        return
    own: dict[int, dict[str, Any]] = {}

    def read() -> Message:
        files = {index: _file(folder, index) for index in _own_share(position[FILE_COUNT], ranks)}
        own.update({index: _load(file, weights_only) for index, file in files.items() if file.is_file()})
        return {"files": Maxima(is_any_missing=(len(own) < len(files),))}

    def for_others() -> dict[int, dict[str, Any]]:
        return {index: _for_other_ranks(part, index) if saves_shards else part for index, part in own.items()}

    if ranks.reduce("reading the ranks' positions", read, of_all_replicas=("files",))["files"]["is_any_missing"][0]:
        return
    shares = ranks.gather("sharing the ranks' positions", for_others)
    parts = {index: part for share in shares for index, part in share.items()} | own
    position["ranks"] = [parts[index] for index in range(position.pop(FILE_COUNT))]


def _load(file: Path, weights_only: bool | None) -> dict[str, Any]:
    try:
        return torch.load(file, map_location="cpu", weights_only=weights_only)
    except Exception as error:  # what a damaged file raises depends on where it is damaged
        if "GLOBAL" in str(error):  # the file is whole, and torch names the class that `weights_only` refuses
            raise
        raise ValueError(
            f"{file} cannot be read ({type(error).__name__}). Restore it, or delete it to resume without the ranks' "
            "loader and random states."
        ) from error


def _for_other_ranks(part: dict[str, Any], index: int) -> dict[str, Any]:
    """The fields of a `RankPosition` that another rank reads. The first rank's order stands for that of all."""
    names = ["loader_states", "has_dropped", *(["order_digests", "random_at_start"] if index == 0 else [])]
    return {name: part[name] for name in names}


def _position_in(checkpoint: dict[str, Any]) -> dict[str, Any]:
    return checkpoint.get("loops", {}).get("fit_loop", {}).get("lit_loss", {}).get("position") or {}


def _own_share(count: int, ranks: Ranks) -> range:
    return range(ranks.rank, count, ranks.size)


def _file(folder: Any, index: int) -> Path:
    return Path(folder, _FOLDER, f"rank_{index}.pt")
