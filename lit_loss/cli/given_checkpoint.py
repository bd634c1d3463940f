"""The checkpoint of ``fit``, ``validate`` or ``test``: what it says of its classes, and how the Trainer loads it."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch.strategies import Strategy

from lit_loss.cli.checkpoint_files import SECTIONS, read_outline, reading, saved_arguments
from lit_loss.cli.errors import saving
from lit_loss.data.files.limits import one_line
from lit_loss.patches import Patches
from lit_loss.strategies.fsdp.checkpoints import is_sharded_folder

_OF_THE_RUN_ITSELF = ("last", "hpc")


class GivenCheckpoint:
    """``path`` is the value of ``--ckpt_path``, which may also be None, a URL or a word such as "last"."""

    def __init__(self, path: Any, subcommand: str, *, is_trusted: bool) -> None:
        self.path, self.is_file = path, path is not None and os.path.isfile(path)
        is_resuming = subcommand == "fit" and path in _OF_THE_RUN_ITSELF and not os.path.exists(path)
        # Without a path, Lightning loads only the checkpoint that a requeued job has saved for itself.
        self.is_trusted = is_trusted or is_resuming or path is None
        # None leaves it to Lightning's own `--weights_only`.
        self.weights_only = False if is_trusted else None if self.is_trusted else True
        has_outline = self.is_file or (path is not None and is_sharded_folder(path))
        outline = read_outline(path, is_trusted=is_trusted) if has_outline else {}
        self.arguments = {section: saved_arguments(path, outline, section) for section in SECTIONS}
        self.has_only_weights = has_outline and "lr_schedulers" not in outline

    def guard(self, strategy: Strategy, patches: Patches) -> None:
        """Make the strategy read it as data, and name the path when a load or a save fails."""
        patches.wrap(strategy, "load_checkpoint", self._load)
        patches.wrap(strategy, "load_model_state_dict", partial(_load_weights, self.path))
        patches.wrap(strategy, "save_checkpoint", _save)

    def _load(self, load: Callable[..., Any], checkpoint_path: Any, weights_only: bool | None = None) -> Any:
        with reading(checkpoint_path, is_trusted=self.is_trusted):
            # Lightning does not pass it on to a strategy that loads after its setup, as FSDP2 does.
            return load(checkpoint_path, self.weights_only if weights_only is None else weights_only)


def _load_weights(path: Any, load: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    try:
        load(*args, **kwargs)
    except RuntimeError as error:
        raise ValueError(f"{path or 'The checkpoint'} does not fit this model. {one_line(error)}.") from error


def _save(save: Callable[..., None], checkpoint: dict[str, Any], filepath: Any, *args: Any, **kwargs: Any) -> None:
    with saving(filepath):
        save(checkpoint, filepath, *args, **kwargs)
