"""Serving Lightning's evaluation loops: the ranks stay in step until all are done, and report over the whole set."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from lightning.pytorch.utilities import CombinedLoader

from lit_loss.loops.loaders import batches_of, without_fetching
from lit_loss.loops.logs import NUMBERED, Logs
from lit_loss.loops.reader import Reader
from lit_loss.loops.run import Run
from lit_loss.loops.samplers import dealt_batch_size, shared_orders
from lit_loss.loops.stops import Signals
from lit_loss.loops.stream import Stream, batch_limit
from lit_loss.patches import Patches, not_called
from lit_loss.window.life import OpenWindow, Share
from lit_loss.window.results import Totals, WindowSums
from lit_loss.window.whole.evaluation import EvaluationSet
from lit_loss.window.whole.features import Features
from lit_loss.window.whole.repeating import without_side_effects

_BATCHES_PER_WINDOW = 16  # on each rank; a window takes two collectives


class Evaluation:
    """One of the Trainer's evaluation loops. ``start`` and ``step`` wrap Lightning's, and take it as ``original``."""

    def __init__(self, run: Run, loop: Any, stage: str, step_name: str, signals: Signals) -> None:
        self.run, self.loop, self.stage, self.step_name = run, loop, stage, step_name
        self.logs, self.signals = Logs(run, stage), signals

    def start(self, original: Callable[[], None]) -> None:
        self.run.patches.require_call(self.run.trainer.strategy, "setup")
        self.run.patches.require_call(self.loop, "setup_data")
        without_fetching(self.loop._combined_loader, original)
        self.loop._data_fetcher = _EvaluationReader(self)

    def step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        reader = self.loop._data_fetcher
        if not isinstance(reader, _EvaluationReader):
            raise not_called(self.loop, "reset")
        if reader.awaiting_step is None:
            raise not_called(reader, "__next__")
        window, reader.awaiting_step = reader.awaiting_step, None
        return window.forward(original, *args, **kwargs)


class _EvaluationReader(Reader):
    """Serves one pass over the loop's loaders."""

    def __init__(self, evaluation: Evaluation) -> None:
        super().__init__(evaluation.run, evaluation.loop._combined_loader)
        self._evaluation = evaluation
        self._whole: Totals | None = None
        loss = self._run.whole_loss
        self._set = None if loss is None else EvaluationSet(self._run, loss)
        self._features_by_source: list[Features] = []
        self._batches = self._read_all(evaluation.loop.max_batches)
        self.awaiting_step: OpenWindow | None = None  # the window of the batch that was served last

    def __next__(self) -> tuple[Any, int, int]:
        if self.awaiting_step is not None:
            raise not_called(self._run.trainer.strategy, self._evaluation.step_name)
        return next(self._batches)

    def _read_all(self, planned: list[float]) -> Iterator[tuple[Any, int, int]]:
        members = self._loaders.flattened
        if self._loaders._mode != "sequential":
            length = (min if self._loaders._mode == "min_size" else max)(planned)
            yield from self._read(_lazy_batches_of(self._loaders), members, length, index=0, of=1, suffix="")
            return
        # The sources of a mix are reported by name, and as one set too.
        names = [getattr(loader, "source_name", None) for loader in members]
        self._whole = Totals() if all(isinstance(name, str) for name in names) else None
        for index, (loader, length) in enumerate(zip(members, planned, strict=True)):
            suffix = f"/{names[index]}" if self._whole else f"{NUMBERED}{index}" if len(members) > 1 else ""
            yield from self._read(loader, [loader], length, index=index, of=len(members), suffix=suffix)
        if self._whole is not None:
            if self._set is not None:
                with without_side_effects(self._run.module):  # what it logs would be put down to the last source
                    self._whole.update(self._set.score(self._features_by_source))
            self._evaluation.logs.log_evaluation(self._run.evaluation_metrics(self._whole), suffix="")

    def _read(
        self, batches: Iterable[Any], members: list[Any], planned: float, *, index: int, of: int, suffix: str
    ) -> Iterator[tuple[Any, int, int]]:
        run, trainer, evaluation = self._run, self._run.trainer, self._evaluation
        limit_name = f"limit_{evaluation.stage}_batches"
        limit = planned if trainer.sanity_checking else batch_limit(getattr(trainer, limit_name), planned)
        stream = Stream(batches, limit=limit, planned=planned, limit_name=limit_name)

        def fetch() -> Share:
            own = [fetched.batch for fetched in self._take(stream, _BATCHES_PER_WINDOW)]
            return Share(own, stream.has_more, shared_orders(members))

        totals, served, signals = Totals(), 0, evaluation.signals
        new_window = partial(
            OpenWindow, run, index=trainer.global_step, step_name=evaluation.step_name, evaluation_set=self._set
        )
        while (window := new_window()).open(partial(signals.fetch_for_evaluation, fetch), obey=signals.obey_signals):
            while window.waiting:
                if window.position >= 0:
                    self._keep_workers_busy(stream, members)
                batch = window.next_microbatch()
                self.awaiting_step, self.done = window, index == of - 1 and window.is_last and window.on_last
                yield batch, served, index
                served += 1
            sums = window.close()
            totals.update(sums)
            if self._whole is not None:
                self._whole.update(sums)
            if window.is_last:
                break

        if self._set is not None:
            totals.update(self._score_set(self._set, members))
        values = run.evaluation_metrics(totals)
        is_empty = "loss" not in values and (totals.has_terms or served == 0)
        if is_empty and run.objective is not None and not trainer.sanity_checking:
            run.ranks.warn(
                f"The {evaluation.stage} set of loader {index} is empty: nothing was scored, so no loss is logged."
            )
        evaluation.logs.log_evaluation(values, suffix)

    def _score_set(self, collected: EvaluationSet, members: list[Any]) -> WindowSums:
        """The loss over all of a loader's rows at once."""
        features = collected.join(dealt_batch_size(members, self._run.ranks))
        if self._whole is not None:
            self._features_by_source.append(features)
        with Patches() as patches:
            patches.set(self._run.module, "_current_fx_name", self._evaluation.step_name)  # allows `self.log`
            return collected.score([features])


def _lazy_batches_of(loaders: CombinedLoader) -> Iterator[Any]:
    """Start the loaders only at the first fetch, which is inside a collective, so that an error reaches all ranks."""
    yield from batches_of(loaders)
