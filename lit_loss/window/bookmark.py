"""Resuming: noting the position after each update, and taking a checkpoint's up again.

A checkpoint holds the weights as of the last update, wherever it was saved. So the position is that update's too: what
was read ahead, and the part of a window whose gradients are lost, are read again. A window that has further
updates to serve is saved as it was prepared.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.rank_zero import rank_zero_warn
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lit_loss.functional.floats import as_float64
from lit_loss.window.loaders import batches_of
from lit_loss.window.progress import Position, RankPosition, progress_of
from lit_loss.window.randomness import random_state, set_random_state
from lit_loss.window.reuse import Reuse
from lit_loss.window.run import Run
from lit_loss.window.samplers import forget_orders, order_digests, own_sampler
from lit_loss.window.stream import Stream, batch_limit


class Bookmark:
    """Its methods that take ``original`` wrap those of Lightning's loops."""

    def __init__(self, run: Run) -> None:
        self._run, self._trainer = run, run.trainer
        self._progress = progress_of(run.trainer)
        self._progress.loaded = None  # an earlier run's, which stopped before it began
        self._stream: Stream | None = None

    def save_loop(self, original: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Lightning's own entry, for a stock Trainer, must not show the loaders as they have been read ahead."""
        state, current = original(), self._progress.current
        if current is not None and "combined_loader" in state:
            state["combined_loader"] = current[1].loader_states if current[0].batches else []
        return state

    def load_loops(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Put Lightning's loops at the start of the position's epoch.

        Left alone, they would drop the rest of an epoch that ``max_steps`` cut short, and go on inside a window.
        """
        self._progress.current = None
        original(*args, **kwargs)
        saved, fit_loop = self._progress.loaded, self._trainer.fit_loop
        if saved is None:
            return
        epoch_loop = fit_loop.epoch_loop
        for tracker, number in (
            (fit_loop.epoch_progress.total, saved["epoch"]),
            (fit_loop.epoch_progress.current, saved["epoch"]),
            (epoch_loop.batch_progress.total, saved["total_batches"]),
        ):
            tracker.reset()
            tracker.increment_by(number)
        epoch_loop._batches_that_stepped = self._trainer.global_step
        fit_loop._combined_loader_states_to_load = []
        for loop in (fit_loop, epoch_loop, epoch_loop.val_loop):
            loop.on_iteration_done()  # which clears their notes of a restart

    def enter_epoch(self, original: Callable[[], None]) -> None:
        """Move on to the position's batch. By now the epoch's hooks have set the accumulation."""
        original()
        saved, epoch_loop = self._progress.loaded, self._trainer.fit_loop.epoch_loop
        if saved is None:
            return
        if metrics := saved.pop("plateau_metrics", None):
            self._trainer._logger_connector._callback_metrics.update({k: as_float64(v) for k, v in metrics.items()})
            epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        epoch_loop.batch_progress.current.increment_by(self._batches_to_pass(saved))

    def leave_epoch(self, original: Callable[[], None]) -> None:
        """An epoch can also end without an update: when it is empty, or when a hook returns -1."""
        fit_loop, current = self._trainer.fit_loop, self._progress.current
        is_over = fit_loop.epoch_loop.batch_progress.is_last_batch or fit_loop._data_fetcher.done
        if is_over and current is not None and current[0].epoch == self._trainer.current_epoch:
            self._note_end_of_epoch(*current)
        original()

    def held(self) -> dict[str, Any] | None:
        """A copy, on the host, of the window that the last update left for the next."""
        current = self._progress.current
        own = self._own_loaded_position() if self._progress.loaded is not None or current is None else current[1]
        if own is None or own.held is None:
            rank_zero_warn(
                "The checkpoint is from between two updates on the same rollouts, but has none for this layout, so "
                "they are drawn again by the current weights. To carry on exactly in any layout, save at a multiple of "
                f"{self._reuse.uses} updates."
            )
            return None
        return apply_to_collection(own.held, Tensor, lambda values: values.to("cpu", copy=True))

    def open_stream(self, served: int) -> Stream:
        """This rank's batches of the epoch, after the first ``served``."""
        loaders, device = self._loaders, self._trainer.strategy.root_device
        self._run.patches.require_call(self._trainer.fit_loop.epoch_loop, "reset")
        if self._progress.loaded is not None:
            self._run.patches.require_call(self._trainer.fit_loop, "load_state_dict")
        own = self._own_loaded_position()
        is_loaded = self._progress.loaded is None or (own is not None and bool(own.loader_states))
        has_state = self._is_stateful and is_loaded
        if self._takes_all_states:
            has_state = self._load_all_states()
        if own is not None:
            if not has_state:
                self._start_persistent_workers()
            elif not self._takes_all_states:
                loaders._load_state_dicts(own.loader_states)
                if not served:
                    self._finish_previous_epoch(own)
            set_random_state(own.random_at_start, device, loaders.flattened)
            forget_orders(loaders.flattened)
        at_start = random_state(device, loaders.flattened)
        # Asked for now, since this rank may get no batch before the next checkpoint.
        states = copy.deepcopy(loaders._state_dicts()) if self._takes_all_states and has_state else None
        read = self._reuse.batches_read(served, is_held=own is not None and own.held is not None)
        self._stream = self._stream_after(read, is_there_already=has_state)
        if own is not None and served:
            torch.set_rng_state(own.random_before_ahead.cpu())
        self._stream.read_ahead()
        if own is not None and served:
            set_random_state(own.random, device)
        digests = order_digests(loaders.flattened)
        if served and self._progress.loaded is not None:
            self._warn_of_another_order(digests)

        before = own if self._progress.current is None else self._progress.current[1]
        own = RankPosition([], False, digests, at_start, random_state(device), self._stream.random_before_ahead)
        if before is not None:
            own = replace(own, loader_states=before.loader_states, is_exhausted=before.is_exhausted, held=before.held)
        own = own if states is None else replace(own, loader_states=states)
        self._progress.current, self._progress.loaded = (self._position(served), own), None
        return self._stream

    def note_update(self, loader_states: list[Any] | None, *, ends_epoch: bool) -> None:
        """``loader_states`` are as of this rank's last batch in the window; None if it had none."""
        assert self._progress.current is not None
        assert self._stream is not None
        old, own = self._progress.current
        served = self._trainer.fit_loop.epoch_loop.batch_progress.current.ready
        position = replace(self._position(served), updates=old.updates + 1)
        random = random_state(self._trainer.strategy.root_device)
        held = self._trainer.fit_loop._data_fetcher.window.held
        own = replace(own, random=random, random_before_ahead=self._stream.random_before_ahead, held=held)
        self._progress.current = position, own if loader_states is None else replace(own, loader_states=loader_states)
        if ends_epoch:
            self._note_end_of_epoch(*self._progress.current)

    def _note_end_of_epoch(self, position: Position, own: RankPosition) -> None:
        at_start = random_state(self._trainer.strategy.root_device, self._loaders.flattened)
        is_exhausted = self._stream is not None and self._stream.is_exhausted
        own = replace(own, is_exhausted=is_exhausted, random_at_start=at_start, held=None)
        self._progress.current = replace(position, epoch=position.epoch + 1, batches=0, updates=0), own

    @property
    def _loaders(self) -> CombinedLoader:
        return self._trainer.fit_loop._combined_loader

    @property
    def _length(self) -> int | None:
        return self._trainer.fit_loop._data_fetcher.length

    @property
    def _reuse(self) -> Reuse:
        return self._trainer.fit_loop._data_fetcher.reuse

    @property
    def _is_stateful(self) -> bool:
        return all(hasattr(loader, "load_state_dict") for loader in self._loaders.flattened)

    @property
    def _takes_all_states(self) -> bool:
        """Whether the loaders find their place in any layout, given the states of all the ranks that saved."""
        return all(hasattr(loader, "_load_states") for loader in self._loaders.flattened)

    def _all_states(self, saved: dict[str, Any]) -> list[Any]:
        states = [rank["loader_states"] for rank in saved["ranks"] or ()]
        return states if self._takes_all_states and all(states) else []

    def _load_all_states(self) -> bool:
        if self._progress.loaded is None:
            return True
        states = self._all_states(self._progress.loaded)
        for index, loader in enumerate(self._loaders.flattened if states else ()):
            loader._load_states([of_rank[index] for of_rank in states])
        return bool(states)

    def _position(self, served: int) -> Position:
        trainer = self._trainer
        accumulation, total = trainer.accumulate_grad_batches, trainer.fit_loop.epoch_loop.batch_progress.total.ready
        layout = self._run.ranks.size, self._length, accumulation, self._reuse.uses
        return Position(trainer.current_epoch, served, served // accumulation, total, *layout)

    def _own_loaded_position(self) -> RankPosition | None:
        saved, ranks = self._progress.loaded, self._run.ranks
        if saved is None or saved["ranks"] is None or saved["world_size"] != ranks.size:
            return None
        own = RankPosition(**saved["ranks"][ranks.rank])
        return own if self._is_same_layout(saved) else replace(own, loader_states=[], held=None)

    def _is_same_layout(self, saved: dict[str, Any]) -> bool:
        reuse = self._reuse
        is_tied = reuse.uses > 1 or self._takes_all_states
        if saved.get("uses", 1) != reuse.uses or (
            is_tied and saved["accumulation"] != self._trainer.accumulate_grad_batches
        ):
            return False
        return (saved["world_size"], saved["loader_length"]) == (self._run.ranks.size, self._length)

    def _batches_to_pass(self, saved: dict[str, Any]) -> int:
        """In another layout, the same updates hold the same rows if the global batch is kept."""
        accumulation = self._trainer.accumulate_grad_batches
        if not saved["batches"] or self._is_same_layout(saved):
            return saved["batches"]
        if self._all_states(saved):
            return math.ceil(saved["updates"] / saved.get("uses", 1)) * self._reuse.uses * accumulation
        if self._length and saved["loader_length"] and saved.get("uses", 1) == self._reuse.uses:
            updates, saved_updates = self._length / accumulation, saved["loader_length"] / saved["accumulation"]
            if math.ceil(updates) == math.ceil(saved_updates):
                return saved["updates"] * accumulation
        rank_zero_warn(
            f"The checkpoint is from inside epoch {saved['epoch']}, but the data or the global batch has changed, so "
            "that epoch starts over and repeats rows. To carry on exactly, keep the data and the rows of an update."
        )
        return 0

    def _start_persistent_workers(self) -> None:
        """Starting them draws a seed, which an unbroken run drew in its first epoch only."""
        if self._trainer.current_epoch and not self._trainer.reload_dataloaders_every_n_epochs:
            for loader in self._loaders.flattened:
                if getattr(loader, "persistent_workers", False):
                    iter(loader)

    def _finish_previous_epoch(self, own: RankPosition) -> None:
        """A loader's state may outlast an epoch, so let it end that epoch as it did the first time."""
        for loader in self._loaders.flattened:
            batches = iter(loader)
            if own.is_exhausted:
                next(batches, None)

    def _stream_after(self, served: int, *, is_there_already: bool) -> Stream:
        trainer, loaders, is_stateful = self._trainer, self._loaders, self._is_stateful
        sampler = own_sampler(loaders.flattened[0]) if len(loaders.flattened) == 1 else None
        if served and sampler is not None and not is_stateful:
            sampler._skip(served)
            is_there_already = True
        passed = served if is_there_already else 0
        planned = self._reuse.loader_batches
        stream = Stream(
            batches_of(loaders),
            limit=batch_limit(trainer.limit_train_batches, planned) - passed,
            planned=planned - passed,
            limit_name="limit_train_batches",
            loader_state=lambda: copy.deepcopy(loaders._state_dicts()) if is_stateful else [],
        )
        stream.drop(served - passed)
        return stream

    def _warn_of_another_order(self, digests: list[int | None]) -> None:
        saved = (self._progress.loaded or {}).get("ranks") or [{"order_digests": []}]
        if any(
            None not in pair and pair[0] != pair[1] for pair in zip(saved[0]["order_digests"], digests, strict=False)
        ):
            rank_zero_warn(
                "The loader's order is not that of the run that saved the checkpoint, so the rest of this epoch "
                "repeats some rows and misses others. Resume with the same seed and the same data."
            )
