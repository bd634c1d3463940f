"""Rows without their padding: the form in which they are cut out of microbatches, sent, and padded again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_loss.window.objective import PaddedPart
from lit_loss.window.regroup.entries import Entry, Path

Forms = Mapping[Path, int | None]  # for each entry, the part whose columns it has; None for one value a row

# A batch of one column is taken for the placeholder of a rank without documents. So it stays as it is, and no other
# microbatch is trimmed that far.
NARROWEST = 2


def spans_of(is_used: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Each row's first used column, and the number of columns up to its last. Gaps inside a row stay in it."""
    used = is_used.numpy()
    if not used.shape[1]:
        return np.zeros(len(used), int), np.zeros(len(used), int)
    firsts = used.argmax(1)
    return firsts, (used.shape[1] - used[:, ::-1].argmax(1) - firsts) * used.any(1)


def inside_rows(part: PaddedPart) -> np.ndarray:
    """``[rows, width]``: False at the padding before and after each row."""
    return _inside(*spans_of(part.used), part.used.shape[1])


@dataclass(frozen=True, eq=False)
class Rows:
    """An entry with a value for each column is held flat, one row after another."""

    forms: Forms
    lengths: np.ndarray  # [rows, parts]
    entries: dict[Path, Any]

    @classmethod
    def of(cls, entries: Mapping[Path, Entry], parts: Sequence[PaddedPart], forms: Forms) -> "Rows":
        places = [tuple(map(torch.from_numpy, inside_rows(part).nonzero())) for part in parts]
        values: dict[Path, Any] = {path: entry.values for path, entry in entries.items()}
        trimmed = {path: values[path] if part is None else values[path][places[part]] for path, part in forms.items()}
        return cls(forms, np.stack([spans_of(part.used)[1] for part in parts], 1), trimmed)

    @classmethod
    def joined(cls, many: Sequence["Rows"]) -> "Rows":
        def join(pieces: list[Any]) -> Any:
            return torch.cat(pieces) if isinstance(pieces[0], Tensor) else list(chain(*pieces))

        entries = {path: join([rows.entries[path] for rows in many]) for path in many[0].forms}
        return cls(many[0].forms, np.concatenate([rows.lengths for rows in many]), entries)

    @property
    def widths(self) -> list[int]:
        """The least that each part needs."""
        return self.lengths.max(0).clip(min=NARROWEST).tolist()

    def take(self, indices: np.ndarray) -> "Rows":
        lengths, starts = self.lengths[indices], (self.lengths.cumsum(0) - self.lengths)[indices]
        moves = starts - (lengths.cumsum(0) - lengths)
        places = [move.repeat(own) + np.arange(own.sum()) for move, own in zip(moves.T, lengths.T, strict=True)]

        def taken(values: Any, part: int | None) -> Any:
            if not isinstance(values, Tensor):
                return [values[index] for index in indices]
            return values[torch.from_numpy(indices if part is None else places[part])]

        return Rows(self.forms, lengths, {path: taken(self.entries[path], part) for path, part in self.forms.items()})

    def padded(self, widths: Sequence[int], on_left: Sequence[bool], fills: Mapping[Path, Any]) -> dict[Path, Any]:
        """The entries of one microbatch, with each part padded to its width."""
        sources = []  # for each part and column, its place among the flat values; the fill comes after those
        for lengths, width, is_left in zip(self.lengths.T, widths, on_left, strict=True):
            inside = _inside((width - lengths) * is_left, lengths, width)
            sources.append(torch.from_numpy(np.where(inside, inside.cumsum().reshape(inside.shape) - 1, lengths.sum())))

        def pad(path: Path, part: int) -> Tensor:
            values = self.entries[path]
            fill = torch.as_tensor(fills[path], device="cpu").to(values.dtype).expand(1, *values.shape[1:])
            return torch.cat([values, fill])[sources[part]]

        return {path: self.entries[path] if part is None else pad(path, part) for path, part in self.forms.items()}


def _inside(firsts: np.ndarray, lengths: np.ndarray, width: int) -> np.ndarray:
    columns = np.arange(width) - firsts[:, None]
    return (columns >= 0) & (columns < lengths[:, None])
