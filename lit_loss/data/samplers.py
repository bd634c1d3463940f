"""Batch samplers that shard themselves. Every rank works out the same epoch, and takes its part, with no collective."""

import itertools
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.utils.data import Sampler

from lit_loss.data.packing import plan_packs

_CHUNK = 1 << 12


class WindowSampler(Sampler[list[int]]):
    """Deals out an epoch's items, which are rows or packs, so that which of them share an update is the same anywhere.

    An update has ``per_update`` items, in as many microbatches of at most ``per_microbatch`` as that takes, and equally
    many on each rank. Without ``per_update``, each rank gets one full microbatch at a time.

    ``withheld`` holds the sorted positions of rows that count when an epoch is planned, but are never yielded. So the
    other rows keep their order. The indices that are yielded are those of a dataset without the withheld rows.

    ``lengths`` has the tokens of each of the ``items`` rows. They are needed only to resume an epoch that was packed.
    """

    _trainer_ranks: tuple[int, int] | None = None  # set by the Trainer's window for the length of a run

    def __init__(
        self,
        items: int,
        *,
        per_microbatch: int,
        per_update: int | None = None,
        withheld: np.ndarray | None = None,
        lengths: np.ndarray | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
        seed: int = 0,
        shuffle: bool = True,
    ) -> None:
        if (num_replicas, rank) != (None, None) and (
            num_replicas is None or rank is None or not 0 <= rank < num_replicas
        ):
            raise ValueError(f"Give both or neither of 0 <= rank < num_replicas, not {rank} and {num_replicas}.")
        self.num_replicas, self.rank, self.seed, self.shuffle = num_replicas, rank, seed, shuffle
        self.epoch = 0
        self._order_digest: int | None = None
        self._items, self._per_microbatch, self._per_update = items, per_microbatch, per_update
        self._withheld = np.zeros(0, np.int64) if withheld is None else np.asarray(withheld, np.int64)
        self._row_lengths = lengths
        self._skipped = 0

    @property
    def sampler(self) -> "WindowSampler":
        """Lightning calls ``set_epoch`` on a batch sampler's ``sampler``, never on the batch sampler."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Choose the order. A Trainer does this for you."""
        self.epoch = epoch

    def _skip(self, microbatches: int) -> None:
        """Start the next pass this far in."""
        self._skipped = microbatches

    def _accumulation(self, ranks: int) -> int:
        """Each rank's microbatches for a whole update."""
        return self._rounds(self._per_update or 1, ranks)

    def __len__(self) -> int:
        ranks = self._ranks()[1]
        whole, rest = divmod(self._dealt_items(), self._per_update or self._per_microbatch * ranks)
        return whole * self._accumulation(ranks) + self._rounds(rest, ranks)

    def __iter__(self) -> Iterator[list[int]]:
        rank, ranks = self._ranks()
        skipped, self._skipped = self._skipped, 0
        random = np.random.RandomState([self.seed % 2**32, self.epoch])  # whose stream never changes between versions
        for microbatch in itertools.islice(self._microbatches(random, ranks), skipped * ranks + rank, None, ranks):
            yield (microbatch - self._withheld.searchsorted(microbatch)).tolist()

    def _dealt_items(self) -> int:
        return self._items - len(self._withheld)

    def _microbatches(self, random: np.random.RandomState, ranks: int) -> Iterator[np.ndarray]:
        """Those of all ranks, in turn."""
        for rows in self._windows(without(self._order(random), self._withheld), ranks):
            yield from np.array_split(rows, ranks * self._rounds(len(rows), ranks))

    def _order(self, random: np.random.RandomState) -> np.ndarray:
        order = shuffled_range(self._items, random if self.shuffle else None)
        if self.num_replicas is None:  # otherwise each rank may have data of its own
            self._order_digest = zlib.crc32(order.data)
        return order

    def _windows(self, order: np.ndarray, ranks: int) -> Iterator[np.ndarray]:
        size = self._per_update or self._per_microbatch * ranks
        return (order[start : start + size] for start in range(0, len(order), size))

    def _rounds(self, items: int, ranks: int) -> int:
        return math.ceil(items / (self._per_microbatch * ranks))

    def _ranks(self) -> tuple[int, int]:
        if self.rank is not None and self.num_replicas is not None:
            return self.rank, self.num_replicas
        is_distributed = dist.is_available() and dist.is_initialized()
        return self._trainer_ranks or ((dist.get_rank(), dist.get_world_size()) if is_distributed else (0, 1))


