"""Sharding a loader's rows over the ranks: each row once, in an order that does not depend on the layout."""

import copy
import os
import random
import zlib
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
import torch
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lit_loss.loops.compat.packages import package_of
from lit_loss.patches import Patches
from lit_loss.window.ranks import Ranks

_SEED_VARIABLE = "PL_GLOBAL_SEED"  # set by `seed_everything`
_SHUFFLERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


class ShardSampler(Sampler[Any]):
    """Every ``size``-th index of another sampler, with no padding.

    Lightning's own wrapper pads with duplicates, shuffles training data that the user left in order, and lets each
    rank draw from a global RNG that dropout has long since put out of step.
    """

    def __init__(self, source: Any, *, rank: int, size: int, seed: int) -> None:
        if not isinstance(source, Sized):
            raise TypeError(
                f"{type(source).__name__} has no `__len__`, so it cannot be sharded over the ranks. "
                "Add one, or shard it yourself and set Trainer(use_distributed_sampler=False)."
            )
        self.source: Any = source
        self.rank, self.size, self.seed = rank, size, seed
        self.epoch = 0
        self._order_digest: int | None = None
        self._generator_state: torch.Tensor | None = None

    def set_epoch(self, epoch: int) -> None:
        self.epoch, self._generator_state = epoch, None
        if hasattr(self.source, "set_epoch"):
            self.source.set_epoch(epoch)

    def __len__(self) -> int:
        return len(range(self.rank, len(self.source), self.size))

    def __iter__(self) -> Iterator[Any]:
        seed = zlib.crc32(f"{self.seed} {self.epoch}".encode())
        if isinstance(generator := getattr(self.source, "generator", None), torch.Generator):
            # An epoch has one order, however often it is asked for. torchdata asks again when it loads a state.
            self._generator_state = generator.get_state() if self._generator_state is None else self._generator_state
            generator.set_state(self._generator_state)
        with isolate_rng(include_cuda=False):
            torch.default_generator.manual_seed(seed)
            np.random.seed(seed)
            random.seed(seed)
            order = list(self.source)
        sample = order[:: len(order) // 1000 + 1]
        self._order_digest = zlib.crc32(repr((len(order), [i for i in sample if isinstance(i, int)])).encode())
        return iter(order[self.rank :: self.size])


def shard_loader(loader: Any, stage: RunningStage, trainer: Any, ranks: Ranks, patches: Patches, *, index: int) -> Any:
    """The loader as this rank should read it. The user's own is left as it was, once ``patches`` are undone.

    ``index`` is its place among the stage's loaders, each of which shuffles in its own way.
    """
    if hasattr(loader, "_trainer_ranks"):  # it shards itself
        patches.set(loader, "_trainer_ranks", (ranks.rank, ranks.size))
        return loader
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return loader
    may_inject = trainer._accelerator_connector.use_distributed_sampler
    if (sampler := own_sampler(loader)) is not None:
        _tell_ranks(sampler, ranks, patches, may_inject=may_inject)
        return loader
    source = sampler_of(loader)
    if isinstance(source, DistributedSampler):
        _stop_padding(source, getattr(source, "dataset", loader.dataset), patches)
        return loader
    if not may_inject:
        return loader
    if isinstance(source, ShardSampler):  # a CombinedLoader keeps the loaders of an earlier run
        source = source.source
    elif ranks.is_alone and not (is_plain(loader) and type(source) in _SHUFFLERS and _SEED_VARIABLE in os.environ):
        return loader  # one device needs a new sampler only to shuffle as several would
    if source is None:  # a batch sampler that hides its sampler: choose as Lightning does
        source = RandomSampler(loader.sampler) if stage == RunningStage.TRAINING else loader.sampler  # type: ignore[arg-type]

    seed = int(os.getenv(_SEED_VARIABLE, 0)) + (index << 32)  # Lightning's seeds have 32 bits
    sampler = ShardSampler(source, rank=ranks.rank, size=ranks.size, seed=seed)
    if is_plain(loader):
        return _with_sampler(loader, sampler)
    return package_of(trainer).utilities.data._update_dataloader(loader, sampler, mode=stage)


def own_sampler(loader: Any) -> Any:
    """The loader's batch sampler if it is one of ``lit_loss.data``'s, which shard themselves; else None."""
    sampler = getattr(loader, "batch_sampler", None)
    return sampler if hasattr(sampler, "_trainer_ranks") else None


def order_digests(loaders: list[Any]) -> list[int | None]:
    """For each loader, a fingerprint of the order that was sharded, or None if we did not shard it."""
    samplers = [sampler_of(loader) if isinstance(loader, DataLoader) else None for loader in loaders]
    return [getattr(sampler, "_order_digest", None) for sampler in samplers]


def shared_orders(loaders: list[Any]) -> list[int | None]:
    """For each loader, a fingerprint that the ranks must have in common for their shares to fit together.

    Our own samplers and streams cover more with it than with the digest that checkpoints hold, such as their packs.
    """
    dealers = [getattr(loader, "batch_sampler", loader) for loader in loaders]
    pairs = zip(dealers, order_digests(loaders), strict=True)
    return [getattr(dealer, "_shared_order", digest) for dealer, digest in pairs]


def dealt_batch_size(loaders: list[Any], ranks: Ranks) -> int | None:
    """The batch size, if there is one loader, and its rows go to the ranks in turn and are batched as they come."""
    if len(loaders) != 1 or type(getattr(loaders[0], "batch_sampler", None)) is not BatchSampler:
        return None
    is_dealt = ranks.size == 1 or type(sampler_of(loaders[0])) in (ShardSampler, DistributedSampler)
    return loaders[0].batch_sampler.batch_size if is_dealt else None


def forget_orders(loaders: list[Any]) -> None:
    """Make the samplers that we injected draw this epoch's order anew, from their generators as they are now."""
    for sampler in (sampler_of(loader) for loader in loaders if isinstance(loader, DataLoader)):
        if isinstance(sampler, ShardSampler):
            sampler.set_epoch(sampler.epoch)


def _tell_ranks(sampler: Any, ranks: Ranks, patches: Patches, *, may_inject: bool) -> None:
    if may_inject and (sampler.num_replicas, sampler.rank) not in ((None, None), (ranks.size, ranks.rank)):
        raise ValueError(
            f"The {type(sampler).__name__} has rank={sampler.rank} and num_replicas={sampler.num_replicas}, but this "
            f"is rank {ranks.rank} of {ranks.size}, so rows would be repeated or lost. Leave both out or, if each rank "
            "has its own data, set Trainer(use_distributed_sampler=False)."
        )
    patches.set(sampler, "_trainer_ranks", (ranks.rank, ranks.size))


def sampler_of(loader: DataLoader) -> Any:
    return loader.sampler if loader.batch_sampler is None else getattr(loader.batch_sampler, "sampler", None)


def is_plain(loader: Any) -> bool:
    return type(loader) is DataLoader and (loader.batch_sampler is None or type(loader.batch_sampler) is BatchSampler)


def _with_sampler(loader: Any, sampler: ShardSampler) -> DataLoader:
    # Lightning's `_update_dataloader` drops the batch size of a BatchSampler that the user passed in.
    batches = loader.batch_sampler
    batches = None if batches is None else BatchSampler(sampler, batches.batch_size, batches.drop_last)
    clone = copy.copy(loader)
    vars(clone).update(sampler=sampler, batch_sampler=batches, _iterator=None)
    return clone


def _stop_padding(sampler: Any, dataset: Any, patches: Patches) -> None:
    """DistributedSampler repeats rows until it has ``total_size`` of them."""
    rows = len(dataset)
    if rows < getattr(sampler, "total_size", 0) < rows + sampler.num_replicas:
        patches.set(sampler, "total_size", rows)
        patches.set(sampler, "num_samples", len(range(sampler.rank, rows, sampler.num_replicas)))
