"""Which checkpoint a requeued job resumes from."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities.rank_zero import rank_zero_warn

from lit_loss.loops.run import Run

_WHOLE = re.compile(r"hpc_ckpt_(\d+)\.ckpt")


def restore_whole_checkpoint(
    run: Run, original: Callable[..., None], path: Any = None, *args: Any, **kwargs: Any
) -> None:
    """Lightning goes by the highest number in any name like ``hpc_ckpt_2``, even that of a save that broke off."""
    given = Path(str(path))
    is_missing = _WHOLE.fullmatch(given.name) and given.parent.is_dir() and not given.exists()
    if is_missing and path == run.trainer._checkpoint_connector._hpc_resume_path:
        whole = {int(match[1]): file for file in given.parent.iterdir() if (match := _WHOLE.fullmatch(file.name))}
        path = str(whole[max(whole)]) if whole else None
        rank_zero_warn(f"The last save in {given.parent} broke off, so the run starts from {path or 'the beginning'}.")
    original(path, *args, **kwargs)
