"""One rule for stopping: a request is only noted where it arrives, and all ranks obey it together, between two updates.

A request is ``trainer.should_stop``, which time limits and early stopping set too, SIGTERM, or SLURM's signal to save
and requeue. It may come to one rank, and at any moment. The ranks learn of it when they open the next window, in the
collective that they need for that anyway, or in one of their own at an epoch's end.
"""

import signal
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from lightning.pytorch.utilities.rank_zero import rank_zero_info

from lit_loss.loops.compat.packages import package_of
from lit_loss.loops.resume.plateau import PlateauSteps
from lit_loss.loops.run import Run
from lit_loss.window.life import Share
from lit_loss.window.numbers import Maxima, Message

STOP, SIGTERM, REQUEUE = "stop", "sigterm", "requeue"


class Signals:
    """The requests that any run obeys. Each method that takes ``original`` wraps one of Lightning's."""

    def __init__(self, run: Run) -> None:
        self._run, self._trainer = run, run.trainer
        self._signals: set[str] = set()

    # Noting a request.

    def note_sigterm(self, original: Callable[..., None], *args: Any) -> None:
        self._signals.add(SIGTERM)
        # Job schedulers signal the loaders' workers too, and torch would raise at whatever moment one of them dies.
        if hasattr(signal, "SIGCHLD"):
            signal.signal(signal.SIGCHLD, lambda *_: None)  # Lightning puts all handlers back at its teardown

    def note_requeue(self, original: Callable[..., None], *args: Any) -> None:
        self._signals.add(REQUEUE)

    def _own_requests(self) -> frozenset[str]:
        return frozenset(self._signals)

    # Telling the other ranks.

    def fetch(self, fetch: Callable[[], Share]) -> Share:
        """This rank's share of the next window, with its requests."""
        # Replicas must return the same share, so they have to know of each other's requests first.
        requests = self._own_requests() if self._run.ranks.replicas == 1 else self._of_all_ranks()
        if requests - {REQUEUE}:  # the run ends here, so do not wait for data
            return Share([], has_more=True, requests=requests)
        share = self._unless_terminated(fetch)
        return replace(share, requests=share.requests | requests)

    def fetch_for_evaluation(self, fetch: Callable[[], Share]) -> Share:
        return self.fetch(fetch)

    def _unless_terminated(self, fetch: Callable[[], Share]) -> Share:
        try:
            return fetch()
        except Exception:
            if SIGTERM not in self._signals:
                raise
            return Share([], has_more=True, requests=frozenset({SIGTERM}))  # the signal has ended the loader's workers

    def _of_all_ranks(self) -> frozenset[str]:
        def own() -> Message:
            return {"requests": Maxima(dict.fromkeys(self._own_requests(), ()))}

        asked = self._run.ranks.reduce("asking whether to stop", own, of_all_replicas=("requests",))
        return frozenset(asked["requests"])

    # Obeying the requests of all ranks.

    def before(self, original: Callable[[], None]) -> None:
        self._obey(self._of_all_ranks())
        original()

    def after(self, original: Callable[[], Any]) -> Any:
        result = original()
        self._obey(self._of_all_ranks())
        return result

    def obey_signals(self, requests: frozenset[str]) -> None:
        trainer, signals = self._trainer, self._trainer._signal_connector
        if REQUEUE in requests:
            number = getattr(trainer._accelerator_connector.cluster_environment, "requeue_signal", None)
            type(signals)._slurm_sigusr_handler_fn(signals, number, None)  # which saves, and has SLURM end the job
            self._signals.discard(REQUEUE)  # only now, since other ranks may get the same signal a little later
        if SIGTERM in requests:
            progress = f" after {trainer.global_step} updates" if trainer.state.fn == "fit" else ""
            rank_zero_info(f"Received SIGTERM, so the run stops{progress}.")
            signals.received_sigterm = True
            raise package_of(trainer).utilities.exceptions.SIGTERMException

    def _obey(self, requests: frozenset[str]) -> None:
        self.obey_signals(requests)


class Stops(Signals):
    """A fit also obeys ``should_stop``."""

    def __init__(self, run: Run, plateau: PlateauSteps) -> None:
        super().__init__(run)
        self._plateau = plateau
        self._has_trained_enough = partial(type(run.trainer.fit_loop)._can_stop_early.fget, run.trainer.fit_loop)
        self._is_agreed = False  # whether all ranks know that they are to stop
        self._validated_at = 0  # the count of batches

    def _own_requests(self) -> frozenset[str]:
        wants_stop = self._trainer.should_stop and self._has_trained_enough()
        return frozenset(self._signals | ({STOP} if wants_stop else set()))

    def fetch_for_evaluation(self, fetch: Callable[[], Share]) -> Share:
        """A validation is finished first, since schedulers and callbacks wait for its results."""
        return self._unless_terminated(fetch)

    def can_stop_early(self, original: Callable[[], bool]) -> bool:
        return self._is_agreed and original()

    def report_waiting(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Lightning would blame ``min_epochs`` for a stop that only waits for the window's end."""
        if not self._has_trained_enough():
            original(*args, **kwargs)

    def before_window(self, requests: frozenset[str]) -> None:
        self._obey(requests)
        if self._is_agreed:
            raise StopIteration

    def _obey(self, requests: frozenset[str]) -> None:
        self._is_agreed = STOP in requests
        if self._is_agreed:
            self._trainer.should_stop = True
        self.obey_signals(requests)

    # The validation and the epoch's end that only a stop causes.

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

    def hide_from_callbacks(self, original: Callable[[Any], None], trainer: Any) -> None:
        """These count, prune or average in those hooks, and would do so once more than in an unbroken run."""
        stock = package_of(trainer).callbacks
        acting = {
            "on_validation_epoch_end": stock.ModelPruning,
            "on_validation_end": stock.EarlyStopping,
            "on_train_epoch_end": stock.EarlyStopping | stock.ModelPruning | stock.WeightAveraging,
        }
        for hook, kinds in acting.items():
            for callback in trainer.callbacks:
                if isinstance(callback, kinds):
                    self._run.patches.wrap(callback, hook, self._unless_caused_by_stop)
        original(trainer)

    def _unless_caused_by_stop(self, original: Callable[..., None], *args: Any) -> None:
        fit_loop = self._trainer.fit_loop
        if self._is_agreed:
            is_epoch_over = fit_loop.epoch_loop.batch_progress.is_last_batch or fit_loop._data_fetcher.done
            if self._trainer.validating or not is_epoch_over:
                return
        original(*args)


def run_spawned(trainer: Any, original: Callable[[], Any]) -> Any:
    """Lightning calls ``on_exception`` only in the process that has spawned the ranks, which has nothing to save."""
    package = package_of(trainer)
    try:
        return original()
    except BaseException as exception:
        package.trainer.call._interrupt(trainer, exception)
        if isinstance(exception, package.utilities.exceptions.SIGTERMException):
            exception.code = sigterm_exit_code(trainer)  # if all exit with 0, that process waits for their results
        raise


def sigterm_exit_code(trainer: Any) -> int:
    """As a shell reports it. A launcher answers a failure of any other rank by killing the first, which is saving."""
    return 128 + signal.SIGTERM if trainer.local_rank == 0 else 0
