"""One rank's batches, read to their real end with at least one batch of lookahead."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

_END = object()
_OVERRUN_ALLOWANCE = 1000


@dataclass
class Fetched:
    batch: Any
    loader_state: Any  # as of just after this batch


def batch_limit(setting: int | float, planned: int | float) -> int | float:
    """How many batches ``limit_*_batches`` allows, where Lightning planned ``planned`` from the loader's length."""
    if isinstance(setting, int):
        return setting
    return math.inf if setting == 1.0 else planned


class Stream:
    """Reads up to ``limit`` batches. ``planned`` is what the loader's length promised, and is not trusted."""

    def __init__(
        self,
        batches: Iterable[Any],
        *,
        limit: int | float,
        planned: int | float,
        limit_name: str,
        loader_state: Callable[[], Any] = lambda: None,
    ) -> None:
        self._fetches = self._fetch(batches, limit, planned, limit_name, loader_state)
        self._ahead: deque[Any] = deque()
        self.random_before_ahead = torch.get_rng_state()  # what the first batch that is ahead drew from
        self.is_exhausted = False  # whether the loader itself has ended
        self.has_dropped = False  # whether a collator has dropped a batch

    @property
    def has_more(self) -> bool:
        if not self._ahead:
            self.read_ahead()
        return self._ahead[0] is not _END

    def take(self, count: int) -> list[Fetched]:
        """Up to ``count`` batches. An error in a batch after them waits until that batch is due."""
        taken: list[Fetched] = []
        while self.has_more and len(taken) < count:
            if isinstance(self._ahead[0], Exception):
                raise self._ahead[0]
            taken.append(self._ahead.popleft())
        return taken

    def drop(self, count: int) -> None:
        """Read past the first batches, and no further."""
        deque(islice(self._fetches, count), maxlen=0)

    def read_ahead(self) -> None:
        """Fetch one more batch for a later :meth:`take`."""
        if not self._ahead:
            self.random_before_ahead = torch.get_rng_state()
        try:
            self._ahead.append(next(self._fetches, _END))
        except Exception as error:
            self._ahead.append(error)

    def _fetch(
        self, batches: Iterable[Any], limit: float, planned: float, limit_name: str, loader_state: Callable[[], Any]
    ) -> Iterator[Fetched]:
        if limit <= 0:
            return
        for number, batch in enumerate(filter(self._is_kept, batches), start=1):
            if number > planned and limit == math.inf:
                _report_overrun(number, planned, limit_name)
            yield Fetched(batch, loader_state())
            if number >= limit:
                return
        self.is_exhausted = True

    def _is_kept(self, batch: Any) -> bool:
        """A collator returns None to drop a batch. Lightning would drop the optimizer step with it."""
        self.has_dropped |= batch is None
        return batch is not None


def _report_overrun(number: int, planned: float, limit_name: str) -> None:
    advice = f"Correct its `__len__` or, to end each epoch there, set Trainer({limit_name}={planned})."
    if number == planned + 1:
        rank_zero_warn(f"The loader yields more than the {planned} batches its length says; all are used. {advice}")
    if number > planned + max(planned, _OVERRUN_ALLOWANCE):
        raise ValueError(f"The loader's length says {planned} batches, but it goes on after {number - 1}. {advice}")
