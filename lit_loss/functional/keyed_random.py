"""Random numbers that belong to a row, wherever the row is in a batch and whatever it is padded or packed with."""

import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lit_loss.functional.cross_entropy import IGNORE_INDEX
from lit_loss.functional.diffusion.units import kept_of, last_scored, number_runs, sample_ids_of
from lit_loss.functional.documents import document_offsets
from lit_loss.functional.keys import key_of, uniform
from lit_loss.functional.targets import TOKEN_KEYS, token_targets

_FIXED, _ROW, _TOKEN, _LOT, _JITTER = range(-5, 0)


@dataclass(frozen=True, eq=False)
class Rows:
    """The n rows of a tensor, or the n documents of a token batch, named by what they hold."""

    keys: Tensor  # [n]
    tiebreaks: Tensor  # [n]: these tell apart rows that share a key, unless they are true copies
    is_counted: Tensor  # [n]: False for one with nothing to score, which some layouts add as a placeholder
    index: Tensor  # each row's place among the n, or for a token batch each position's document's
    offsets: Tensor | None  # [rows, length]: each token's place in its document

    def fixed_seeds(self, seed: int) -> Tensor:
        """``[n]``: the seeds of evaluation, which depend on nothing but the row."""
        return key_of(_FIXED, seed, self.keys)


class KeyedRandom:
    """Uniform random numbers for the rows of one microbatch. They are float64, on the host, and never 0 or 1.

    ``window.random`` makes these in ``prepare_window``. One that is made directly has the numbers of evaluation.
    A number depends on its row and on the ``name`` that it is asked for by, so the same name gives it again.

    In a token batch, a row is a document. Its numbers come as ``[rows, length, ...]``, the same at all of the
    document's positions, so that code for padded batches serves packed ones too.

    Args:
        rows: A token batch with ``input_ids``, or a tensor whose rows identify the batch's, such as their indices.
        seed: The seed of all the numbers.
    """

    def __init__(self, rows: Mapping[str, Any] | Tensor, *, seed: int = 0) -> None:
        found = read_rows(rows)
        self._set(found.fixed_seeds(seed), found.index, found.offsets)

    def row_uniform(self, name: str, *shape: int) -> Tensor:
        """Independent numbers for each row, as ``[rows, *shape]``.

        Args:
            name: What they are for, such as ``"time"``.
            *shape: The shape of each row's numbers. By default it has one.
        """
        return _uniforms(key_of(self._seeds, _ROW, _number_of(name)), shape)[self._index]

    def token_uniform(self, name: str, *shape: int) -> Tensor:
        """Independent numbers for each token of a token batch, as ``[rows, length, *shape]``.

        Args:
            name: What they are for.
            *shape: The shape of each token's numbers. By default it has one.
        """
        if self._offsets is None:
            raise ValueError("token_uniform needs a token batch with `input_ids`. For a tensor, use row_uniform.")
        return _uniforms(key_of(key_of(self._seeds, _TOKEN, _number_of(name))[self._index], self._offsets), shape)

    def stratified(self, name: str) -> Tensor:
        """One number for each row. Of a training window's n rows, one falls into each n-th of the range.

        Each is still uniform, so a mean over the rows stays unbiased, and has less variance. In evaluation, where
        no row may depend on another, they are independent.

        Args:
            name: What they are for.
        """
        jitters = uniform(key_of(self._seeds, _JITTER, _number_of(name)))
        if self._window_lots is None or not len(window := self._window_lots(name)):
            return jitters[self._index]
        strata = torch.searchsorted(window, lots_of(self._seeds, name)).clamp(max=len(window) - 1)
        return ((strata + jitters) / len(window)).clamp(max=math.nextafter(1, 0))[self._index]

    def _set(
        self, seeds: Tensor, index: Tensor, offsets: Tensor | None, window_lots: Callable[[str], Tensor] | None = None
    ) -> None:
        self._seeds, self._index, self._offsets, self._window_lots = seeds, index, offsets, window_lots


