"""Rows: a cache's documents, split or truncated to the length that a model takes."""

import tempfile
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from lit_loss.data.cache import TokenCache
from lit_loss.functional.cross_entropy import IGNORE_INDEX

Overlong = Literal["split", "truncate"]

_ROW = np.dtype([("start", "<i8"), ("length", "<i4")])


class Rows(Dataset[dict[str, Tensor]]):
    """The rows of the chosen documents that have something to score, and counts of what became of the rest.

    A row's first token is only context, so the rows of a split document overlap by one, and each token is scored once.
    """

    def __init__(self, cache: TokenCache, chosen: np.ndarray | None, max_length: int, overlong: Overlong) -> None:
        self.cache, self._max_length, self._truncates = cache, max_length, overlong == "truncate"
        self.documents = self.overlong_documents = self.unscored_documents = 0
        self.tokens = self.scored_tokens = self.truncated_tokens = 0
        is_chosen = np.zeros(cache.info["documents"], bool)
        is_chosen[slice(None) if chosen is None else chosen] = True
        with tempfile.TemporaryFile(dir=cache.folder.parent) as file:  # so that the index takes no memory either
            for documents, starts, ends in cache.spans():
                file.write(self._cut(starts[is_chosen[documents]], ends[is_chosen[documents]]).tobytes())
            file.flush()
            index = np.memmap(file, _ROW, "r") if self.tokens else np.zeros(0, _ROW)
        self._starts, self.lengths = index["start"], index["length"]

    def _cut(self, document_starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """The rows of these documents, which are also counted."""
        sizes, stride = ends - document_starts, self._max_length - 1
        pieces = ((sizes - 2) // stride + 1).clip(1, 1 if self._truncates else None)
        firsts = pieces.cumsum() - pieces
        starts = np.repeat(document_starts - firsts * stride, pieces) + np.arange(pieces.sum()) * stride
        lengths = np.minimum(np.repeat(ends, pieces) - starts, self._max_length)
        scored = lengths - 1 - self.cache.unscored(starts + 1, starts + lengths)

        self.documents += len(sizes)
        self.overlong_documents += int((sizes > self._max_length).sum())
        self.unscored_documents += int((np.add.reduceat(scored, firsts) == 0).sum())
        self.truncated_tokens += int((sizes - lengths).sum()) if self._truncates else 0
        self.tokens += int(lengths[scored > 0].sum())
        self.scored_tokens += int(scored.sum())
        return np.rec.fromarrays([starts[scored > 0], lengths[scored > 0]], dtype=_ROW)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        start = self._starts[index]
        stored = torch.from_numpy(np.array(self.cache.tokens[start : start + self.lengths[index]], np.int64))
        labels = stored.masked_fill(stored < 0, IGNORE_INDEX)
        labels[0] = IGNORE_INDEX
        return {"input_ids": torch.where(stored < 0, ~stored, stored), "labels": labels}
