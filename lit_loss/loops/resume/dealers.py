"""Telling which rows a user's own loader has given, and starting it after them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from lightning.fabric.utilities.data import sized_len
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, SequentialSampler

from lit_loss.loops.resume.batching import Batching, Dealer, Leg
from lit_loss.loops.samplers import ShardSampler, is_plain, own_sampler, sampler_of
from lit_loss.patches import Patches
from lit_loss.window.ranks import Ranks


def dealer_of(loaders: list[Any], ranks: Ranks) -> Dealer:
    loader = loaders[0] if len(loaders) == 1 else None
    sampler = own_sampler(loader)
    return _LoaderDealer(loader, ranks) if sampler is None else sampler


class _LoaderDealer:
    """Rank r has every W-th row of one order, so the ranks together have always used the start of that order."""

    def __init__(self, loader: Any, ranks: Ranks) -> None:
        self._loader, self._ranks = loader, ranks

    def _batching(self) -> Batching:
        loader, ranks = self._loader, self._ranks.size
        if not isinstance(loader, DataLoader) or not (is_plain(loader) or loader.batch_size):
            return Batching(ranks)
        batches: Any = loader if loader.batch_size or loader.batch_sampler is None else loader.batch_sampler
        order, rows = (None, 0) if isinstance(loader.dataset, IterableDataset) else self._order(sampler_of(loader))
        size = batches.batch_size or 1
        return Batching(ranks, order, rows, items=rows, per_microbatch=size, drop_last=bool(batches.drop_last))

    def _order(self, sampler: Any) -> tuple[str | None, int]:
        """A name for the order that is sharded, and its length."""
        if type(sampler) is DistributedSampler and sampler.num_replicas == self._ranks.size:
            name = f"distributed {sampler.seed}" if sampler.shuffle else "fixed"
            return name, sized_len(sampler.dataset) or 0
        is_sharded = isinstance(sampler, ShardSampler)
        source = sampler.source if is_sharded else sampler
        rows = sized_len(source)
        if rows is None or not (is_sharded or self._ranks.size == 1):
            return None, 0
        if isinstance(source, SequentialSampler | list | range | tuple):
            return "fixed", rows
        return "sharded" if is_sharded else "unsharded", rows

    def _items_after(self, legs: list[Leg], epoch: int) -> int | None:
        loader = self._loader
        # Workers that persist hold on to the sampler that they started with, unless a batch sampler is in between.
        if not is_plain(loader) or (loader.batch_sampler is None and loader.persistent_workers):
            return None
        return max(self._batching().items - _rows_of(legs), 0)

    def _start_after(self, legs: list[Leg], patches: Patches) -> None:
        holder = self._loader if self._loader.batch_sampler is None else self._loader.batch_sampler
        own_rows = len(range(self._ranks.rank, _rows_of(legs), self._ranks.size))
        patches.set(holder, "sampler", _Rest(holder.sampler, own_rows))

    def _released_batchings(self, position: dict[str, Any]) -> list[Batching]:
        own, length = replace(self._batching(), ranks=position["world_size"]), position["loader_length"]
        was_sharded = own.ranks > 1 or position["order_digest"] is not None
        if own.order is None or not length or own.order == ("unsharded" if was_sharded else "sharded"):
            return []
        per_rank = own.items // own.ranks + 1
        sizes = range(max(per_rank // (length + 1), 1), per_rank // max(length - 1, 1) + 1)
        return [batching for size in sizes if (batching := replace(own, per_microbatch=size)).length == length]


class _Rest:
    """A sampler without its first indices."""

    def __init__(self, source: Any, skipped: int) -> None:
        self.source, self._skipped = source, skipped

    def __len__(self) -> int:
        return max(len(self.source) - self._skipped, 0)

    def __iter__(self) -> Iterator[Any]:
        return islice(self.source, self._skipped, None)


def _rows_of(legs: list[Leg]) -> int:
    return sum(leg["items"] for leg in legs)
