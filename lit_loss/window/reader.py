"""What the training and evaluation readers share. A reader takes the place of Lightning's data fetcher."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch.utilities import CombinedLoader

from lit_loss.window.run import Run
from lit_loss.window.stream import Fetched, Stream


class Reader:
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
        self._start_profiler()
        try:
            return stream.take(count)
        finally:
            self._stop_profiler()
