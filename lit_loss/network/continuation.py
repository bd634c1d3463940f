"""Continuing prompts from left to right, one forward pass for each token."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lit_loss.functional.keys import uniform
from lit_loss.network.inference import Prompts
from lit_loss.parallel.placement import is_sharded

Draw = Callable[[Tensor, Tensor], Tensor]  # from [n, columns] logits and [n] uniform numbers, to [n] tokens


class Continuation:
    """The rows so far, on the host. A row that draws an end token is filled up with it.

    With ``in_step``, all rows are at the same column, as a key-value cache without padding needs. They start at the end
    of the shortest prompt, and a row draws nothing until it is past its own. Otherwise each starts at its own end.
    """

    def __init__(self, prompts: Prompts, new_tokens: int, end_ids: Sequence[int], *, in_step: bool) -> None:
        self._prompts, self._end_ids = prompts, prompts.ids.new_tensor(end_ids)
        self._ends = prompts.lengths + new_tokens  # the column after each row's last token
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
        tokens = self.ids[rows, columns] = draw(logits[rows], uniform(self._prompts.keys[rows, columns]))
        has_ended = torch.isin(tokens, self._end_ids)
        for row, column in zip(rows[has_ended].tolist(), columns[has_ended].tolist(), strict=True):
            self.ids[row, column:], self._ends[row] = int(self.ids[row, column]), column + 1
        self.columns += 1


def on_any_rank(model: nn.Module, device: torch.device) -> Callable[[bool], bool]:
    """A sharded model's forward pass needs every rank, so each goes on for as long as any has tokens to add."""
    if not (is_sharded(model) and dist.is_initialized()):
        return bool

    def agreed(flag: bool) -> bool:
        dist.all_reduce(value := torch.tensor(int(flag), device=device), dist.ReduceOp.MAX)
        return bool(value)

    return agreed
