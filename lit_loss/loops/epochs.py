"""An epoch of windows: how long it is, when it is over, and when it validates."""

import math
import time
from collections.abc import Callable
from typing import Any

from lit_loss.loops.loaders import set_up_data
from lit_loss.loops.resume.bookmark import Bookmark
from lit_loss.loops.resume.randomness import random_state, set_random_state
from lit_loss.loops.reuse import Reuse, uses_of
from lit_loss.loops.run import Run
from lit_loss.loops.stops import Stops
from lit_loss.loops.training import WindowReader, window_of
from lit_loss.patches import Patches, require
from lit_loss.window.numbers import Maxima


class Epochs:
    """Each method wraps one of Lightning's, which it takes as ``original``."""

    def __init__(self, run: Run, bookmark: Bookmark, stops: Stops) -> None:
        self._run, self._bookmark, self._stops = run, bookmark, stops
        self._trainer, self._fit_loop = run.trainer, run.trainer.fit_loop

    def set_up_data(self, original: Callable[[], None]) -> None:
        run, trainer, fit_loop = self._run, self._trainer, self._fit_loop
        with Patches() as patches:
            if uses_of(trainer) > 1 and isinstance(getattr(trainer, "val_check_interval", None), int):
                # Lightning would check the interval against the loader's length, before reuse lengthens the epoch.
                patches.set(trainer, "check_val_every_n_epoch", None)
            lengths = set_up_data(run, fit_loop, original)
        if lengths:
            if trainer.num_training_batches:
                require(trainer, "val_check_batch")
            reuse = Reuse.plan(run)
            fit_loop._data_fetcher = WindowReader(run, lengths, self._bookmark, self._stops, reuse)
            interval = getattr(trainer, "val_check_interval", None)  # absent when validation goes by the clock
            if isinstance(interval, float) and interval == 1.0:
                trainer.val_check_batch = math.inf  # validate after the last batch, wherever `len()` says that is
        # Lightning forgets to, if `estimated_stepping_batches` built the loaders before the checkpoint was read.
        fit_loop._load_combined_loader_states()
        self._bookmark.resumed.find_place_early()

    def is_over(self, original: Callable[[], bool]) -> bool:
        if window_of(self._run) is None and not self._bookmark.resumed.is_pending:
            return original()
        return self._fit_loop.epoch_loop.batch_progress.is_last_batch

    def should_validate(self, original: Callable[[Any], bool], fetcher: Any) -> bool:
        trainer, ranks = self._trainer, self._run.ranks
        is_lengthened = uses_of(trainer) > 1 and trainer.val_check_batch == math.inf
        if is_lengthened or self._bookmark.resumed.validates_at_its_end():
            with Patches() as for_now:  # Lightning would take the limit on batches read for the end of the epoch
                for_now.set(trainer, "limit_train_batches", 1.0)
                for_now.set(trainer, "val_check_batch", math.inf)
                return original(fetcher)
        if trainer._val_check_time_interval is None or ranks.is_alone:
            return original(fetcher)
        # Each rank has its own clock, so they decide together, once per window.
        if self._fit_loop._should_accumulate():
            return False
        found = ranks.reduce("timing validation", lambda: {"any": Maxima(is_due=(bool(original(fetcher)),))})
        return found["any"]["is_due"][0]

    def validate(self, original: Callable[[], Any]) -> Any:
        started_at, device = time.perf_counter(), self._run.ranks.device
        before = random_state(device)
        results = original()
        set_random_state(before, device)  # or a run that resumes past this validation would get other dropout
        if (window := window_of(self._run)) is not None:  # validation inside a window is not training time
            window.started_at += time.perf_counter() - started_at
        return results
