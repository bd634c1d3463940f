"""The window reader: it opens a window by fetching, agreeing, preparing and counting, then serves it."""

import copy
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lightning.pytorch.utilities import CombinedLoader

from lit_loss.loops.loaders import longest
from lit_loss.loops.reader import Reader
from lit_loss.loops.resume.bookmark import Bookmark
from lit_loss.loops.reuse import Reuse
from lit_loss.loops.run import Run
from lit_loss.loops.samplers import check_same_order, order_digests
from lit_loss.loops.stream import Fetched, Stream
from lit_loss.window.counts import RankCounts, announce, terms_differ, window_scales
from lit_loss.window.fillers import make_fillers
from lit_loss.window.prepare import Window, prepare
from lit_loss.window.step import Planner, Scales
from lit_loss.window.sums import TermSums


@dataclass
class OpenWindow:
    """This rank's part of the current window."""

    index: int
    accumulation: int
    length: int  # microbatches on every rank, fillers included
    global_real: int  # real microbatches over all ranks
    ends_epoch: bool
    waiting: deque[Any]
    announced: list[dict[str, TermSums]]  # for each real microbatch; fillers come after those
    loader_states: list[Any] | None  # as of its last real microbatch
    scales: Scales
    plans: Iterator[Any]  # drawn one at a time, while the device is busy with the microbatch before
    started_at: float
    held: dict[str, Any] | None  # what the next update needs to use this window again
    plan: Any = None
    position: int = -1
    is_closed: bool = False

    @property
    def on_filler(self) -> bool:
        return self.position >= len(self.announced)

    @property
    def on_last(self) -> bool:
        return self.position == self.length - 1


class WindowReader(Reader):
    """Holds one window's inputs, never its activations."""

    def __init__(
        self, run: Run, loaders: CombinedLoader, lengths: list[int | None], bookmark: Bookmark, reuse: Reuse
    ) -> None:
        super().__init__(run, loaders)
        self.length = longest(lengths)  # before any limit
        self.reuse = reuse
        self._bookmark = bookmark
        self._stream: Stream | None = None
        self.window: OpenWindow | None = None

    def __next__(self) -> tuple[Any, int, int]:
        served = self._run.trainer.fit_loop.epoch_loop.batch_progress.current.ready
        if served == 0 or self.window is None or not self.window.waiting:
            self.window = self._open(served)
        elif self._stream is not None and self.window.held is None:
            self._keep_workers_busy(self._stream, self._loaders.flattened)
        window = self.window
        window.position += 1
        window.plan = next(window.plans)
        self.done = window.ends_epoch and window.on_last
        self._run.fillers.start_batch(window.on_filler)
        return window.waiting.popleft(), served, 0

    def _open(self, served: int) -> OpenWindow:
        run, ranks, trainer = self._run, self._run.ranks, self._run.trainer
        started_at = time.perf_counter()
        is_first = served == 0 or self._stream is None
        accumulation = trainer.accumulate_grad_batches
        must_prepare = _prepares(run.module)
        self.reuse.check_unchanged(run)
        held = self._bookmark.held() if self.reuse.use_at(served) else None
        fetched: list[Fetched] = []
        announced: list[dict[str, TermSums]] = []
        planner = Planner()

        def count(batches: list[Any]) -> RankCounts:
            nonlocal planner
            announced.extend({} if run.objective is None else announce(run.objective, batch) for batch in batches)
            if run.objective is not None:
                planner = run.objective._planner(batches)
            return RankCounts.of(announced, planner.shared)

        def fetch() -> tuple[int, bool, list[int | None], RankCounts]:
            if served == 0 or self._stream is None:
                self._stream = self._bookmark.open_stream(served)
            if held is None:
                fetched.extend(self._take(self._stream, accumulation - served % accumulation))
            else:
                fetched.extend(Fetched(batch, None) for batch in held["batches"][: held["real"]])
            digests = order_digests(self._loaders.flattened) if is_first else []
            # With nothing to prepare, the counts can ride along and spare a collective.
            counts = count([] if must_prepare else [f.batch for f in fetched])
            return len(fetched), self._stream.has_more, digests, counts

        opened = ranks.gather("opening a window", fetch, shared=lambda: [f.batch for f in fetched])
        lengths, has_more, digests, counts = map(list, zip(*opened, strict=True))
        check_same_order(digests)
        if not any(lengths):
            self.done = True
            raise StopIteration
        batches = [f.batch for f in fetched]
        batches += make_fillers(batches, lengths, ranks) if held is None else held["batches"][len(fetched) :]

        def prepare_and_count() -> RankCounts:
            if held is None:
                view = Window(trainer.global_step, [i >= len(fetched) for i in range(len(batches))], ranks)
                batches[:] = self.reuse.filled(prepare(run, batches, view))
            return count(batches[: len(fetched)])

        if must_prepare:
            counts = ranks.gather("counting a window", prepare_and_count, shared=lambda: batches)
        run.engine.open_window(
            terms_differ=terms_differ(counts),
            is_aligned=served % accumulation == 0,
            follows_abandoned=self.window is not None and not self.window.is_closed and self.window.position > 0,
        )
        is_last_use = self.reuse.use_at(served) == self.reuse.uses - 1
        return OpenWindow(
            index=trainer.global_step,
            accumulation=accumulation,
            length=len(batches),
            global_real=sum(lengths),
            ends_epoch=is_last_use and not any(has_more),
            waiting=deque(batches),
            announced=announced,
            loader_states=fetched[-1].loader_state if fetched else None,
            scales=window_scales(counts, sum(lengths), trainer.strategy.root_device),
            plans=planner.plans(
                [c.shared for c in counts], rank=ranks.rank, index=trainer.global_step, fillers=batches[len(fetched) :]
            ),
            started_at=started_at,
            # A copy, because hooks and steps may change a batch in place.
            held=None if is_last_use else {"batches": copy.deepcopy(batches), "real": len(fetched)},
        )


def _prepares(module: Any) -> bool:
    hook = getattr(module, "prepare_window", None)
    return hook is not None and not getattr(hook, "is_default", False)
