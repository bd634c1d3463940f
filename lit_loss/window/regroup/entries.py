"""Taking a microbatch of any shape apart into its entries, and putting one of the same shape together."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_loss.window.batches import entries_of, tensors_in
from lit_loss.window.objective import PaddedPart

Path = tuple[Any, ...]  # the keys, field names or positions that lead to an entry

_ADVICE = "Give it one value for each row or each token, take it out of the batch, or leave regroup off."
_LIST_ADVICE = (
    "Each tensor in a list counts as an entry of its own, with the rows first. If the list has a tensor for each row, "
    "pad them into one or make them lists. Otherwise take it out of the batch, or leave regroup off."
)


@dataclass(frozen=True, eq=False)
class Entry:
    """What a microbatch holds under one path, with the rows first."""

    values: Tensor | list[Any]
    part: int | None  # the padded part whose width its second dimension has; None if it has no such dimension
    is_known: bool = False  # whether its values at padding are sure not to matter


def entries_by_path(batch: Any, parts: Sequence[PaddedPart]) -> dict[Path, Entry]:
    """Raises a ValueError that names any entry which cannot be cut by row. Entries that are None are left out."""
    rows, entries = len(parts[0].used), {}
    for path, value, index in _leaves(batch, (), parts, 0 if len(parts) == 1 else None):
        if isinstance(value, Tensor) and value.layout == torch.strided:
            entries[path] = entry = Entry(value.cpu(), None) if index is None else _entry_in(parts[index], index, value)
            if isinstance(entry.values, Tensor) and entry.values.shape[:1] != (rows,):
                advice = _LIST_ADVICE if path[1:] and isinstance(path[-1], int) else _ADVICE
                raise uncuttable(path, f"has shape {tuple(value.shape)} in a microbatch of {rows} rows", advice)
        elif isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1):
            if len(value) != rows:
                raise uncuttable(path, f"has {len(value)} items in a microbatch of {rows} rows")
            entries[path] = Entry(list(value), None)
        elif value is not None:
            raise uncuttable(
                path, f"is of type {type(value).__name__}, not a dense tensor or a list with an item for each row"
            )
    return entries


def shaped_like(model: Any, entries: Mapping[Path, Tensor | list[Any]], path: Path = ()) -> Any:
    """A microbatch of these entries, in containers of the model's types. Pinned tensors are pinned again."""
    if path in entries:
        values = entries[path]
        if isinstance(values, Tensor):
            return values.pin_memory() if model.is_pinned() else values
        if isinstance(model, np.ndarray):  # strings of another length need another dtype
            return np.fromiter(values, object) if model.dtype == object else np.array(values)
        return tuple(values) if isinstance(model, tuple) else values
    if model is None:
        return None
    inner = {key: shaped_like(value, entries, (*path, key)) for key, value in entries_of(model)}
    if is_dataclass(model):
        model = copy.copy(model)
        for name, value in inner.items():
            object.__setattr__(model, name, value)  # it may be frozen
        return model
    kind: Any = type(model)
    if isinstance(model, Mapping):
        return kind(model.default_factory, inner) if isinstance(model, defaultdict) else kind(inner)
    return kind(**inner) if hasattr(model, "_asdict") else kind(inner.values())


def uncuttable(path: Path, finding: str, advice: str = _ADVICE) -> ValueError:
    name = "batch" + "".join(f"[{key!r}]" for key in path)
    return ValueError(f"regroup=True moves rows between microbatches, but `{name}` {finding}. {advice}")


def _entry_in(part: PaddedPart, index: int, given: Tensor) -> Entry:
    values = given.expand_as(part.used) if any(given is shared for shared in part.shared) else given
    if values.shape[:2] != part.used.shape:
        return Entry(values.cpu(), None)
    return Entry(values.cpu(), index, is_known=any(given is known for known in part.known))


def _leaves(
    value: Any, path: Path, parts: Sequence[PaddedPart], index: int | None
) -> Iterator[tuple[Path, Any, int | None]]:
    """Each entry, with the index of the part that holds it. A list without tensors is an entry, such as of texts."""
    if len(parts) > 1 and index is None:
        holders = ([part.batch, *tensors_in(part.batch)] for part in parts)
        index = next((place for place, own in enumerate(holders) if any(value is held for held in own)), None)
    is_container = is_dataclass(value) or isinstance(value, Mapping) or hasattr(value, "_asdict")
    if is_container or (isinstance(value, list | tuple) and tensors_in(value)):
        for key, inner in entries_of(value):
            yield from _leaves(inner, (*path, key), parts, index)
    else:
        yield path, value, index
