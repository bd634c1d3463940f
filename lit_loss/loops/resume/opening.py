"""Starting this rank's loaders at a place in an epoch, with the states that a checkpoint has for them."""

import copy
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch.utilities import CombinedLoader

from lit_loss.loops.loaders import batches_of
from lit_loss.loops.resume.dealers import dealer_of
from lit_loss.loops.resume.place import Place
from lit_loss.loops.resume.progress import RankPosition
from lit_loss.loops.resume.randomness import random_state, set_generators, set_random_state
from lit_loss.loops.reuse import Reuse
from lit_loss.loops.run import Run
from lit_loss.loops.samplers import forget_orders, order_digests, own_sampler
from lit_loss.loops.stream import Stream, batch_limit
from lit_loss.patches import Patches


def takes_all_states(loaders: CombinedLoader) -> bool:
    """Whether the loaders find their place in any layout, given the states of all the ranks that saved."""
    return all(hasattr(loader, "_load_states") for loader in loaders.flattened)


def all_states(loaders: CombinedLoader, saved: dict[str, Any]) -> list[list[Any]]:
    """For such loaders, each rank's states if the checkpoint has them all. Otherwise empty."""
    states = [rank["loader_states"] for rank in saved["ranks"] or ()]
    return states if takes_all_states(loaders) and all(states) else []


class Opening:
    """``saved`` is the position of the checkpoint that is being taken up, if any."""

    def __init__(self, run: Run, reuse: Reuse, place: Place, saved: dict[str, Any] | None) -> None:
        self._run, self._reuse, self._place, self._saved = run, reuse, place, saved
        self._loaders: CombinedLoader = run.trainer.fit_loop._combined_loader
        self._device = run.trainer.strategy.root_device
        self._is_stateful = all(hasattr(loader, "load_state_dict") for loader in self._loaders.flattened)
        self._own = own_position(run, saved, place)

    def open(self, before: RankPosition | None) -> tuple[Stream, RankPosition]:
        """The stream, and this rank's position. ``before`` is its position at the end of the previous epoch."""
        loaders, place, own = self._loaders, self._place, self._own
        has_state = self._load_states()
        self._restore_order()
        at_start = random_state(self._device, loaders.flattened)
        before = before or own
        states = [] if before is None else before.loader_states
        if has_state and takes_all_states(loaders):  # now, since this rank may get no batch before the next save
            states = self._states()

        read = self._reuse.batches_read(place.served, is_held=own is not None and own.held is not None)
        with Patches() as until_started:
            if place.legs:
                dealer_of(loaders.flattened, self._run.ranks)._start_after(place.legs, until_started)
            stream = self._stream(read, is_there_already=has_state)
            if own is not None and read > place.first_batch:  # otherwise the sampler has yet to draw its order
                torch.set_rng_state(own.random_before_ahead.cpu())
                stream.has_dropped |= own.has_dropped
            stream.read_ahead()
        if own is not None and place.is_inside_epoch:
            set_random_state(own.random, self._device)

        return stream, RankPosition(
            loader_states=states,
            is_exhausted=before is not None and before.is_exhausted,
            order_digests=order_digests(loaders.flattened),
            random_at_start=at_start,
            random=random_state(self._device),
            random_before_ahead=stream.random_before_ahead,
            held=None if before is None else before.held,
            has_dropped=stream.has_dropped,
        )

    def _load_states(self) -> bool:
        """Whether the loaders are at the place by a state of their own."""
        loaders, own = self._loaders, self._own
        if self._saved is None:
            return self._is_stateful
        if takes_all_states(loaders):
            states = all_states(loaders, self._saved)
            for loader, of_each_rank in zip(loaders.flattened, zip(*states, strict=True), strict=False):
                loader._load_states(list(of_each_rank))
            return bool(states)
        if own is None or not (self._is_stateful and own.loader_states):
            self._start_persistent_workers()
            return False
        loaders._load_state_dicts(own.loader_states)
        if not self._place.is_inside_epoch:
            self._finish_previous_epoch(own)
        return True

    def _restore_order(self) -> None:
        """Put what the loaders shuffle with back to the epoch's start."""
        loaders, batching = self._loaders.flattened, self._place.batching
        if self._own is not None:
            set_random_state(self._own.random_at_start, self._device, loaders)
        elif self._saved is not None and self._saved["ranks"] and batching is not None and batching.order:
            set_generators(self._saved["ranks"][0]["random_at_start"], loaders)  # one order, so alike on all ranks
        else:
            return
        forget_orders(loaders)

    def _start_persistent_workers(self) -> None:
        """Start them before the random state is restored, since starting draws a seed, in a run's first epoch only."""
        trainer = self._run.trainer
        if trainer.current_epoch and not trainer.reload_dataloaders_every_n_epochs:
            for loader in self._loaders.flattened:
                if getattr(loader, "persistent_workers", False):
                    iter(loader)

    def _finish_previous_epoch(self, own: RankPosition) -> None:
        """A loader's state may outlast an epoch, so let it end that epoch as it did the first time."""
        for loader in self._loaders.flattened:
            batches = iter(loader)
            if own.is_exhausted:
                next(batches, None)

    def _states(self) -> list[Any]:
        return copy.deepcopy(self._loaders._state_dicts()) if self._is_stateful else []

    def _stream(self, read: int, *, is_there_already: bool) -> Stream:
        loaders, place, own = self._loaders, self._place, self._own
        sampler = own_sampler(loaders.flattened[0]) if len(loaders.flattened) == 1 else None
        if sampler is not None and not self._is_stateful and not (own is not None and own.has_dropped):
            sampler._skip(read - place.first_batch)
            is_there_already = True
        passed = read if is_there_already else place.first_batch
        planned = self._reuse.loader_batches
        stream = Stream(
            batches_of(loaders),
            limit=batch_limit(self._run.trainer.limit_train_batches, planned) - passed,
            planned=(planned if place.length is None else place.length) - passed,
            limit_name="limit_train_batches",
            loader_state=self._states,
        )
        stream.drop(read - passed)
        return stream


def own_position(run: Run, saved: dict[str, Any] | None, place: Place) -> RankPosition | None:
    """What still applies of this rank's part of a checkpoint."""
    if saved is None or saved["ranks"] is None or saved["world_size"] != run.ranks.size:
        return None
    own = RankPosition(**saved["ranks"][run.ranks.rank])
    return own if place.keeps_batches else replace(own, loader_states=[], held=None)
