"""Rows: a cache's documents, split or truncated to the length that a model takes."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from lit_loss.data.cache import TokenCache
from lit_loss.functional.cross_entropy import IGNORE_INDEX

Overlong = Literal["split", "truncate"]


class Rows(Dataset[dict[str, Tensor]]):
    """The rows of the chosen documents that have something to score, and counts of what became of the rest.

    A row's first token is only context, so the rows of a split document overlap by one, and each token is scored once.
    """

    def __init__(self, cache: TokenCache, chosen: np.ndarray | slice, max_length: int, overlong: Overlong) -> None:
        self._cache = cache
        ends = cache.ends()
        sizes = np.diff(ends, prepend=0)[chosen]
        ends = ends[chosen]
        self.documents, self.overlong_documents = len(sizes), int((sizes > max_length).sum())
        self.truncated_tokens = int((sizes - max_length).clip(0).sum()) if overlong == "truncate" else 0

        stride = max_length - 1
        pieces = ((sizes - 2) // stride + 1).clip(1, 1 if overlong == "truncate" else None)
        firsts = pieces.cumsum() - pieces
        starts = np.repeat(ends - sizes - firsts * stride, pieces) + np.arange(pieces.sum()) * stride
        lengths = np.minimum(np.repeat(ends, pieces) - starts, max_length).astype(np.int32)
        scored = lengths - 1
        if cache.info["has_unscored"]:
            scored = scored - (cache.unscored_before(starts + lengths) - cache.unscored_before(starts + 1))
        self.unscored_documents = int((np.add.reduceat(scored, firsts) == 0).sum()) if len(firsts) else 0
        self._starts, self.lengths = starts[scored > 0], lengths[scored > 0]
        self.tokens, self.scored_tokens = int(self.lengths.sum()), int(scored.sum())

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        start = self._starts[index]
        stored = torch.from_numpy(np.array(self._cache.tokens[start : start + self.lengths[index]], np.int64))
        labels = stored.masked_fill(stored < 0, IGNORE_INDEX)
        labels[0] = IGNORE_INDEX
        return {"input_ids": torch.where(stored < 0, ~stored, stored), "labels": labels}
