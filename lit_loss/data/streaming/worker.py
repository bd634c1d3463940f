"""Reading, tokenizing and packing ahead, in another process.

It is not a thread, since a Hugging Face tokenizer changes its own settings in each call, and a callback may use it too.
"""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset

_AHEAD = 32

T = TypeVar("T")


def in_worker(items: Iterable[T]) -> Iterator[T]:
    # With a generator of its own, starting the worker draws nothing from the one that dropout uses.
    options: dict[str, Any] = {"num_workers": 1, "prefetch_factor": _AHEAD, "generator": torch.Generator()}
    for item in DataLoader(_WithErrors(items), batch_size=None, collate_fn=_unchanged, **options):
        if isinstance(item, Exception):
            raise item
        yield item


class _WithErrors(IterableDataset[Any]):
    """Yields an error in the data, whose one line the DataLoader would bury in a traceback."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self._items
        except (ValueError, OSError) as error:
            yield error


def _unchanged(item: T) -> T:
    return item
