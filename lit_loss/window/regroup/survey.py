"""What neighbouring ranks tell each other of their microbatches, so that each can work out the same plan."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_loss.window.batches import tensors_in
from lit_loss.window.objective import PaddedPart
from lit_loss.window.regroup.entries import Entry, Path, entries_by_path, uncuttable
from lit_loss.window.regroup.rows import NARROWEST, Forms, Rows, Spans


class Kind(NamedTuple):
    """An entry's type in one microbatch."""

    part: int | None
    dtype: str
    shape: tuple[int, ...]  # of one row


class Microbatch:
    """One that the loader gave, taken apart."""

    def __init__(self, batch: Any, parts: Sequence[PaddedPart]) -> None:
        self.batch, self.parts = batch, parts
        self.entries = entries_by_path(batch, parts)
        self.lengths, self.spans = lengths_in(parts), [Spans.of(part.used) for part in parts]

    def has_derived_tokens(self) -> bool:
        """Whether the module computes a part's ids, mask or labels, rather than finding them in the batch."""
        held = set(map(id, tensors_in(self.batch)))
        return any(id(tensor) not in held for part in self.parts for tensor in part.known)

    def rows(self, forms: Forms, fills: Mapping[Path, Any]) -> Rows:
        """Refuses to trim what may not be padding, such as a second text that was padded to the same length."""
        for path, part in forms.items():
            entry = self.entries[path]
            if part is None or entry.is_known or path not in fills or not isinstance(entry.values, Tensor):
                continue
            dropped = entry.values[torch.from_numpy(~self.spans[part].inside())]
            if not ((dropped == fills[path]) | (dropped.isnan() & fills[path].isnan())).all():
                raise uncuttable(
                    path,
                    "holds varying values where `attention_mask` has padding, so trimming it could lose something",
                    "If they mean nothing, fill them with one value. Otherwise leave regroup off.",
                )
        return Rows.of(self.entries, self.spans, forms)


@dataclass(frozen=True, eq=False)
class Survey:
    """One rank's microbatches that have the same entries, without their contents."""

    lengths: list[np.ndarray]  # for each, [rows, parts]
    sizes: list[int]  # with their padding
    scored: list[np.ndarray]  # for each, [rows]
    kinds: list[dict[Path, Kind]]
    fills: dict[Path, Any]  # what each entry holds at a position of padding, if there is one
    padded_on_left: set[int]  # the parts that have padding before a row
    padded_on_right: set[int]

    @classmethod
    def of(cls, microbatches: Sequence[Microbatch]) -> "Survey":
        survey = cls([], [], [], [], {}, set(), set())
        for microbatch in microbatches:
            survey.lengths.append(microbatch.lengths)
            survey.sizes.append(sum(part.size for part in microbatch.parts))
            survey.scored.append(scored_in(microbatch.parts))
            survey.kinds.append({path: _kind_of(entry) for path, entry in microbatch.entries.items()})
            for index, spans in enumerate(microbatch.spans):
                survey._note_padding(microbatch, index, spans)
        return survey

    def _note_padding(self, microbatch: Microbatch, index: int, spans: Spans) -> None:
        firsts, lengths, width = spans
        if firsts.any():
            self.padded_on_left.add(index)
        if ((lengths > 0) & (firsts + lengths < width)).any():
            self.padded_on_right.add(index)
        for path, entry in microbatch.entries.items():
            if entry.part == index and path not in self.fills and isinstance(entry.values, Tensor):
                for row, column in np.argwhere(~spans.inside())[:1].tolist():
                    self.fills[path] = entry.values[row, column].clone()


def can_regroup(parts: Sequence[PaddedPart]) -> bool:
    return all(len(part.used) and part.used.shape[1] >= NARROWEST for part in parts)


def lengths_in(parts: Sequence[PaddedPart]) -> np.ndarray:
    """``[rows, parts]``."""
    return np.stack([part.lengths.numpy() for part in parts], 1)


def scored_in(parts: Sequence[PaddedPart]) -> np.ndarray:
    return np.sum([part.scored.numpy() for part in parts], 0)


def forms_of(surveys: Iterable[Survey], known_per_row: Collection[Path]) -> Forms:
    """Which entries have a value for each column. Raises a ValueError for one whose rows cannot be joined.

    Such an entry has its part's width in every microbatch. A row's own vector may have it in one by chance.
    """
    microbatches = [kinds for survey in surveys for kinds in survey.kinds]
    forms: dict[Path, int | None] = {}
    for path in microbatches[0]:
        kinds = [kinds[path] for kinds in microbatches]
        is_per_row = path in known_per_row or any(kind.part is None or kind.part != kinds[0].part for kind in kinds)
        forms[path] = None if is_per_row else kinds[0].part
        if is_per_row and (shape := max((kind.shape for kind in kinds), key=len))[1:]:
            raise uncuttable(
                path,
                f"has shape {shape} for each row, as an image does. Its cost does not follow the rows' lengths, so a "
                "microbatch of many short rows could run out of memory",
                "Leave regroup off.",
            )
        types = sorted({(kind.dtype, kind.shape if is_per_row else kind.shape[1:]) for kind in kinds})
        if len(types) > 1:
            first, second = (f"{dtype} of shape {shape}" for dtype, shape in types[:2])
            raise uncuttable(path, f"holds {first} in one of them, and {second} in another")
    return forms


def _kind_of(entry: Entry) -> Kind:
    if isinstance(entry.values, Tensor):
        return Kind(entry.part, str(entry.values.dtype), tuple(entry.values.shape[1:]))
    return Kind(None, "a list", ())
