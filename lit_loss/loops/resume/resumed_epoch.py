"""The epoch in which a run resumes. If the layout has changed, so do that epoch's length and the run's last step."""

from dataclasses import replace
from typing import Any

from lightning.pytorch.utilities.rank_zero import rank_zero_warn

from lit_loss.loops.plan import FollowsResumption, Resumption, accumulation_in, windows_in
from lit_loss.loops.resume.dealers import dealer_of
from lit_loss.loops.resume.opening import all_states, takes_all_states
from lit_loss.loops.resume.place import Place, PlaceFinder
from lit_loss.loops.resume.progress import Progress
from lit_loss.loops.reuse import Reuse, served_batches
from lit_loss.loops.run import Run
from lit_loss.loops.stream import batch_limit


class ResumedEpoch:
    def __init__(self, run: Run, progress: Progress) -> None:
        self._run, self._trainer, self._progress = run, run.trainer, progress
        self.place = Place(None)
        self._found_for: tuple[Any, ...] = ()

    @property
    def is_pending(self) -> bool:
        return self._progress.loaded is not None

    def find_place_early(self) -> None:
        """Call before the epoch's hooks, since a progress bar reads the length in one."""
        saved = self._progress.loaded
        if saved is not None and hasattr(self._trainer.fit_loop._data_fetcher, "reuse"):
            self.find_place(accumulation_in(self._trainer, saved["epoch"]))

    def find_place(self, accumulation: int) -> Place:
        """Find the place for this accumulation, and tell Lightning the epoch's length."""
        saved, ranks, fit_loop = self._progress.loaded, self._run.ranks, self._trainer.fit_loop
        assert saved is not None
        loaders, fetcher = fit_loop._combined_loader, fit_loop._data_fetcher
        if self._found_for != (id(saved), fetcher, accumulation):  # replaying packed legs takes time
            self._found_for = id(saved), fetcher, accumulation
            finder = PlaceFinder(
                saved=saved,
                dealer=dealer_of(loaders.flattened, ranks),
                world_size=ranks.size,
                length=fetcher.length,
                reuse=replace(self._reuse, accumulation=accumulation),
                takes_all_states=takes_all_states(loaders),
                has_all_states=bool(all_states(loaders, saved)),
            )
            self.place = ranks.gather("resuming", finder.find)[0]  # the saved position is the first rank's, too
        if self.place.length is not None:
            limit = batch_limit(self._trainer.limit_train_batches, self._reuse.loader_batches)
            # At least 1, since Lightning takes an epoch without batches for the end of the run.
            fit_loop.max_batches = max(self._served(min(self.place.length, limit)), 1)
        return self.place

    def begin(self, saved: dict[str, Any], digests: list[int | None]) -> None:
        """Once the loaders have started, warn of what is not exact, and tell the schedulers where the epoch ends."""
        trainer, place = self._trainer, self.place
        accumulation = trainer.accumulate_grad_batches
        if place.warning is not None:
            rank_zero_warn(place.warning)
        pairs = zip(saved["ranks"][0]["order_digests"] if saved["ranks"] else [], digests, strict=False)
        if place.is_inside_epoch and any(None not in pair and pair[0] != pair[1] for pair in pairs):
            rank_zero_warn(
                "The loader's order is not that of the run that saved the checkpoint, so the rest of this epoch "
                "repeats some rows and misses others. Resume with the same seed and the same data."
            )
        updates_left = windows_in(trainer.num_training_batches, accumulation) - place.served // accumulation
        resumption = Resumption(
            epoch=saved["epoch"],
            is_inside_epoch=bool(saved["batches"] or saved["legs"]),
            is_same_layout=place.keeps_batches and saved["accumulation"] == accumulation,
            step_at_epoch_end=trainer.fit_loop.epoch_loop._batches_that_stepped + max(updates_left, 0),
        )
        for config in trainer.lr_scheduler_configs:
            if isinstance(config.scheduler, FollowsResumption):
                config.scheduler._follow_resumption(resumption)

    def validates_at_its_end(self) -> bool:
        """Whether a validation that a whole epoch has in its last batches must now wait for this one's last."""
        trainer, interval = self._trainer, self._trainer.val_check_batch
        if self.place.length is None or trainer.check_val_every_n_epoch is None or not isinstance(interval, int):
            return False
        whole = self._served(self._reuse.loader_batches)
        end = min(trainer.num_training_batches, whole)
        return trainer.fit_loop.epoch_loop.batch_progress.current.ready >= end and whole // interval * interval >= end

    def leave(self) -> None:
        if self.place.length is not None:
            self._trainer.fit_loop.max_batches = self._served(self._reuse.loader_batches)
        self.place, self._found_for = Place(None), ()

    @property
    def _reuse(self) -> Reuse:
        return self._trainer.fit_loop._data_fetcher.reuse

    def _served(self, loader_batches: float) -> float:
        return served_batches(loader_batches, self._reuse.accumulation, self._reuse.uses)
