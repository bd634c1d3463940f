"""One rule for saving: a checkpoint holds a state between two updates, and all ranks write it together or none does.

From the moment that the optimizer starts to change the weights until the schedulers have stepped, there is no such
state: resuming would apply the window twice, or miss a step of the schedule.
"""

import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any
from uuid import uuid4

import torch.distributed as dist
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.rank_zero import rank_prefixed_message

from lit_loss.loops.compat.packages import package_of
from lit_loss.loops.resume.progress import progress_of
from lit_loss.loops.run import Run
from lit_loss.patches import Patches, require

SECONDS_TO_MEET = 15.0  # how long a rank that has raised waits for the others to raise too
_POLL_SECONDS = 0.05


def is_spawning(trainer: Any) -> bool:
    """Whether the ranks are spawned or forked from a process that is not one of them."""
    return isinstance(trainer.strategy.launcher, package_of(trainer).strategies.launchers._MultiProcessingLauncher)


def has_lost_its_ranks(trainer: Any) -> bool:
    """Whether this is that process after an exception, when its module is still as it was before the run."""
    return trainer.interrupted and is_spawning(trainer) and not dist.is_initialized()


def save_as_last(trainer: Any, saver: Any, path: str | None = None) -> None:
    """Bring a ModelCheckpoint's ``last.ckpt`` up to date. If that is a link, it then points to ``path``."""
    if path is not None:
        require(saver, "_last_checkpoint_saved")
        saver._last_checkpoint_saved = path
    require(saver, "_save_last_checkpoint")(trainer, require(saver, "_monitor_candidates")(trainer))


def _collectives_by_group() -> dict[Any, int]:
    groups: Any = dist.distributed_c10d._world.pg_map
    return {group: group._get_sequence_number_for_group() for group in groups}


class Saving:
    """Each public method wraps one of Lightning's, which it takes as ``original``."""

    def __init__(self, run: Run) -> None:
        self._run, self._trainer = run, run.trainer
        self._progress = progress_of(run.trainer)
        self._progress.have_ranks_met = False
        self._progress.is_inside_update &= run.trainer.state.fn != TrainerFn.FITTING
        self._store: dist.Store | None = None  # where the ranks can leave notes, without waiting for each other
        self._collectives_before: dict[Any, int] = {}

    def set_up(self, original: Callable[[Any], None], trainer: Any) -> None:
        for callback in trainer.callbacks:
            if getattr(callback, "save_on_exception", False):  # it has collectives of its own around the save
                self._run.patches.wrap(callback, "on_exception", self._unless_it_cannot_save)
        original(trainer)
        if not self._run.ranks.is_alone:
            name = self._run.ranks.gather("naming the run", uuid4)[0]  # the store outlives it
            self._store = dist.PrefixStore(f"lit_loss/{name}", dist.distributed_c10d._get_default_store())
            with suppress(RuntimeError):  # the backend does not count them, which `_meet` finds too
                self._collectives_before = _collectives_by_group()

    def before_optimizer_step(self, original: Callable[..., None], *args: Any) -> None:
        """The last hooks of an update that still see the previous one's state."""
        self._progress.is_inside_update = False
        original(*args)
        self._progress.is_inside_update = True

    def step_schedulers(self, original: Callable[..., None], interval: str, update_plateau_schedulers: bool) -> None:
        self._progress.is_inside_update = True
        original(interval, update_plateau_schedulers)
        ends_epoch = self._trainer.fit_loop.epoch_loop.batch_progress.is_last_batch
        self._progress.is_inside_update = ends_epoch and interval == "step" and not update_plateau_schedulers

    def save_checkpoint(
        self, original: Callable[..., None], filepath: Any, weights_only: bool | None = None, *args: Any, **kwargs: Any
    ) -> None:
        with Patches() as patches:
            if weights_only and not self._trainer.interrupted:  # nothing resumes from it, so any moment will do
                patches.set(self._progress, "is_inside_update", False)
            patches.set(self._progress, "is_saving_shards", getattr(self._trainer.strategy, "_saves_shards", False))
            self._unless_it_cannot_save(original, filepath, weights_only, *args, **kwargs)

    def _unless_it_cannot_save(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not self._trainer.interrupted or self._may_save_after_exception:
            original(*args, **kwargs)

    @cached_property
    def _may_save_after_exception(self) -> bool:
        if self._progress.is_inside_update:
            reason = (
                "the exception came in the middle of an update, or while the weights were swapped for their average"
            )
        elif self._run.ranks.is_alone or self._trainer.received_sigterm or self._meet():  # all obey SIGTERM together
            self._progress.have_ranks_met = True
            return True
        else:
            reason = "the exception did not stop all ranks at the same point"
        message = f"No checkpoint is saved, since {reason}. Resume from the previous one."
        warnings.warn(rank_prefixed_message(message, self._trainer.global_rank), stacklevel=1)
        return False

    def _meet(self) -> bool:
        """Whether all ranks have raised, after the same collectives. Asking through one more could hang."""
        store = self._store
        if store is None or not dist.is_initialized():
            return False
        deadline, size = time.monotonic() + SECONDS_TO_MEET, self._trainer.world_size
        try:
            # Only this run's count. Groups from earlier in the process need not have been used alike on every rank.
            counts = (count - self._collectives_before.get(g, 0) for g, count in _collectives_by_group().items())
            point = str((self._trainer.global_step, sorted(filter(None, counts))))
            store.add(point, 1)
            store.add("raised", 1)
            while store.add("raised", 0) < size and time.monotonic() < deadline and not store.check(["verdict"]):
                time.sleep(_POLL_SECONDS)
            # The first to give a verdict gives it for all, so no rank saves while another has just given up.
            return store.compare_set("verdict", "", str(store.add(point, 0) == size)) == b"True"
        except RuntimeError:  # the rank that served the store has gone, or the backend does not count collectives
            return False
