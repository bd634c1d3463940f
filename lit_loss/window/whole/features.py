"""Collecting the features of one rank's microbatches, and joining them with those of the other ranks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lit_loss.window.batches import tensors_in
from lit_loss.window.numbers import Keys, Maxima, Message
from lit_loss.window.ranks import Ranks

Features = dict[str, Tensor]

ROW_INDEX = "row_index"  # the optional feature that gives each row's place in the data

_NEXT_RANK = -1  # comes before the sizes of a rank's microbatches
_Form = dict[str, tuple[tuple[int, ...], torch.dtype]]  # by key: the shape of one row, and the dtype


@dataclass
class Joined:
    """The features of all ranks, without a graph."""

    features: Features
    own_places: Tensor  # where this rank's rows are, in the order in which it added them
    differentiable: set[str]  # the keys that have a graph on any rank
    ranks_with_data: int
    is_in_data_order: bool

    @property
    def rows(self) -> int:
        return rows_of(self.features)


class FeatureTable:
    """One rank's features, by microbatch. What is wrong with them is raised by :meth:`join`, and so on all ranks."""

    def __init__(self) -> None:
        self.parts: dict[int, Features] = {}  # by the microbatch's position, without fillers
        self.error: Exception | None = None
        self._form: _Form | None = None
        self._has_every_row = True
        self._differentiable: set[str] = set()

    def add(self, position: int, batch: Any, row_features: Callable[[Any], Any], *, is_filler: bool) -> Features:
        """Compute a batch's features and keep a copy. Return them as plain tensors with their graph."""
        lengths = {len(tensor) for tensor in tensors_in(batch) if tensor.ndim}
        output = row_features(batch)
        try:
            features = checked_features(output)
            self._form = _common_form(self._form, form_of(features))
        except (TypeError, ValueError) as error:
            self.error = self.error or error
            return {}
        self._differentiable |= {key for key, values in features.items() if values.requires_grad}
        if not is_filler:  # a copy, since a view such as `hidden[:, 0]` would keep all of `hidden` alive
            self._has_every_row &= not lengths or rows_of(features) in lengths
            self.parts[position] = {key: values.detach().clone() for key, values in features.items()}
        return features

    def join(self, ranks: Ranks, dealt_batch_size: int | None) -> Joined:
        """Every rank's rows. They are in the data's order where that is known, and otherwise rank after rank.

        ``dealt_batch_size`` is the size of a microbatch if the data's rows were dealt to the ranks in turn.
        """
        parts = [self.parts[position] for position in sorted(self.parts)]

        def describe() -> Message:
            if self.error is not None:
                raise self.error
            return {
                "forms": Maxima({} if self._form is None else {tuple(self._form.items()): ()}),
                "differentiable": Maxima(dict.fromkeys(self._differentiable, ())),
                "any": Maxima(lacks_rows=(not self._has_every_row,)),
                "microbatches": Keys(np.array([_NEXT_RANK, *map(rows_of, parts)], np.int64)[:, None]),
            }

        described = ranks.reduce("joining the rows' features", describe)
        form = None
        for each in described["forms"]:
            form = _common_form(form, dict(each))
        rows_by_rank: list[list[int]] = []  # of each real microbatch
        for rows in described["microbatches"].rows[:, 0].tolist():
            if rows == _NEXT_RANK:
                rows_by_rank.append([])
            else:
                rows_by_rank[-1].append(rows)
        counts = list(map(sum, rows_by_rank))
        features = {}
        for key, (shape, dtype) in (form or {}).items():
            none = torch.empty(0, *shape, dtype=dtype, device=ranks.device)
            features[key] = ranks.join_rows(torch.cat([none, *(part[key].to(none.device) for part in parts)]), counts)

        # The rows of one rank are in the data's order, unless `row_features` has left some out or made more.
        is_one_to_one = not described["any"]["lacks_rows"][0]
        is_ordered = is_one_to_one and _follow_the_data(rows_by_rank, dealt_batch_size)
        order = None
        if ROW_INDEX in features:
            order = features[ROW_INDEX].argsort(stable=True)
        elif ranks.size > 1 and is_ordered:
            order = torch.cat([torch.arange(count, device=ranks.device) for count in counts]).argsort(stable=True)
        places = torch.arange(sum(counts), device=ranks.device) if order is None else order.argsort()
        return Joined(
            features if order is None else {key: values[order] for key, values in features.items()},
            places.split(counts)[ranks.rank],
            differentiable=set(described["differentiable"]),
            ranks_with_data=sum(map(bool, rows_by_rank)),
            is_in_data_order=is_ordered or ROW_INDEX in features,
        )


