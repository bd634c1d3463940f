"""The tensors of a safetensors file or of one from ``torch.save``, each read alone.

Those libraries map the whole file, so every page that was read counts as the process's memory until all are done with.
"""

import json
import mmap
import os
import weakref
import zipfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lit_loss.patches import require
from lit_loss.strategies.weights.unread import Unread

_SAFETENSORS_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "BOOL": torch.bool},
}


class _File:
    """Stays open, so that it can still be read after it was deleted or replaced."""

    def __init__(self, path: Any) -> None:
        self.path = os.path.abspath(path)
        self._descriptor: int | None = None
        self._version = self._current_version()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_descriptor": None}

    def __deepcopy__(self, memo: Any) -> "_File":
        return self

    def unread(self, start: int, like: Tensor, *, is_deferring: bool = False) -> Unread:
        read = partial(self._mapped, start, like.dtype, tuple(like.shape), like.stride())
        return Unread.of(read, like.shape, like.dtype, is_deferring=is_deferring)

    def _current_version(self) -> tuple[int, int]:
        if self._descriptor is None:
            self._descriptor = os.open(self.path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def _mapped(self, start: int, dtype: torch.dtype, shape: tuple[int, ...], stride: tuple[int, ...]) -> Tensor:
        if self._current_version() != self._version:
            raise OSError(f"{self.path} has changed since the module was built from it. Build the module again.")
        if 0 in shape:
            return torch.empty(shape, dtype=dtype, device="cpu")
        assert self._descriptor is not None
        count = 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
        lead = start % mmap.ALLOCATIONGRANULARITY
        pages = mmap.mmap(self._descriptor, lead + count * dtype.itemsize, access=mmap.ACCESS_COPY, offset=start - lead)
        stored = torch.frombuffer(pages, dtype=torch.uint8, offset=lead)
        aligned = stored.clone() if start % dtype.itemsize else stored
        return aligned.view(dtype).as_strided(shape, stride)


def unread_weights(path: str) -> dict[str, Tensor] | None:
    """A model's file as deferring tensors, or None if it is of a kind that has to be read whole."""
    if not path.endswith(".safetensors"):
        return unread_contents(path, weights_only=True, is_deferring=True) if zipfile.is_zipfile(path) else None
    from safetensors import safe_open

    with safe_open(path, framework="pt"), open(path, "rb") as stream:  # the first checks the header
        header_bytes = int.from_bytes(stream.read(8), "little")
        entries = {key: entry for key, entry in json.loads(stream.read(header_bytes)).items() if key != "__metadata__"}
    if any(entry["dtype"] not in _SAFETENSORS_DTYPES for entry in entries.values()):
        return None
    file = _File(path)
    return {
        key: file.unread(
            8 + header_bytes + entry["data_offsets"][0],
            torch.empty(entry["shape"], dtype=_SAFETENSORS_DTYPES[entry["dtype"]], device="meta"),
            is_deferring=True,
        )
        for key, entry in entries.items()
    }


def unread_contents(path: Any, *, weights_only: bool | None, is_deferring: bool = False) -> Any:
    """What ``torch.load`` gives, with unread tensors in its dicts and lists. Those in other objects are on "meta"."""
    file = _File(path)

    def unread(outline: Any) -> Tensor:
        # Loading to the meta device notes where each storage lies: see "Serialization semantics" in torch's manual.
        start = require(outline.untyped_storage(), "_checkpoint_offset") + outline.storage_offset() * outline.itemsize
        return file.unread(start, outline, is_deferring=is_deferring)

    return apply_to_collection(torch.load(path, map_location="meta", weights_only=weights_only), Tensor, unread)


def load_leaving_unread(path: Any, *keys: str, weights_only: bool | None) -> dict[str, Any]:
    """A checkpoint on the host, with unread tensors under these keys."""
    checkpoint = torch.load(path, map_location="cpu", mmap=True, weights_only=weights_only)
    checkpoint = {key: apply_to_collection(v, Tensor, Tensor.clone) for key, v in checkpoint.items() if key not in keys}
    unread = unread_contents(path, weights_only=weights_only)
    return checkpoint | {key: unread[key] for key in keys if key in unread}


def saved_entries(path: Any) -> dict[str, Any] | None:
    """The plain values of a local checkpoint of any engine, or None if there is none that can be read as data."""
    if path is None:
        return None
    files = [Path(path), Path(path, "meta.pt"), *sorted(Path(path).glob("*/*model_states.pt"))]
    with suppress(Exception):  # loading it will say what is wrong
        return torch.load(next(filter(Path.is_file, files)), map_location="meta", weights_only=True)
    return None
