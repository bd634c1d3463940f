"""The rows that are compared: an excerpt of each rank's loader, and all ranks' excerpts as one batch."""

import copy
import hashlib
import pickle
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice, zip_longest
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.utilities.seed import isolate_rng
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from lit_loss.data.streaming import StreamLoader
from lit_loss.verification.controls import seed_generators


@dataclass(frozen=True)
class Row:
    value: Any  # as the dataset gave it
    identity: Any  # equal on two ranks if both were given this row; None where repeats are intended


Microbatch = list[Row]


def short_length(accumulation: int, loader_length: int | None = None) -> int:
    """Each rank's microbatches in the short window: those of an epoch's last, or half of them if that one is full."""
    return (loader_length or 0) % accumulation or (accumulation + 1) // 2


def validation_length(accumulation: int) -> int:
    """Each rank's microbatches in the validation. As one batch, they should fit wherever a window does."""
    return max(accumulation + short_length(accumulation), 3)


def excerpt(loader: Any, *, head: int, tail: int, longest: int | None) -> list[Microbatch]:
    """This rank's first microbatches and its last, where samplers pad and ranks run out.

    ``longest`` is the loader's length on its longest rank. A stream has no end to skip to, so its tail follows at once.
    """
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        microbatches = [copied(rows) for rows in islice(_uncollated(loader), head + tail)]
        stream = _digest(microbatches)  # single rows may be equal by chance
        return [[Row(row, (stream, i, j)) for j, row in enumerate(rows)] for i, rows in enumerate(microbatches)]
    sampler = ([index] for index in loader.sampler) if loader.batch_sampler is None else iter(loader.batch_sampler)
    longest = head + tail if longest is None else longest
    chosen = list(islice(sampler, head))
    deque(islice(sampler, max(longest - tail - head, 0)), maxlen=0)
    chosen += islice(sampler, tail)
    may_repeat = _draws_with_replacement(loader)
    with isolate_rng(include_cuda=False):
        fetched = [[(index, _fetch(loader.dataset, index)) for index in indices] for indices in chosen]
    return [[Row(row, None if may_repeat else _digest((index, row))) for index, row in rows] for rows in fetched]


class Served:
    """Takes a loader's place, and collates the given microbatches as it would."""

    def __init__(self, loader: Any, microbatches: list[Microbatch]) -> None:
        self._loader, self._collate, self._microbatches = loader, _collator_of(loader), microbatches

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name.endswith("state_dict"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._microbatches)

    def __iter__(self) -> Iterator[Any]:
        return (self._collate(copied([row.value for row in rows])) for rows in self._microbatches)


def drops_rows(loader: Any) -> bool:
    batches = getattr(loader, "batch_sampler", None)
    if type(batches) is not BatchSampler or not batches.drop_last:
        return False
    return (sized_len(batches.sampler) or 0) % batches.batch_size != 0


def _collator_of(loader: Any) -> Callable[[list[Any]], Any]:
    """Where a loader does not batch rows itself, each of its items counts as a row, and they are concatenated."""
    if isinstance(loader, StreamLoader):
        return loader.collate
    if not isinstance(loader, DataLoader):
        return _concatenated
    if loader.batch_sampler is None:
        return lambda items: _concatenated([loader.collate_fn(item) for item in items])
    return loader.collate_fn


@dataclass
class Pooled:
    """What all ranks were served from one loader, in a window or a validation."""

    microbatches: list[Microbatch] = field(default_factory=list)
    distinct: Microbatch = field(default_factory=list)  # without the rows that another rank was served first

    @property
    def served(self) -> Microbatch:
        return [row for rows in self.microbatches for row in rows]

    @property
    def duplicates(self) -> int:
        return len(self.served) - len(self.distinct)


def pool(by_rank: list[list[Microbatch]], *, head: int | None = None) -> tuple[Pooled, Pooled]:
    """The ranks' first ``head`` microbatches, and the rest."""
    parts = Pooled(), Pooled()
    first_ranks: dict[Any, int] = {}
    for position, microbatches in enumerate(zip_longest(*by_rank)):
        part = parts[head is not None and position >= head]
        for rank, rows in enumerate(microbatches):
            if rows:
                part.microbatches.append(rows)
                part.distinct += [
                    row for row in rows if row.identity is None or first_ranks.setdefault(row.identity, rank) == rank
                ]
    return parts


def _uncollated(loader: Any) -> Iterator[list[Any]]:
    if isinstance(loader, StreamLoader):
        return loader.microbatches()
    if not isinstance(loader, DataLoader):
        return ([batch] for batch in loader)
    clone = copy.copy(loader)  # with its workers, since a stream is sharded over those too
    is_batched = loader.batch_sampler is not None
    vars(clone).update(collate_fn=list if is_batched else _in_list, pin_memory=False, _iterator=None)
    return iter(clone)


def _in_list(item: Any) -> list[Any]:
    return [item]


def _fetch(dataset: Any, index: Any) -> Any:
    """Seeded by the index, so that a row which is augmented at random is still recognized on another rank."""
    seed_generators(zlib.crc32(repr(index).encode()))
    return copied(dataset.__getitems__([index]) if hasattr(dataset, "__getitems__") else [dataset[index]])[0]


def _draws_with_replacement(holder: Any) -> bool:
    inner = (vars(holder).get(name) for name in ("batch_sampler", "sampler", "source", "dataset", "_sampler"))
    return getattr(holder, "replacement", False) is True or any(
        _draws_with_replacement(part) for part in inner if hasattr(part, "__dict__") and sized_len(part) is not None
    )


def copied(rows: list[Any]) -> list[Any]:
    """Collators and steps may change rows in place. Cloning first spares a view all of its storage."""
    return copy.deepcopy(apply_to_collection(rows, Tensor, lambda tensor: tensor.detach().clone(), allow_frozen=True))


def _digest(value: Any) -> bytes:
    def as_bytes(tensor: Tensor) -> bytes:  # a pickled tensor holds its address
        return tensor.to_dense().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()

    plain = apply_to_collection(value, Tensor, as_bytes, allow_frozen=True)
    return hashlib.sha256(pickle.dumps(plain)).digest()


def _concatenated(batches: list[Any]) -> Any:
    first = batches[0]
    if len(batches) == 1:
        return first
    if isinstance(first, Tensor) and first.ndim and len({batch.shape[1:] for batch in batches}) == 1:
        return torch.cat(batches)
    if isinstance(first, Mapping):
        return {key: _concatenated([batch[key] for batch in batches]) for key in first}
    if isinstance(first, list | tuple):
        return [_concatenated(list(parts)) for parts in zip(*batches, strict=True)]
    raise ValueError(
        "The loader yields ready batches that cannot be concatenated into one, so there is nothing to compare with. "
        "Give a DataLoader the rows, with a batch size or a batch sampler, and a `collate_fn` that pads them."
    )
