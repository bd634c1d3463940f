"""The evaluation reader: it keeps the ranks in step until all are done, and reports over the whole set."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

from lit_loss.loops.loaders import batches_of
from lit_loss.loops.logs import NUMBERED, Logs
from lit_loss.loops.reader import Reader
from lit_loss.loops.run import Run
from lit_loss.loops.samplers import check_same_order, order_digests
from lit_loss.loops.stream import Stream, batch_limit
from lit_loss.patches import not_called
from lit_loss.window.fillers import make_fillers
from lit_loss.window.step import Step
from lit_loss.window.tally import RankSums, Tally, Totals

_BATCHES_PER_COLLECTIVE = 8


class EvaluationReader(Reader):
    """Serves one pass over an evaluation loop's loaders."""

    def __init__(self, run: Run, loop: Any, logs: Logs, stage: str, step_name: str) -> None:
        super().__init__(run, loop._combined_loader)
        self._logs = logs
        self._planned = loop.max_batches
        self._stage, self._step_name = stage, step_name
        self._tally = Tally()
        self._whole: Totals | None = None
        self._plan: Any = None
        self._awaits_step = False
        self._batches = self._read_all()

    def __next__(self) -> tuple[Any, int, int]:
        if self._awaits_step:
            raise not_called(self._run.trainer.strategy, self._step_name)
        served = next(self._batches)
        self._awaits_step = True
        return served

    def step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Wraps the strategy's ``validation_step`` or ``test_step``."""
        if not self._awaits_step:
            raise not_called(self, "__next__")
        self._awaits_step = False
        step = Step(scales=None, plan=self._plan)
        output = self._run.call_step(step, original, *args, **kwargs)
        if not self._run.fillers.is_filler:
            self._tally.add(step)
        return output

    def _read_all(self) -> Iterator[tuple[Any, int, int]]:
        members = self._loaders.flattened
        if self._loaders._mode != "sequential":
            planned = (min if self._loaders._mode == "min_size" else max)(self._planned)
            yield from self._read(_started_late(self._loaders), members, planned, index=0, of=1, suffix="")
            return
        # The sources of a mix are reported by name, and as one set too.
        names = [getattr(loader, "source_name", None) for loader in members]
        self._whole = Totals() if all(isinstance(name, str) for name in names) else None
        for index, (loader, planned) in enumerate(zip(members, self._planned, strict=True)):
            suffix = f"/{names[index]}" if self._whole else f"{NUMBERED}{index}" if len(members) > 1 else ""
            yield from self._read(loader, [loader], planned, index=index, of=len(members), suffix=suffix)
        if self._whole is not None:
            self._logs.log_evaluation(self._whole.values() | self._whole.perplexity(), suffix="")

    def _read(
        self, batches: Iterable[Any], members: list[Any], planned: float, *, index: int, of: int, suffix: str
    ) -> Iterator[tuple[Any, int, int]]:
        run, trainer = self._run, self._run.trainer
        limit_name = f"limit_{self._stage}_batches"
        limit = planned if trainer.sanity_checking else batch_limit(getattr(trainer, limit_name), planned)
        stream = Stream(batches, limit=limit, planned=planned, limit_name=limit_name)
        totals = Totals()
        served = 0
        while True:
            own: list[Any] = []
            fetch = partial(self._fetch, stream, members, own)
            reports = run.ranks.gather(
                "reading for evaluation", fetch, shared=own.copy, compare=lambda a, b: a[0].check_replica(b[0])
            )
            sums, lengths, has_more, digests = map(list, zip(*reports, strict=True))
            check_same_order(digests)
            totals.update(sums)
            if self._whole is not None:
                self._whole.update(sums)
            if not any(lengths):
                break
            for position, batch in enumerate(own + make_fillers(own, lengths, run.ranks)):
                self.done = index == of - 1 and position == max(lengths) - 1 and not any(has_more)
                if position:
                    self._keep_workers_busy(stream, members)
                run.fillers.start_batch(position >= len(own))
                if run.objective is not None:
                    self._plan = run.objective._plan_evaluation(batch, self._step_name)
                yield batch, served, index
                served += 1

        values = totals.values() | totals.perplexity()
        is_empty = "loss" not in values and (totals.has_terms or served == 0)
        if is_empty and run.objective is not None and not trainer.sanity_checking:
            rank_zero_warn(
                f"The {self._stage} set of loader {index} is empty: nothing was scored, so no loss is logged."
            )
        self._logs.log_evaluation(values, suffix)

    def _fetch(self, stream: Stream, members: list[Any], own: list[Any]) -> tuple[RankSums, int, bool, list[Any]]:
        """Sum up the batches that have run, and read the next ones into ``own``."""
        sums, _ = self._tally.drain()
        own += [fetched.batch for fetched in self._take(stream, _BATCHES_PER_COLLECTIVE)]
        if self._run.objective is not None:
            for batch in own:
                self._run.objective._check_evaluation_batch(batch, self._step_name)
        return sums, len(own), stream.has_more, order_digests(members)


def _started_late(loaders: CombinedLoader) -> Iterator[Any]:
    """At the first fetch, where an error reaches the other ranks."""
    yield from batches_of(loaders)
