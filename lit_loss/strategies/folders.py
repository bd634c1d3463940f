"""Saving a checkpoint that is a folder whole or not at all."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities.rank_zero import rank_zero_warn

from lit_loss.loops.nodes import SHARE_THE_FOLDER, has_index


def save_whole(strategy: Any, path: Any, save: Callable[[Path], None]) -> None:
    """Engines overwrite a folder file by file, so a kill would leave weights and optimizer of different updates."""
    final = Path(strategy.broadcast(str(path)))
    partial, claimed, old = (Path(f"{final}.{end}") for end in ("partial", f"partial{strategy.node_rank}", "replaced"))
    if strategy.local_rank == 0:
        shutil.rmtree(partial, ignore_errors=True)
    strategy.barrier()
    save(partial)
    strategy.barrier()
    if strategy.local_rank == 0:
        shutil.rmtree(claimed, ignore_errors=True)
        with suppress(FileNotFoundError):  # where nodes share the folder, another has been first
            partial.rename(claimed)
            _remove(old)
            if final.exists():
                final.rename(old)
            claimed.rename(final)
            _remove(old)
    strategy.barrier()
    if strategy.num_nodes > 1 and not strategy.reduce_boolean_decision(has_index(final)):
        rank_zero_warn(f"Each node has only its own shards of {final}, so it cannot be loaded. {SHARE_THE_FOLDER}")


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    if path.is_file():
        path.unlink()
