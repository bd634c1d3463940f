"""Rows: a cache's documents, split or truncated to the length that a model takes."""

import tempfile
from collections.abc import Collection
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from lit_loss.data.cache.reading import NO_GROUP, TokenCache
from lit_loss.data.records import SIDES
from lit_loss.functional.cross_entropy import IGNORE_INDEX
from lit_loss.mixins.grpo.columns import COLUMNS_KEY

Overlong = Literal["split", "truncate"]


class Rows(Dataset[dict[str, Any]]):
    """The rows of the chosen documents that have something to score, and counts of what became of the rest.

    A row's first token is only context, so the rows of a split document overlap by one, and each token is scored once.

    Args:
        cache: Holds the documents.
        is_chosen: A truth value for each document, or None for all.
        max_length: The most tokens in a row.
        overlong: What becomes of a longer sequence.
        extras: Whether rows have ``"weights"`` and ``"groups"``. All that meet in a batch need the same keys.
    """

    def __init__(
        self,
        cache: TokenCache,
        is_chosen: np.ndarray | None,
        max_length: int,
        overlong: Overlong,
        extras: Collection[str] = (),
    ) -> None:
        self.cache, self.extras = cache, extras
        self._max_length, self._truncates = max_length, overlong == "truncate"
        self.documents = cache.documents if is_chosen is None else int(is_chosen.sum())
        self.tokens = self.scored_tokens = self.truncated_tokens = 0
        self._overlong, self._scored = _DistinctCount(), _DistinctCount()
        # Files, so that the index takes no memory either.
        with (
            tempfile.TemporaryFile(dir=cache.folder.parent) as starts_file,
            tempfile.TemporaryFile(dir=cache.folder.parent) as lengths_file,
        ):
            for documents, starts, ends in cache.spans():
                taken = slice(None) if is_chosen is None else is_chosen[documents]
                starts, lengths = self._cut(documents[taken], starts[taken], ends[taken])
                starts_file.write(starts.astype("<i8").data)
                lengths_file.write(lengths.astype("<i4").data)
            starts_file.flush()
            lengths_file.flush()
            self.starts = np.memmap(starts_file, "<i8", "r") if self.tokens else np.zeros(0, "<i8")
            self.lengths = np.memmap(lengths_file, "<i4", "r") if self.tokens else np.zeros(0, "<i4")

    @property
    def overlong_documents(self) -> int:
        return self._overlong.count

    @property
    def scored_documents(self) -> int:
        return self._scored.count

    def _cut(self, documents: np.ndarray, first_places: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the rows of these sequences start, and their lengths. They are also counted."""
        sizes, stride = ends - first_places, self._max_length - 1
        pieces = ((sizes - 2) // stride + 1).clip(1, 1 if self._truncates else None)
        firsts = pieces.cumsum() - pieces
        starts = np.repeat(first_places - firsts * stride, pieces) + np.arange(pieces.sum()) * stride
        lengths = np.minimum(np.repeat(ends, pieces) - starts, self._max_length)
        scored = lengths - 1 - self.cache.unscored(starts + 1, starts + lengths)

        self._overlong.add(documents[sizes > self._max_length])
        self._scored.add(np.repeat(documents, pieces)[scored > 0])
        self.truncated_tokens += int((sizes - lengths).sum()) if self._truncates else 0
        self.tokens += int(lengths[scored > 0].sum())
        self.scored_tokens += int(scored.sum())
        return starts[scored > 0], lengths[scored > 0]

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._row(int(self.starts[index]), int(self.lengths[index]))

    def _row(self, start: int, length: int) -> dict[str, Tensor]:
        span = slice(start, start + length)
        stored = torch.from_numpy(np.array(self.cache.tokens[span], np.int64))
        labels = stored.masked_fill(stored < 0, IGNORE_INDEX)
        labels[0] = IGNORE_INDEX
        row = {"input_ids": torch.where(stored < 0, ~stored, stored), "labels": labels}
        if "weights" in self.extras:
            weights = self.cache.extras.get("weights")
            row["loss_weights"] = torch.ones(len(labels)) if weights is None else torch.tensor(weights[span])
        if "groups" in self.extras:
            row["group_id"] = torch.tensor(self._group_at(start))
        return row

    def blank_with_extras(self) -> dict[str, Tensor] | None:
        """A row of no tokens, if rows have further keys than the ids and labels."""
        keys = {"weights": ("loss_weights", torch.float32), "groups": ("group_id", torch.int64)}
        extras = {key: torch.zeros(0, dtype=dtype) for name, (key, dtype) in keys.items() if name in self.extras}
        return {"input_ids": torch.zeros(0, dtype=torch.int64), **extras} if extras else None

    def _group_at(self, place: int) -> int:
        """A document that names no group is a group of its own, with a negative id."""
        extras, sequence = self.cache.extras, int(np.searchsorted(self.cache.ends, place, side="right"))
        if "groups" in extras and extras["groups"][sequence] != NO_GROUP:
            return int(extras["groups"][sequence])
        while "continues" in extras and extras["continues"][sequence]:
            sequence -= 1
        return -1 - int(self.cache.folder.name[:15], 16) - sequence


class PairRows(Rows):
    """An item is a pair: a row for each side. Its length is that of both, so that a pack always has room for both.

    A pair can't be split, so an overlong one is left out unless it is truncated. That cuts only the answers' ends.
    """

    def _cut(self, documents: np.ndarray, first_places: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        lengths = np.minimum(ends - first_places, self._max_length)
        scored = lengths - 1 - self.cache.unscored(first_places + 1, first_places + lengths)
        documents = documents[::2]
        starts, ends, lengths, scored = (values.reshape(-1, 2) for values in (first_places, ends, lengths, scored))
        lost = (ends - starts - lengths).sum(1)
        is_kept = (scored > 0).all(1) & ((lost == 0) | self._truncates)
        for pair in np.flatnonzero(is_kept & (lost > 0) & (lengths[:, 0] == lengths[:, 1])):
            chosen, rejected = (self.cache.tokens[start : start + self._max_length] for start in starts[pair])
            is_kept[pair] = (chosen != rejected).any()

        self._overlong.add(documents[lost > 0])
        self._scored.add(documents[is_kept])
        self.truncated_tokens += int(lost.sum()) if self._truncates else 0
        self.tokens += int(lengths[is_kept].sum())
        self.scored_tokens += int(scored[is_kept].sum())
        return starts[is_kept, 0], lengths[is_kept].sum(1)

    def __getitem__(self, index: int) -> dict[str, Any]:
        start = int(self.starts[index])
        middle = int(self.cache.ends[np.searchsorted(self.cache.ends, start, side="right")])
        chosen = min(middle - start, self._max_length)
        rows = self._row(start, chosen), self._row(middle, int(self.lengths[index]) - chosen)
        return dict(zip(SIDES, rows, strict=True))


class PromptRows(Rows):
    """A row is a whole prompt, with its whole reference answer and its record's columns.

    The model never sees the answer, so only the prompt has to fit. One that does not is left out.
    """

    def _cut(self, documents: np.ndarray, first_places: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        lengths = self.cache.extras["prompt_lengths"][np.searchsorted(self.cache.ends, ends)]
        fits = (lengths > 0) & (lengths <= self._max_length)
        self._overlong.add(documents[lengths > self._max_length])
        self._scored.add(documents[fits])
        self.tokens = self.scored_tokens = self.tokens + int(lengths[fits].sum())
        return first_places[fits], (ends - first_places)[fits]

    def __getitem__(self, index: int) -> dict[str, Any]:
        sequence = int(np.searchsorted(self.cache.ends, self.starts[index], side="right"))
        return super().__getitem__(index) | {COLUMNS_KEY: self.cache.columns_of(sequence)}


class _DistinctCount:
    """Counts the distinct values among numbers that come in order."""

    def __init__(self) -> None:
        self.count, self._last = 0, -1

    def add(self, numbers: np.ndarray) -> None:
        self.count += int(np.count_nonzero(np.diff(numbers, prepend=self._last)))
        self._last = numbers[-1] if len(numbers) else self._last
