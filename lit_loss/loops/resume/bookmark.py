"""Resuming: noting the position after each update, and taking a checkpoint's up again.

A checkpoint holds the weights as of the last update, wherever it was saved. So the position is that update's too: what
was read ahead, and the part of a window whose gradients are lost, are read again. A window that has further
updates to serve is saved as it was prepared.
"""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.rank_zero import rank_zero_warn
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lit_loss.loops.resume.batching import batching_of
from lit_loss.loops.resume.dealers import dealer_of
from lit_loss.loops.resume.opening import Opening, own_position
from lit_loss.loops.resume.place import Place
from lit_loss.loops.resume.progress import Position, RankPosition, progress_of
from lit_loss.loops.resume.randomness import random_state
from lit_loss.loops.resume.resumed_epoch import ResumedEpoch
from lit_loss.loops.reuse import Reuse
from lit_loss.loops.run import Run
from lit_loss.loops.stream import Stream


class Bookmark:
    """Its methods that take ``original`` wrap those of Lightning's loops."""

    def __init__(self, run: Run) -> None:
        self._run, self._trainer = run, run.trainer
        self._progress = progress_of(run.trainer)
        self._progress.loaded = None  # an earlier run's, which stopped before it began
        self._stream: Stream | None = None
        self._place = Place(None)  # at which the current epoch was opened
        self.resumed = ResumedEpoch(run, self._progress)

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
        epoch_loop = fit_loop.epoch_loop
        if saved is None:
            if epoch_loop.batch_progress.total.ready:  # stock Lightning has trained it
                return
            saved = {"epoch": 0, "total_batches": 0}
        for tracker, number in (
            (fit_loop.epoch_progress.total, saved["epoch"]),
            (fit_loop.epoch_progress.current, saved["epoch"]),
            (epoch_loop.batch_progress.total, saved["total_batches"]),
        ):
            tracker.reset()
            tracker.increment_by(number)
        epoch_loop._batches_that_stepped = saved.get("windows", self._trainer.global_step)
        fit_loop._combined_loader_states_to_load = []
        for loop in (fit_loop, epoch_loop, epoch_loop.val_loop):
            loop.on_iteration_done()  # which clears their notes of a restart

    def enter_epoch(self, original: Callable[[], None]) -> None:
        """Move on to the position's batch. By now the epoch's hooks have set the accumulation."""
        original()
        if self.resumed.is_pending:
            place = self.resumed.find_place(self._trainer.accumulate_grad_batches)
            self._trainer.fit_loop.epoch_loop.batch_progress.current.increment_by(place.served)

    def leave_epoch(self, original: Callable[[], None]) -> None:
        """An epoch can also end without an update: when it is empty, or when a hook returns -1."""
        fit_loop, current = self._trainer.fit_loop, self._progress.current
        is_over = fit_loop.epoch_loop.batch_progress.is_last_batch or fit_loop._data_fetcher.done
        if is_over and current is not None and current[0].epoch == self._trainer.current_epoch:
            self._note_end_of_epoch(*current)
        original()
        self.resumed.leave()

    def held(self) -> dict[str, Any] | None:
        """A copy, on the host, of the window that the last update left for the next."""
        current = self._progress.current
        own = own_position(self._run, self._progress.loaded, self.resumed.place) if current is None else current[1]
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
        run, saved, current = self._run, self._progress.loaded, self._progress.current
        run.patches.require_call(self._trainer.fit_loop.epoch_loop, "reset")
        if saved is None:
            self._place = Place(batching_of(dealer_of(self._loaders.flattened, run.ranks), run.ranks.size), served)
        else:
            run.patches.require_call(self._trainer.fit_loop, "load_state_dict")
            self._place = self.resumed.place
        self._stream, own = Opening(run, self._reuse, self._place, saved).open(None if current is None else current[1])
        if saved is not None:
            self.resumed.begin(saved, own.order_digests)
        self._progress.current, self._progress.loaded = (self._position(served), own), None
        return self._stream

    def note_update(self) -> None:
        assert self._progress.current is not None
        assert self._stream is not None
        old, own = self._progress.current
        served = self._trainer.fit_loop.epoch_loop.batch_progress.current.ready
        position = replace(self._position(served), updates=old.updates + 1, windows=old.windows + 1)
        random = random_state(self._trainer.strategy.root_device)
        reader = self._trainer.fit_loop._data_fetcher
        own = replace(own, random=random, random_before_ahead=self._stream.random_before_ahead, held=reader.held)
        own = replace(own, has_dropped=self._stream.has_dropped)
        if reader.loader_states is not None:
            own = replace(own, loader_states=reader.loader_states)
        self._progress.current = position, own
        if reader.ends_epoch:
            self._note_end_of_epoch(*self._progress.current)

    def _note_end_of_epoch(self, position: Position, own: RankPosition) -> None:
        at_start = random_state(self._trainer.strategy.root_device, self._loaders.flattened)
        is_exhausted = self._stream is not None and self._stream.is_exhausted
        states = [] if position.legs else own.loader_states  # a state from after legs would not fit a whole epoch
        own = replace(own, loader_states=states, is_exhausted=is_exhausted, random_at_start=at_start)
        position = replace(position, epoch=position.epoch + 1, batches=0, updates=0, legs=[], first_batch=0)
        self._progress.current = position, replace(own, held=None, has_dropped=False)

    @property
    def _loaders(self) -> CombinedLoader:
        return self._trainer.fit_loop._combined_loader

    @property
    def _reuse(self) -> Reuse:
        return self._trainer.fit_loop._data_fetcher.reuse

    def _position(self, served: int) -> Position:
        trainer, place = self._trainer, self._place
        return Position(
            epoch=trainer.current_epoch,
            batches=served,
            updates=served // trainer.accumulate_grad_batches,
            total_batches=trainer.fit_loop.epoch_loop.batch_progress.total.ready,
            world_size=self._run.ranks.size,
            loader_length=trainer.fit_loop._data_fetcher.length,
            accumulation=trainer.accumulate_grad_batches,
            uses=self._reuse.uses,
            batching=None if place.batching is None else asdict(place.batching),
            legs=place.legs,
            first_batch=place.first_batch,
            windows=trainer.fit_loop.epoch_loop._batches_that_stepped,
        )
