"""Rows without their padding: the form in which they are cut out of microbatches, sent, and padded again."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_loss.window.regroup.entries import Entry, Path

Forms = Mapping[Path, int | None]  # for each entry, the part whose columns it has; None for one value a row

# A batch of one column is taken for the placeholder of a rank without documents. So it stays as it is, and no other
# microbatch is trimmed that far.
NARROWEST = 2


class Spans(NamedTuple):
    """Where a padded part's rows are: from each one's first used column to its last. Gaps inside a row stay in it."""

    firsts: np.ndarray
    lengths: np.ndarray
    width: int

    @classmethod
    def of(cls, is_used: Tensor) -> "Spans":
        used = is_used.numpy()
        if not (width := used.shape[1]):
            return cls(np.zeros(len(used), int), np.zeros(len(used), int), width)
        firsts = used.argmax(1)
        return cls(firsts, (width - used[:, ::-1].argmax(1) - firsts) * used.any(1), width)

    def inside(self) -> np.ndarray:
        """``[rows, width]``: False at the padding before and after each row."""
        columns = np.arange(self.width)
        return (columns >= self.firsts[:, None]) & (columns < (self.firsts + self.lengths)[:, None])


class Selection(NamedTuple):
    """The rows of a new microbatch."""

    indices: np.ndarray
    widths: list[int]  # of its parts


@dataclass(frozen=True, eq=False)
class Rows:
    """An entry with a value for each column is held flat, one row after another."""

    forms: Forms
    lengths: np.ndarray  # [rows, parts]
    entries: dict[Path, Any]

    @classmethod
    def of(cls, entries: Mapping[Path, Entry], spans: Sequence[Spans], forms: Forms) -> "Rows":
        places = [torch.from_numpy(np.flatnonzero(own.inside())) for own in spans]

        def trimmed(values: Any, part: int | None) -> Any:
            return values if part is None else values.flatten(0, 1)[places[part]]

        lengths = np.stack([own.lengths for own in spans], 1)
        return cls(forms, lengths, {path: trimmed(entries[path].values, part) for path, part in forms.items()})

    @classmethod
    def joined(cls, many: Sequence["Rows"]) -> "Rows":
        def join(pieces: list[Any]) -> Any:
            return torch.cat(pieces) if isinstance(pieces[0], Tensor) else list(chain(*pieces))

        entries = {path: join([rows.entries[path] for rows in many]) for path in many[0].forms}
        return cls(many[0].forms, np.concatenate([rows.lengths for rows in many]), entries)

    def take(self, indices: np.ndarray) -> "Rows":
        lengths, starts = self.lengths[indices], self._starts()[indices]
        moves = starts - (lengths.cumsum(0) - lengths)
        places = [move.repeat(own) + np.arange(own.sum()) for move, own in zip(moves.T, lengths.T, strict=True)]
        return Rows(self.forms, lengths, self._picked(self.entries, indices, places))

    def trimmed(self, indices: np.ndarray) -> Selection:
        """These rows, at the least widths that they need."""
        return Selection(indices, self.lengths[indices].max(0).clip(min=NARROWEST).tolist())

    def padded(
        self, selections: Sequence[Selection], on_left: Sequence[bool], fills: Mapping[Path, Tensor]
    ) -> Iterator[dict[Path, Any]]:
        """The entries of each microbatch. An entry needs no fill if none of them pads it."""
        entries = self.entries | {
            path: torch.cat([self.entries[path], fills[path][None]])
            for path, part in self.forms.items()
            if part is not None and path in fills
        }
        starts, place_of_fill = self._starts(), self.lengths.sum(0)
        for indices, widths in selections:
            places = []
            for part, width in enumerate(widths):
                lengths = self.lengths[indices, part]
                spans = Spans((width - lengths) * on_left[part], lengths, width)
                in_rows = (starts[indices, part] - spans.firsts)[:, None] + np.arange(width)
                places.append(np.where(spans.inside(), in_rows, place_of_fill[part]))
            yield self._picked(entries, indices, places)

    def _starts(self) -> np.ndarray:
        """``[rows, parts]``: each row's place among the flat values."""
        return self.lengths.cumsum(0) - self.lengths

    def _picked(self, entries: Mapping[Path, Any], rows: np.ndarray, places: Sequence[np.ndarray]) -> dict[Path, Any]:
        """Flat entries at their part's places, and the others at the rows."""

        def pick(values: Any, at: np.ndarray) -> Any:
            return values[torch.from_numpy(at)] if isinstance(values, Tensor) else [values[index] for index in at]

        return {path: pick(entries[path], rows if part is None else places[part]) for path, part in self.forms.items()}
