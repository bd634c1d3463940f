"""Continuing prompts from left to right, one forward pass for each token."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from traceback import walk_tb
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lit_loss.functional.endings import Endings
from lit_loss.functional.keys import uniform
from lit_loss.network.inference import Prompts
from lit_loss.parallel.placement import is_sharded

Draw = Callable[[Tensor, Tensor], Tensor]  # from [n, columns] logits and [n] uniform numbers, to [n] tokens
_DONE, _GOES_ON, _FAILED = range(3)


class Continuation:
    """The rows so far, on the host. A row that has ended is filled up with an end token.

    With ``in_step``, all rows are at the same column, as a key-value cache without padding needs. They start at the end
    of the shortest prompt, and a row draws nothing until it is past its own. Otherwise each starts at its own end.
    """

    def __init__(self, prompts: Prompts, endings: Endings, *, in_step: bool) -> None:
        self._prompts, self._endings = prompts, endings
        self._ends = prompts.lengths + prompts.new_tokens  # the column after each row's last token
        self.ids = prompts.ids.clone()
        self.columns = prompts.lengths.clone()  # the one that each row's next logits are for
        if in_step and len(self.columns):
            self.columns.fill_(self.columns.min())

    @property
    def is_finished(self) -> bool:
        return bool((self.columns.maximum(self._prompts.lengths) >= self._ends).all())

    @property
    def new_tokens(self) -> int:
        """The most that any row has or will have."""
        return max((self._ends - self._prompts.lengths).tolist(), default=0)

    def advance(self, logits: Tensor, draw: Draw) -> None:
        """Take the ``[rows, vocabulary]`` logits for ``columns``."""
        (rows,) = ((self._prompts.lengths <= self.columns) & (self.columns < self._ends)).nonzero(as_tuple=True)
        columns = self.columns[rows]
        self.ids[rows, columns] = draw(logits[rows], uniform(self._prompts.keys[rows, columns]))
        starts = self._prompts.lengths[rows]
        for row, start, column in zip(rows.tolist(), starts.tolist(), columns.tolist(), strict=True):
            if ending := self._endings.find(row, self.ids[row, start : column + 1], column - start):
                self.ids[row, column + 1 :], self._ends[row] = ending.fill, column + 1
        self.columns += 1


@contextmanager
def with_other_ranks(model: nn.Module, device: torch.device) -> Iterator[Callable[[bool], bool]]:
    """Gives a function that tells whether any rank has tokens to add, since a sharded model's passes need them all.

    An error between two passes reaches the other ranks in their next call of it.
    """
    if not (is_sharded(model) and dist.is_initialized()):
        yield bool
        return
    highest = _GOES_ON

    def agree(state: int) -> int:
        dist.all_reduce(value := torch.tensor(state, device=device), dist.ReduceOp.MAX)
        return int(value)

    def goes_on(has_more: bool) -> bool:
        nonlocal highest
        highest = agree(_GOES_ON if has_more else _DONE)
        if highest == _FAILED:
            raise RuntimeError("This call failed on another rank, whose error says why.")
        return highest == _GOES_ON

    try:
        yield goes_on
    except Exception as error:
        # A RuntimeError, such as a lack of memory, may come from inside a pass, where the others wait for weights.
        if highest == _GOES_ON and (not isinstance(error, RuntimeError) or _is_between_passes(error)):
            agree(_FAILED)
        raise


def between_passes(function: Any) -> Any:
    """A user's function, whose every error reaches the other ranks. Anything else is returned as it is."""
    return partial(_call_between_passes, function) if callable(function) else function


def _call_between_passes(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def _is_between_passes(error: Exception) -> bool:
    return any(frame.f_code is _call_between_passes.__code__ for frame, _ in walk_tb(error.__traceback__))