def seeded_random(
    seeds: Tensor, index: Tensor, offsets: Tensor | None, window_lots: Callable[[str], Tensor] | None = None
) -> KeyedRandom:
    """For rows whose ``[n]`` seeds are known. ``window_lots`` gives the sorted `lots_of` of the whole window."""
    random = KeyedRandom.__new__(KeyedRandom)
    random._set(seeds, index, offsets, window_lots)
    return random


def lots_of(seeds: Tensor, name: str) -> Tensor:
    """A row's stratum is the place of its lot among the window's."""
    return key_of(seeds, _LOT, _number_of(name))


def read_rows(given: Any) -> Rows:
    if isinstance(given, Tensor) and given.ndim:
        keys = _hash_of_rows(given)
        index = torch.arange(len(keys), device="cpu")
        return Rows(keys, torch.zeros_like(keys), torch.ones_like(keys, dtype=torch.bool), index, None)
    if isinstance(given, Mapping) and getattr(given.get("input_ids"), "ndim", None) == 2:
        return _documents({key: values.cpu() for key, values in given.items() if isinstance(values, Tensor)})
    raise TypeError(
        "Keyed random numbers need to know the rows: give a token batch with `input_ids` of shape [rows, length], or "
        f"a tensor with a row for each, such as their indices in the dataset. This is a {type(given).__name__}."
    )


def _documents(batch: dict[str, Tensor]) -> Rows:
    ids = batch["input_ids"]
    # Labels of another shape, such as a class for each row, don't say which tokens are scored.
    read = {k: v for k, v in batch.items() if k in TOKEN_KEYS and ("labels" not in k or v.shape == ids.shape)}
    targets = token_targets(read, shift=False, labels_are_inputs=True)
    kept = kept_of(targets)
    offsets = document_offsets(kept, targets.documents)
    index = number_runs(torch.zeros_like(offsets) if targets.documents is None else targets.documents)

    def sums(values: Tensor, is_added: Tensor) -> Tensor:
        count = int(index.max()) + 1 if index.numel() else 0
        return offsets.new_zeros(count).index_add(0, index[is_added], values.expand_as(index)[is_added])

    tokens = key_of(offsets, ids)
    if (sample_ids := sample_ids_of(read, targets)) is None:
        # Only up to the last target: with no attention mask, what follows it may be padding.
        keys = sums(tokens, kept & (offsets <= last_scored(offsets, index, targets.scored)))
    else:
        keys = sums(key_of(sample_ids), kept & (offsets == 0))
    for name in sorted(batch.keys() - {"input_ids", "attention_mask", "position_ids"}, key=str):
        values = batch[name]
        if values.shape == ids.shape or values.shape in ((len(ids),), (len(ids), 1)):
            tokens = key_of(tokens, _bits(values if values.ndim == 2 else values[:, None]))
    has_targets = sums(torch.ones_like(offsets), targets.ids != IGNORE_INDEX) > 0
    return Rows(keys, sums(tokens, kept), has_targets, index, offsets)


def _hash_of_rows(values: Tensor) -> Tensor:
    """Zeros add nothing, so a row that is padded with them at its end keeps its key."""
    bits = _bits(values.detach().cpu().reshape(len(values), math.prod(values.shape[1:])))
    return (key_of(torch.arange(bits.shape[1], device="cpu"), bits) * (bits != 0)).sum(1)


def _bits(values: Tensor) -> Tensor:
    return (values.double() + 0.0).view(torch.int64) if values.is_floating_point() else values.long()  # -0.0 is 0


def _uniforms(keys: Tensor, shape: tuple[int, ...]) -> Tensor:
    places = torch.arange(math.prod(shape), device="cpu")
    return uniform(key_of(keys[..., None], places)).view(*keys.shape, *shape)


def _number_of(name: str) -> int:
    if not isinstance(name, str):
        raise TypeError(f'Random numbers are asked for by a name, such as "time", and not by {name!r}.')
    return zlib.crc32(name.encode())
