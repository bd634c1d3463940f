"""Reading a checkpoint's files as plain values and tensors, unless the user trusts it."""

import os
import pickle
import re
import sys
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.utilities.deepspeed import ds_checkpoint_dir

from lit_loss.cli.errors import first_failure
from lit_loss.cli.named_code import TRUST_FLAG
from lit_loss.data.extras import import_extra
from lit_loss.data.files.limits import one_line
from lit_loss.strategies.deepspeed.checkpoints import pickled_classes
from lit_loss.strategies.fsdp.checkpoints import META_FILE, check_metadata, is_sharded_folder, read_folder

SECTIONS: dict[str, Any] = {"model": LightningModule, "data": LightningDataModule}


@contextmanager
def reading(path: Any, *, is_trusted: bool) -> Iterator[None]:
    """Any failure inside becomes one line, and ``torch.load`` builds no objects from an untrusted checkpoint."""
    with ExitStack() as stack:
        if not is_trusted:
            # DeepSpeed and torch's own reader of shards pass `weights_only=False`, which only this variable overrules.
            forced = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}
            stack.enter_context(patch.dict(os.environ, forced))
            if "deepspeed" in sys.modules:
                stack.enter_context(torch.serialization.safe_globals(pickled_classes()))
        try:
            yield
        except BaseException as error:  # what a damaged file raises depends on where it is damaged
            if not isinstance(cause := first_failure(error), Exception):
                raise
            raise _explained(path, cause) from error


def read_outline(path: Any, *, is_trusted: bool) -> dict[str, Any]:
    """A file with its tensors left on the disk, or a folder of FSDP without its shards."""
    is_folder = is_sharded_folder(path)
    file = Path(path, META_FILE) if is_folder else Path(path)
    with reading(path, is_trusted=is_trusted):
        if is_folder and not is_trusted:
            check_metadata(Path(path))
        checkpoint = torch.load(file, map_location="cpu", weights_only=not is_trusted, mmap=zipfile.is_zipfile(file))
    if not isinstance(checkpoint, dict) or not (is_folder or "state_dict" in checkpoint):
        raise ValueError(f"{path} is not a Lightning checkpoint: it has no state_dict.")
    return checkpoint


def read_checkpoint(path: Path, *, is_trusted: bool) -> dict[str, Any]:
    """A file, or the folder of either engine, with whole weights on the host."""
    if is_sharded_folder(path):
        read_outline(path, is_trusted=is_trusted)
        with reading(path, is_trusted=is_trusted):
            return read_folder(path, None, with_optimizers=False, weights_only=not is_trusted)
    return (_read_deepspeed_folder if path.is_dir() else read_outline)(path, is_trusted=is_trusted)


def saved_arguments(path: Any, checkpoint: dict[str, Any], section: str) -> dict[str, Any]:
    """Those of the model or the data. The function that the checkpoint would be built with is never used."""
    saved = checkpoint.get(SECTIONS[section].CHECKPOINT_HYPER_PARAMS_KEY) or {}
    if not isinstance(saved, Mapping):
        raise ValueError(f"{path} is damaged: the arguments of its {section} are a {type(saved).__name__}.")
    return {name: value for name, value in saved.items() if name != "_instantiator"}


def _read_deepspeed_folder(path: Path, *, is_trusted: bool) -> dict[str, Any]:
    with reading(path, is_trusted=is_trusted):
        files = sorted(Path(ds_checkpoint_dir(path)).glob("*model_states.pt")) if (path / "latest").is_file() else []
    if not files:
        raise ValueError(f"{path} is a folder, but not a DeepSpeed checkpoint, nor one of FSDP. Name a .ckpt in it.")
    # ZeRO-3 holds shards. The other stages can be read where DeepSpeed is not installed.
    is_sharded = files[0].name.startswith("zero_pp")
    zero_3 = import_extra("deepspeed.utils.zero_to_fp32", "deepspeed") if is_sharded else None
    with reading(path, is_trusted=is_trusted):
        checkpoint = torch.load(files[0], map_location="cpu", weights_only=not is_trusted)
        weights = zero_3.get_fp32_state_dict_from_zero_checkpoint(str(path)) if zero_3 else checkpoint["module"]
        return checkpoint | {"state_dict": weights}


def _explained(path: Any, error: BaseException) -> Exception:
    if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
        return ValueError(
            f"{path} holds a pickled {found[1]}, and unpickling can run any code. "
            f"Add {TRUST_FLAG} if you trust its source."
        )
    if isinstance(error, FileNotFoundError) and not os.path.exists(path):
        return FileNotFoundError(f"{path} does not exist.")
    if isinstance(error, OSError) and error.filename:
        return OSError(f"{path} cannot be read: {one_line(error)}.")
    # Around its finding, torch advises arguments that the command does not take.
    cause = re.sub(r".*WeightsUnpickler error: | Check the documentation.*", "", one_line(error))
    return ValueError(f"{path} is damaged, incomplete or not a checkpoint for this run: {cause}.")
