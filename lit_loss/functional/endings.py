"""Where a generated row ends, for causal and diffusion models alike."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Stop = Callable[[int, list[int]], bool]  # from a row's index and its new tokens so far


class Ending(NamedTuple):
    length: int  # of the new tokens that stay
    fill: int  # the token that takes the place of the others


class Endings:
    """A row ends at its first end token, or once ``stop`` says so. The latter is filled up with the first end id."""

    def __init__(self, end_token_id: int | Sequence[int] | None, stop: Stop | None = None) -> None:
        try:
            given = torch.as_tensor(() if end_token_id is None else end_token_id, device="cpu")
        except (TypeError, ValueError, RuntimeError):
            given = None
        if given is None or given.dtype == torch.bool or (given != given.long()).any():
            raise ValueError(f"end_token_id must be a token id or a list of them, but is {end_token_id!r}.")
        self.end_ids: list[int] = given.long().flatten().tolist()
        self._stop = stop
        if stop is not None and not callable(stop):
            raise ValueError(f"stop must be a function of a row's index and its new tokens, but is {stop!r}.")
        if stop is not None and not self.end_ids:
            raise ValueError("A row that `stop` ends is filled up with an end token, so give end_token_id too.")

    def find(self, row: int, tokens: Tensor, checked: int) -> Ending | None:
        """The ending among a row's final new tokens, of which the first ``checked`` are known to hold none."""
        for length, token in enumerate(tokens[checked:].tolist(), checked + 1):
            if token in self.end_ids:
                return Ending(length, token)
        if self._stop is not None and self._stop(row, tokens.tolist()):
            return Ending(len(tokens), self.end_ids[0])
        return None
