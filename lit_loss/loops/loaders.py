"""Letting Lightning plan an epoch that is equally long on every rank, without touching the data."""

from collections.abc import Callable, Iterator
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.utilities import CombinedLoader

from lit_loss.loops.compat.packages import package_of, refuse_other_package
from lit_loss.loops.run import Run
from lit_loss.loops.samplers import shard_loader
from lit_loss.patches import Patches, not_called, require


class StandInLoader:
    """Takes a loader's place while Lightning sets up a loop.

    It has the length that the ranks agreed on, so ``max_batches``, ``val_check_batch`` and Lightning's own checks come
    out the same everywhere. It yields nothing, so the first real fetch is the reader's, where errors are shared.
    """

    loader: Any
    length: int | None

    def __init__(self, loader: Any, length: int | None) -> None:
        # A protocol check may not consult `__getattr__`.
        stateful = {name: getattr(loader, name) for name in ("state_dict", "load_state_dict") if hasattr(loader, name)}
        vars(self).update(stateful, loader=loader, length=length)

    def __reduce__(self) -> Any:  # as this class, since a subclass that bears the loader's name cannot be pickled
        return StandInLoader, (self.loader, self.length)

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("The loader has no length on at least one rank.")
        return self.length

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("loader"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.loader, name, value)


def set_up_data(run: Run, loop: Any, setup_data: Callable[[], None]) -> list[int | None]:
    """Run a loop's ``setup_data`` on sharded stand-ins. Returns each new loader's length, on its longest rank."""
    trainer, source, before = run.trainer, loop._data_source, loop._combined_loader
    sharded: list[Any] = []
    agreed: list[int | None] = []

    def request(original: Callable[[], Any]) -> Any:
        return run.ranks.each(f"calling {source.name}", original)

    def shard(loader: Any, shuffle: bool, mode: Any) -> Any:
        def own_share() -> Any:
            refuse_other_package(trainer, [loader])
            return shard_loader(loader, mode, trainer, run.ranks, run.patches, index=len(sharded))

        sharded.append(run.ranks.each("sharding", own_share))
        return sharded[-1]

    def stand_in(original: Callable[[Any], Any], loader: Any) -> StandInLoader:
        loader = original(loader)
        package_of(trainer).trainer.connectors.data_connector._worker_check(trainer, loader, source.name)
        lengths = run.ranks.gather(f"measuring {source.name}", lambda: sized_len(loader))
        agreed.append(longest(lengths))
        return type(type(loader).__name__, (StandInLoader,), {})(loader, agreed[-1])  # Lightning's warnings name it

    with Patches() as patches:
        patches.wrap(source, "dataloader", request)
        patches.set(trainer._data_connector, "_prepare_dataloader", shard)
        patches.wrap(trainer.strategy, "process_dataloader", stand_in)
        try:
            setup_data()
        finally:
            if loop._combined_loader is not None:
                _restore_loaders(loop._combined_loader)
    if loop._combined_loader is not before or agreed or sharded:
        require(loop._combined_loader, "_mode")
        if len(sharded) != len(loop._combined_loader.flattened):
            raise not_called(trainer._data_connector, "_prepare_dataloader")
        if len(agreed) != len(sharded):
            raise not_called(trainer.strategy, "process_dataloader")
    return agreed


def longest(lengths: list[int | None]) -> int | None:
    """None if any length is unknown."""
    return None if None in lengths else max(length or 0 for length in lengths)


def without_fetching(loaders: CombinedLoader, start_loop: Callable[[], None]) -> None:
    """Run a part of Lightning that would start iterating over the loaders."""
    loaders.flattened = [StandInLoader(loader, sized_len(loader)) for loader in loaders.flattened]
    try:
        start_loop()
    finally:
        _restore_loaders(loaders)


def batches_of(loaders: CombinedLoader) -> Iterator[Any]:
    """The batches of loaders that are read side by side. The loaders start at once."""
    is_empty = {sized_len(loader) == 0 for loader in loaders.flattened}
    if loaders._mode == "max_size_cycle" and len(is_empty) > 1:
        raise ValueError(
            "One of the combined loaders has no batch on this rank, so it cannot be cycled and the others' rows would "
            'be lost. Give it at least one row per rank, or use CombinedLoader(mode="max_size").'
        )
    return (batch for batch, _, _ in loaders)


def _restore_loaders(loaders: CombinedLoader) -> None:
    if any(isinstance(member, StandInLoader) for member in loaders.flattened):
        loaders.flattened = [member.loader for member in loaders.flattened]
