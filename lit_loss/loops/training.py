"""Serving Lightning's training loop one window after another."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from lightning.pytorch.utilities.rank_zero import rank_zero_info

from lit_loss.loops.loaders import longest
from lit_loss.loops.reader import Reader
from lit_loss.loops.resume.bookmark import Bookmark
from lit_loss.loops.reuse import Reuse
from lit_loss.loops.run import Run
from lit_loss.loops.samplers import dealt_batch_size, shared_orders
from lit_loss.loops.stops import Stops
from lit_loss.loops.stream import Stream
from lit_loss.window.life import OpenWindow, Share
from lit_loss.window.manual import ManualWindow


class WindowReader(Reader):
    """Opens a window when Lightning asks for its first microbatch."""

    def __init__(self, run: Run, lengths: list[int | None], bookmark: Bookmark, stops: Stops, reuse: Reuse) -> None:
        super().__init__(run, run.trainer.fit_loop._combined_loader)
        self.length = longest(lengths)  # before any limit
        self.reuse = reuse
        self.window: OpenWindow | None = None
        self.ends_epoch = False  # whether the window's update is the epoch's last
        self.loader_states: list[Any] | None = None  # as of the window's last real microbatch, if this rank has any
        self.held: dict[str, Any] | None = None  # what the next update needs to use the window again
        self._bookmark, self._stops = bookmark, stops
        self._stream: Stream | None = None

    def __next__(self) -> tuple[Any, int, int]:
        served = self._run.trainer.fit_loop.epoch_loop.batch_progress.current.ready
        if served == 0 or self.window is None or not self.window.waiting:
            self.window = self._open(served)
        elif self._stream is not None and self.held is None:
            self._keep_workers_busy(self._stream, self._loaders.flattened)
        batch = self.window.next_microbatch()
        self.done = self.ends_epoch and self.window.on_last
        return batch, served, 0

    def _open(self, served: int) -> OpenWindow:
        run, reuse = self._run, self.reuse
        reuse.check_unchanged(run)
        if self.window is not None and not self.window.is_closed and self.window.position > 0:
            run.engine.drop_abandoned_window()
        kind = ManualWindow if run.is_manual else OpenWindow
        window = kind(run, index=run.trainer.global_step, accumulation=run.trainer.accumulate_grad_batches)
        held = self._bookmark.held() if reuse.use_at(served) else None
        # Lightning steps early only at the end of an epoch, and a short window that is reused is not there yet.
        pad_to = window.accumulation if reuse.uses > 1 else 0
        fetch = partial(self._regrouped, partial(self._fetch, served, window.accumulation, held))
        self.done = False  # a stop leaves the epoch unfinished
        if not window.open(fetch, pad_to=pad_to, obey=self._stops.before_window):
            self.done = True
            raise StopIteration
        if hint := run.padding.note_window([*window.waiting][: window.local_real]):
            rank_zero_info(hint)
        if served % window.accumulation:
            run.engine.start_unaligned_window()
        is_last_use = reuse.use_at(served) == reuse.uses - 1
        self.ends_epoch = is_last_use and window.is_last
        # A copy, because hooks and steps may change a batch in place.
        self.held = None if is_last_use else {"batches": copy.deepcopy([*window.waiting]), "real": window.local_real}
        return window

    def _regrouped(self, fetch: Callable[[], Share]) -> Share:
        """Around all of the fetch, since a rank's neighbours wait for it even if it stops or raises."""
        shares: list[Share] = []

        def fetch_batches() -> list[Any]:
            shares.append(fetch())
            return shares[0].batches

        batches = self._run.padding.regrouped(fetch_batches)
        return replace(shares[0], batches=batches)

    def _fetch(self, served: int, accumulation: int, held: dict[str, Any] | None) -> Share:
        is_first = served == 0 or self._stream is None
        if is_first or self._stream is None:
            self._stream = self._bookmark.open_stream(served)
        count = accumulation - served % accumulation
        return self._stops.fetch(partial(self._share, self._stream, count, held, is_first))

    def _share(self, stream: Stream, count: int, held: dict[str, Any] | None, is_first: bool) -> Share:
        fetched = self._take(stream, count) if held is None else []
        self.loader_states = fetched[-1].loader_state if fetched else None
        order = shared_orders(self._loaders.flattened) if is_first else []
        batches, fillers = [item.batch for item in fetched], None
        if held is not None:
            batches, fillers = held["batches"][: held["real"]], held["batches"][held["real"] :]
        return Share(
            batches,
            stream.has_more,
            order,
            fillers,
            dealt_batch_size=dealt_batch_size(self._loaders.flattened, self._run.ranks),
        )


def summarize_padding(run: Run, original: Callable[[], None]) -> None:
    """Wraps the end of the fit loop, which calls the ``on_train_end`` hooks."""
    run.padding.summarize()
    if run.padding.summary and not run.padding.is_summary_shown:
        rank_zero_info(f"Padding: {run.padding.summary}.")
    original()


def window_of(run: Run) -> OpenWindow | None:
    """The training window that is open, or was last."""
    return getattr(run.trainer.fit_loop._data_fetcher, "window", None)
