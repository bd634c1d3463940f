"""Batch samplers that shard themselves. Every rank works out the same epoch, and takes its part, with no collective."""

import itertools
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.utils.data import Sampler

from lit_loss.data.orders import Order, pack_order, row_order, without
from lit_loss.data.packing import plan_packs
from lit_loss.data.released import released_batchings
from lit_loss.loops.resume.batching import OWN_ORDER, Batching, Leg
from lit_loss.patches import Patches


class WindowSampler(Sampler[list[int]]):
    """Deals out an epoch's items, which are rows or packs, so that which of them share an update is the same anywhere.

    An update has ``per_update`` items, in as many microbatches of at most ``per_microbatch`` as that takes, and equally
    many on each rank. Without ``per_update``, each rank gets one full microbatch at a time.

    ``withheld`` holds the sorted positions of rows that count when an epoch is planned, but are never yielded. So the
    other rows keep their order. The indices that are yielded are those of a dataset without the withheld rows.

    ``lengths`` has the tokens of each of the ``items`` rows. They are needed only to resume an epoch that was packed.
    """

    _trainer_ranks: tuple[int, int] | None = None  # set by the Trainer's window for the length of a run
    _shared_order: int | None = None  # which the window compares between the ranks
    _may_have_global_batch = True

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
        self._rows, self._per_microbatch, self._per_update = items, per_microbatch, per_update
        self._withheld = np.zeros(0, np.int64) if withheld is None else np.asarray(withheld, np.int64)
        self._lengths = lengths
        self._legs: list[Leg] = []  # set while an epoch is taken up that began in another layout
        self._skipped = 0

    @property
    def sampler(self) -> "WindowSampler":
        """Lightning calls ``set_epoch`` on a batch sampler's ``sampler``, never on the batch sampler."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Select the epoch whose order the next pass follows. A Trainer does this for you.

        Args:
            epoch: The epoch's index, from 0.
        """
        self.epoch = epoch

    def __len__(self) -> int:
        return self._batching().length

    def __iter__(self) -> Iterator[list[int]]:
        rank, ranks = self._ranks()
        skipped, self._skipped = self._skipped, 0
        for microbatch in itertools.islice(self._microbatches(), skipped * ranks + rank, None, ranks):
            yield (microbatch - self._withheld.searchsorted(microbatch)).tolist()

    def _accumulation(self, ranks: int) -> int:
        """Each rank's microbatches for a whole update."""
        return replace(self._batching(), ranks=ranks).rounds_for(self._per_update or 1)

    def _batching(self) -> Batching:
        return Batching(
            ranks=self._ranks()[1],
            order=OWN_ORDER,
            rows=int(self._rows),
            withheld=len(self._withheld),
            items=int(self._rows) - len(self._withheld),
            per_microbatch=int(self._per_microbatch),
            per_update=self._per_update and int(self._per_update),
        )

    def _items_after(self, legs: list[Leg], epoch: int) -> int | None:
        if self._lengths is None and any(leg["max_tokens"] for leg in legs):
            return None
        return len(self._order_after(legs, epoch).items)

    def _start_after(self, legs: list[Leg], patches: Patches) -> None:
        patches.set(self, "_legs", legs)

    def _skip(self, microbatches: int) -> None:
        """Start the next pass this far in."""
        self._skipped = microbatches

    def _released_batchings(self, position: dict[str, Any]) -> list[Batching]:
        def order_of(max_tokens: int | None) -> Order | None:
            is_possible = max_tokens is None or self._lengths is not None
            return self._order(None, max_tokens, self._random(position["epoch"])) if is_possible else None

        return released_batchings(position, self._batching(), order_of, has_global_batch=self._may_have_global_batch)

    def _microbatches(self) -> Iterator[np.ndarray]:
        """Those of all ranks, in turn."""
        batching, order = self._batching(), self._order_after(self._legs, self.epoch)
        if self.num_replicas is None:  # otherwise each rank may have data of its own
            self._order_digest = self._shared_order = order.digest
            for packing in (order.packed_rows, order.starts):  # the seed decides these even without a shuffle
                if packing is not None:
                    self._shared_order = zlib.crc32(np.ascontiguousarray(packing).data, self._shared_order)
        for start in range(0, len(order.items), batching.per_window):
            window = order.items[start : start + batching.per_window]
            yield from self._spread(window, order, batching.ranks * batching.rounds_for(len(window)))

    def _spread(self, window: np.ndarray, order: Order, microbatches: int) -> list[np.ndarray]:
        return np.array_split(window, microbatches)

    def _order_after(self, legs: list[Leg], epoch: int) -> Order:
        """Replay the legs. Each goes on in the order of the one before, unless it packs differently."""
        legs, random = [*legs, self._batching().leg_of(0)], self._random(epoch)
        order = self._order(None, legs[0]["max_tokens"], random)
        digest = order.digest
        for leg in legs:
            withheld = self._withheld if leg["withheld"] else self._withheld[:0]
            if leg["max_tokens"] != order.max_tokens:
                rows = without(order.sorted_rows(), withheld)
                order = self._order(rows, leg["max_tokens"], random).of(rows)
            order = order.after(leg["items"], withheld)
        return replace(order, digest=digest)

    def _order(self, rows: np.ndarray | None, max_tokens: int | None, random: np.random.RandomState | None) -> Order:
        """An order for as many rows as these, of their lengths. None stands for all rows."""
        if max_tokens is None:
            return row_order(self._rows if rows is None else len(rows), random)
        lengths = np.asarray(self._lengths, np.int32)
        lengths = lengths if rows is None else lengths[rows]
        return pack_order(lengths, max_tokens, self._packs(lengths, max_tokens), random)

    def _packs(self, lengths: np.ndarray, max_tokens: int) -> tuple[np.ndarray, np.ndarray]:
        return plan_packs(lengths, max_tokens, self.seed % 2**32)

    def _random(self, epoch: int) -> np.random.RandomState | None:
        """A RandomState, whose stream never changes between versions of numpy."""
        return np.random.RandomState([self.seed % 2**32, epoch]) if self.shuffle else None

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
        rank: This process's rank. By default, that of the Trainer or of ``torch.distributed``.
        seed: Decides the packs and their order. It must be the same on every rank.
        shuffle: False gives every epoch the same order.

    >>> sampler = PackedBatchSampler([5, 3, 6, 2], max_tokens=8)
    >>> len(sampler), sorted(map(sorted, sampler))
    (2, [[0, 1], [2, 3]])
    """

    _lengths: np.ndarray
    _may_have_global_batch = False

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
        checked = _checked_lengths(lengths, max_tokens)
        options: dict[str, Any] = {"num_replicas": num_replicas, "rank": rank, "seed": seed, "shuffle": shuffle}
        super().__init__(len(checked), per_microbatch=1, lengths=checked, **options)
        self.max_tokens = max_tokens
        self._plan = super()._packs(checked, max_tokens)

    @property
    def fill(self) -> float:
        """The share of the packs' capacity, ``max_tokens`` each, that holds tokens."""
        tokens = self._lengths.sum() - self._lengths[self._withheld].sum()
        return float(tokens / max(self._batching().items * self.max_tokens, 1))

    def _batching(self) -> Batching:
        return replace(super()._batching(), max_tokens=int(self.max_tokens), items=len(self._plan[1]) - 1)

    def _packs(self, lengths: np.ndarray, max_tokens: int) -> tuple[np.ndarray, np.ndarray]:
        is_whole_epoch = (len(lengths), max_tokens) == (self._rows, self.max_tokens)
        return self._plan if is_whole_epoch else super()._packs(lengths, max_tokens)

    def _spread(self, window: np.ndarray, order: Order, microbatches: int) -> list[np.ndarray]:
        """Halve packs until every rank has one. No document moves to another update, so some may still get none."""
        packs = [without(order.rows_of(pack), self._withheld) for pack in window]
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

    _may_have_global_batch = True

    def __init__(self, *args: Any, per_update: int | None, withheld: np.ndarray | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if withheld is not None:
            self._withheld = np.asarray(withheld, np.int64)
        self._per_update = per_update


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
