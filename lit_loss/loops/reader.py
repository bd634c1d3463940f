"""What the training and evaluation readers share. A reader takes the place of Lightning's data fetcher."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch.utilities import CombinedLoader

from lit_loss.loops.run import Run
from lit_loss.loops.stream import Fetched, Stream
from lit_loss.patches import NoneWhenPickled


class Reader(NoneWhenPickled):
    """Serves equally many batches on every rank. The attributes are those that Lightning's loops use."""

    def __init__(self, run: Run, loaders: CombinedLoader) -> None:
        self._run = run
        self._loaders = loaders
        self.fetched = 0
        self.done = False
        self._start_profiler: Callable[[], None] = lambda: None
        self._stop_profiler: Callable[[], None] = lambda: None

    def __iter__(self) -> Any:
        return self

    def teardown(self) -> None:
        self._loaders.reset()

    def _take(self, stream: Stream, count: int) -> list[Fetched]:
        with self._profiled():
            return stream.take(count)

    def _keep_workers_busy(self, stream: Stream, loaders: list[Any]) -> None:
        """Call once per batch served. Workers prefetch only a few batches, and would idle for the rest of a window.

        A loader without workers is not read early, since its batches may depend on the coming update.
        """
        if stream.has_more and all(getattr(loader, "num_workers", 0) for loader in loaders):
            with self._profiled():
                stream.read_ahead()

    @contextmanager
    def _profiled(self) -> Iterator[None]:
        self._start_profiler()
        try:
            yield
        finally:
            self._stop_profiler()