def rows_of(features: Features) -> int:
    return next(map(len, features.values()), 0)


def form_of(features: Features) -> _Form:
    return {key: (tuple(values.shape[1:]), values.dtype) for key, values in features.items()}


def checked_features(output: Any) -> Features:
    """What ``row_features`` returned, as whole tensors that have the same number of rows."""
    if not isinstance(output, Mapping) or not output:
        raise TypeError(
            f'`row_features` must return tensors by name, such as {{"image": ..., "text": ...}}, but gave '
            f"{'an empty' if isinstance(output, Mapping) else 'a'} {type(output).__name__}."
        )
    for key, values in output.items():
        if not isinstance(values, Tensor) or values.ndim == 0:
            found = "a scalar" if isinstance(values, Tensor) else f"a {type(values).__name__}"
            raise TypeError(
                f"The feature {key!r} is {found}, but must be a tensor with one entry for each row. Parameters such "
                "as a temperature need not be features: use them in `window_loss`."
            )
    lengths = {key: len(values) for key, values in output.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(
            f"The features must have the same number of rows, but have {lengths}. If a row has several of something, "
            "such as hard negatives, give them the shape [rows, several, ...]."
        )
    if ROW_INDEX in output and output[ROW_INDEX].ndim != 1:
        raise ValueError(f"The feature {ROW_INDEX!r} must have the shape [rows], not {list(output[ROW_INDEX].shape)}.")
    return {key: values.full_tensor() if isinstance(values, DTensor) else values for key, values in output.items()}


def checked_loss(output: Any) -> Tensor:
    """What ``window_loss`` returned."""
    if not isinstance(output, Tensor) or output.numel() != 1:
        found = f"the shape {list(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise TypeError(f"`window_loss` must return a scalar tensor, but gave {found}.")
    return (output.full_tensor() if isinstance(output, DTensor) else output).reshape(())


def _common_form(first: _Form | None, second: _Form | None) -> _Form | None:
    if first is None or second is None:
        return first or second
    if first.keys() != second.keys():
        raise ValueError(
            f"`row_features` gave the keys {list(first)} for one microbatch and {list(second)} for another. Return "
            "every key each time, with a mask among them if some rows lack a feature."
        )
    for key, (shape, dtype) in first.items():
        if (shape, dtype) != second[key]:
            raise ValueError(
                f"A row of the feature {key!r} is {list(shape)} of {dtype} in one microbatch and "
                f"{list(second[key][0])} of {second[key][1]} in another, so they cannot be joined. Pool each row, "
                "or pad it to a fixed length and return its mask too."
            )
    return first


def _follow_the_data(rows_by_rank: list[list[int]], batch_size: int | None) -> bool:
    """Whether taking one row from each rank in turn gives the data's order."""
    counts = list(map(sum, rows_by_rank))
    if len(counts) == 1:  # however its rows were batched
        return True
    if batch_size is None or counts != sorted(counts, reverse=True) or counts[0] - counts[-1] > 1:
        return False
    return all(set(rows[:-1]) <= {batch_size} and rows[-1] <= batch_size for rows in rows_by_rank if rows)
