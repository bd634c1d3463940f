"""The keys and values that a block model's finished blocks leave for its later passes."""

import torch
from torch import Tensor

CACHE_KEY = "key_value_cache"


class KeyValueCache:
    """Each attention layer's keys and values so far. ``generate`` gives it to a ``forward`` that names it.

    The argument is ``key_value_cache``. The network then gets only some columns of each row, with their
    ``position_ids``, and an ``attention_mask`` of ``[rows, 1, columns given, columns so far]``.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._layers: list[list[Tensor]] = []
        self._index, self._length, self._calls = torch.empty(0, 1, 0, 1), 0, 0

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store a layer's keys and values. Layers are told apart by the order of their calls in a forward pass.

        Args:
            keys: ``[rows, heads, columns given, features]``, after any rotary embedding.
            values: ``[rows, heads, columns given, features]``.

        Returns:
            The keys and values to attend to, ``[rows, heads, columns so far, features]``. Column i is position i.
        """
        rows, _, width, _ = self._index.shape
        for new in (keys, values):
            if new.ndim != 4 or (new.shape[0], new.shape[2]) != (rows, width):
                raise ValueError(
                    f"`extend` takes [rows, heads, columns, features], here with {rows} rows and {width} columns, but "
                    f"got {tuple(new.shape)}."
                )
        if self._calls == len(self._layers):
            # Zeros, since attention multiplies even the values that its mask hides.
            self._layers.append([new.new_zeros(*new.shape[:2], self._capacity, new.shape[3]) for new in (keys, values)])
        stored, index = self._layers[self._calls], self._index.to(keys.device)
        self._calls += 1
        for old, new in zip(stored, (keys, values), strict=True):
            old.scatter_(2, index.expand_as(new), new)
        return stored[0].narrow(2, 0, self._length), stored[1].narrow(2, 0, self._length)

    def _begin_pass(self, columns: Tensor, length: int) -> None:
        """The next pass writes these ``[rows, width]`` columns, and reads the first ``length``."""
        self._index, self._length, self._calls = columns[:, None, :, None], length, 0

    def _keep_rows(self, rows: Tensor) -> None:
        for stored in self._layers:  # one at a time, so that the cache is never held twice
            stored[:] = [old[rows.to(old.device, non_blocking=True)] for old in stored]


class CachedRows:
    """Plans the passes over one batch of growing rows: which columns each must read, given what is cached.

    Rows are at different columns, so each has a window of its own. The windows are equally wide: a row that needs
    fewer columns reads some cached ones again, which gives the same keys.
    """

    def __init__(self, rows: int, length: int) -> None:
        self._cache = KeyValueCache(length)
        self._rows = torch.arange(rows, device="cpu")
        self._final = torch.zeros_like(self._rows)  # how many of each row's columns are cached for good

    def plan(self, rows: Tensor, first_read: Tensor, final: Tensor, ends: Tensor) -> Tensor:
        """The ``[n, width]`` columns for a pass on n rows. A row that is left out can't come back.

        The other arguments are ``[n]`` each: the first column whose output is read, the number of columns whose tokens
        will not change any more, and the number that the row's outputs depend on.
        """
        if len(rows) < len(self._rows):
            staying = torch.searchsorted(self._rows, rows)
            self._cache._keep_rows(staying)
            self._rows, self._final = rows, self._final[staying]
        width = int((ends - self._final.minimum(first_read)).max())
        self._final = final
        return (ends - width).clamp(min=0)[:, None] + torch.arange(width, device="cpu")

    def cache_for(self, columns: Tensor, length: int) -> KeyValueCache:
        """The cache for a pass on the planned columns, which are now on the device."""
        self._cache._begin_pass(columns, length)
        return self._cache
