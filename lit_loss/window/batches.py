"""Finding the tensors in a batch of any shape."""

import copy
from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor


def tensors_in(batch: Any) -> list[Tensor]:
    return [batch] if isinstance(batch, Tensor) else [t for _, value in entries_of(batch) for t in tensors_in(value)]


def tensors_under(keys: Collection[Any], batch: Any) -> list[Tensor]:
    """The tensors stored under any of the keys, field names or positions, at any depth of a batch."""
    parts = (tensors_in(value) if key in keys else tensors_under(keys, value) for key, value in entries_of(batch))
    return [tensor for part in parts for tensor in part]


def copy_of(batch: Any) -> Any:
    """A deep copy, which takes only its own part of a tensor that is a view of a whole dataset."""
    return copy.deepcopy(batch, {id(tensor): tensor.clone() for tensor in tensors_in(batch)})


def entries_of(batch: Any) -> Iterable[tuple[Any, Any]]:
    if is_dataclass(batch):
        return [(field.name, getattr(batch, field.name)) for field in fields(batch)]
    if hasattr(batch, "_asdict"):
        return batch._asdict().items()
    if isinstance(batch, Mapping):
        return batch.items()
    return enumerate(batch) if isinstance(batch, list | tuple) else ()
