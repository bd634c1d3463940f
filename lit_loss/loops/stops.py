"""One rule for stopping: a request is only noted where it arrives, and all ranks obey it together, between two updates.

A request is ``trainer.should_stop``, which time limits and early stopping set too, SIGTERM, or SLURM's signal to save
and requeue. It may come to one rank, and at any moment. The ranks learn of it when they open the next window, in the
collective that they need for that anyway, or in one of their own at an epoch's end.
"""

import signal
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch.utilities.rank_zero import rank_zero_info

from lit_loss.loops.compat.packages import package_of
from lit_loss.loops.resume.plateau import PlateauSteps
from lit_loss.loops.run import Run

STOP, SIGTERM, REQUEUE = "stop", "sigterm", "requeue"


class Stops:
    """Each method that takes ``original`` wraps one of Lightning's."""

    def __init__(self, run: Run, plateau: PlateauSteps) -> None:
        self._run, self._trainer, self._plateau = run, run.trainer, plateau
        self._has_trained_enough = partial(type(run.trainer.fit_loop)._can_stop_early.fget, run.trainer.fit_loop)
        self._signals: set[str] = set()
        self._is_agreed = False  # whether all ranks know that they are to stop
        self._validated_at = 0  # the count of batches

    # Noting a request.

    def note_sigterm(self, original: Callable[..., None], *args: Any) -> None:
        self._signals.add(SIGTERM)

    def note_requeue(self, original: Callable[..., None], *args: Any) -> None:
        self._signals.add(REQUEUE)

    def requests(self) -> frozenset[str]:
        """This rank's own."""
        wants_stop = self._trainer.should_stop and self._has_trained_enough()
        return frozenset(self._signals | ({STOP} if wants_stop else set()))

    def can_stop_early(self, original: Callable[[], bool]) -> bool:
        return self._is_agreed and original()

    def report_waiting(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Lightning would blame ``min_epochs`` for a stop that only waits for the window's end."""
        if not self._has_trained_enough():
            original(*args, **kwargs)

    # Obeying the requests of all ranks.

    def before_window(self, requests: frozenset[str]) -> None:
        self._obey(requests)
        if self._is_agreed:
            raise StopIteration

    def before(self, original: Callable[[], None]) -> None:
        self._obey(self._of_all_ranks())
        original()

    def after(self, original: Callable[[], None]) -> None:
        original()
        self._obey(self._of_all_ranks())

    def run_epoch(self, original: Callable[[Any], None], fetcher: Any) -> None:
        """As in stock Lightning, a run that is told to stop validates once more."""
        epoch_loop = self._trainer.fit_loop.epoch_loop
        self._validated_at = epoch_loop.batch_progress.total.ready
        original(fetcher)
        self._obey(self._of_all_ranks() & {STOP})  # a signal waits for the epoch's last hooks
        has_trained_since = epoch_loop.batch_progress.total.ready != self._validated_at
        if self._is_agreed and has_trained_since and epoch_loop._should_check_val_epoch():
            self._plateau.validate_unseen()

    def note_validation(self, original: Callable[[], Any]) -> Any:
        self._validated_at = self._trainer.fit_loop.epoch_loop.batch_progress.total.ready
        return original()

    def _of_all_ranks(self) -> frozenset[str]:
        return frozenset().union(*self._run.ranks.gather("asking whether to stop", self.requests))

    def _obey(self, requests: frozenset[str]) -> None:
        trainer, signals = self._trainer, self._trainer._signal_connector
        self._is_agreed = STOP in requests
        if self._is_agreed:
            trainer.should_stop = True
        if REQUEUE in requests:
            number = getattr(trainer._accelerator_connector.cluster_environment, "requeue_signal", None)
            type(signals)._slurm_sigusr_handler_fn(signals, number, None)  # which saves, and has SLURM end the job
            self._signals.discard(REQUEUE)  # only now, since other ranks may get the same signal a little later
        if SIGTERM in requests:
            rank_zero_info(f"Received {signal.SIGTERM.name}. Stopping after {trainer.global_step} updates.")
            signals.received_sigterm = True
            raise package_of(trainer).utilities.exceptions.SIGTERMException


def note_sigterm_in_evaluation(run: Run, original: Callable[..., None], *args: Any) -> None:
    """Lightning's handler would also start a collective, at whatever moment the signal comes."""
    run.trainer._signal_connector.received_sigterm = True