class PackedBatchSampler(WindowSampler):
    """Yields lists of indices, each a microbatch of documents with at most ``max_tokens`` tokens in all.

    Every document comes once an epoch. The length is exact, and the same on every rank and in every epoch: the packs'
    lengths are planned once, and each epoch shuffles the packs and the documents of equal length.

    Args:
        lengths: Each document's number of tokens.
        max_tokens: The most tokens in a microbatch.
        num_replicas: The number of ranks. By default, that of the Trainer or of ``torch.distributed``.
        rank: This rank, with the same default.
        seed: Decides the packs and their order. It must be the same on every rank.
        shuffle: False gives every epoch the same order.

    >>> sampler = PackedBatchSampler([5, 3, 6, 2], max_tokens=8)
    >>> len(sampler), sorted(map(sorted, sampler))
    (2, [[0, 1], [2, 3]])
    """

    def __init__(
        self,
        lengths: Sequence[int] | np.ndarray | Any,
        max_tokens: int,
        *,
        num_replicas: int | None = None,
        rank: int | None = None,
        seed: int = 0,
        shuffle: bool = True,
    ) -> None:
        self._lengths = _checked_lengths(lengths, max_tokens)
        self._slots, self._starts = plan_packs(self._lengths, max_tokens, seed % 2**32)
        self.max_tokens = max_tokens
        packs = len(self._starts) - 1
        super().__init__(packs, per_microbatch=1, num_replicas=num_replicas, rank=rank, seed=seed, shuffle=shuffle)

    @property
    def fill(self) -> float:
        """The share of the packs' room that holds tokens."""
        return float(
            (self._lengths.sum() - self._lengths[self._withheld].sum()) / max(self._items * self.max_tokens, 1)
        )

    def _dealt_items(self) -> int:
        return self._items

    def _microbatches(self, random: np.random.RandomState, ranks: int) -> Iterator[np.ndarray]:
        order = self._order(random)
        documents = shuffled_range(len(self._lengths), random if self.shuffle else None)
        documents = documents[self._lengths[documents].argsort(kind="stable")]
        in_slots = np.empty_like(documents)
        in_slots[self._slots.argsort(kind="stable")] = documents
        if self._items:  # the fullest pack goes last, where it may have to be shared among the ranks
            order = order[np.argsort(order == np.diff(self._starts).argmax(), kind="stable")]
        for window in self._windows(order, ranks):
            packs = [in_slots[self._starts[pack] : self._starts[pack + 1]] for pack in window]
            packs = [without(pack, self._withheld) for pack in packs]
            yield from self._spread(packs, ranks * self._rounds(len(window), ranks))

    def _spread(self, packs: list[np.ndarray], microbatches: int) -> list[np.ndarray]:
        """Halve packs until every rank has one. No document moves to another update, so some may still get none."""
        planned = len(packs)  # these keep their places even if empty, or later packs would move to other updates
        while len(packs) < microbatches:
            fullest = max(range(len(packs)), key=lambda index: len(packs[index]))
            packs[fullest], half = np.array_split(packs[fullest], 2)
            packs.append(half)
        is_in_trainer = self._trainer_ranks is not None and self._per_update is None
        # In a Trainer, a filler spares the user's collator an empty list.
        return packs[:planned] + [pack for pack in packs[planned:] if len(pack) or not is_in_trainer]


class PackedWindowSampler(PackedBatchSampler):
    """With a fixed number of packs in an update, on any number of ranks."""

    def __init__(self, *args: Any, per_update: int | None, withheld: np.ndarray | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if withheld is not None:
            self._withheld = np.asarray(withheld, np.int64)
        self._per_update = per_update


def shuffled_range(size: int, random: np.random.RandomState | None) -> np.ndarray:
    """In 4 bytes a number where that is enough, since this is what a large set holds in memory."""
    numbers = np.arange(size, dtype=np.int32 if size < 2**31 else np.int64)
    if random is not None:
        random.shuffle(numbers)
    return numbers


def without(rows: np.ndarray, withheld: np.ndarray) -> np.ndarray:
    """The rows that are not among the sorted ``withheld``. It overwrites ``rows``, since a copy would double memory."""
    if not len(withheld):
        return rows
    end = 0
    for start in range(0, len(rows), _CHUNK):
        chunk = rows[start : start + _CHUNK]
        kept = chunk[withheld.take(withheld.searchsorted(chunk), mode="clip") != chunk]
        rows[end : end + len(kept)] = kept
        end += len(kept)
    return rows[:end]


def _checked_lengths(given: Any, max_tokens: int) -> np.ndarray:
    if not isinstance(max_tokens, int | np.integer) or not 1 <= max_tokens < 2**31:
        raise ValueError(f"max_tokens must be an integer of at least 1, but is {max_tokens!r}.")
    lengths = np.asarray(given if hasattr(given, "__len__") else list(given))
    if lengths.ndim != 1 or (len(lengths) and lengths.dtype.kind not in "iu"):
        raise ValueError(
            f"lengths must hold one integer a document, but has shape {lengths.shape} and type {lengths.dtype}."
        )
    if (unfit := np.flatnonzero((lengths < 0) | (lengths > max_tokens))).size:
        raise ValueError(
            f"Document {unfit[0]} has {lengths[unfit[0]]} tokens, but must have 0 to max_tokens={max_tokens}; "
            f"{len(unfit)} documents don't. Split or truncate them, or raise max_tokens."
        )
    return lengths.astype(np.int32)
