"""Taking rows apart into their documents, attending within each, and putting the results back."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_loss.functional.attention.visibility import PADDING

_GROUP_RATIO = 1.25  # of a group's longest document to its shortest, which bounds the work that is spent on filler
_SHORTEST_GROUP = 4


class Group(NamedTuple):
    """Documents of similar length, as a batch. A shorter one is filled up with copies of its last token."""

    rows: Tensor  # [documents, 1]
    columns: Tensor  # [documents, width]
    is_real: Tensor | None  # [documents, width], or None if nothing is filler


class Documents:
    """Where each document's tokens are. Making one reads the device once, and using it never does.

    Args:
        numbers: ``[rows, length]``, each token's document within its row, or ``PADDING``. A document's tokens need not
            be next to each other.
    """

    def __init__(self, numbers: Tensor) -> None:
        self.shape, self.device = numbers.shape, numbers.device
        numbers = numbers.cpu()
        places = (numbers != PADDING).flatten().nonzero()[:, 0]
        places = places if len(places) else places.new_zeros(1)  # so that the weights still get a gradient
        keys, order = (places // self.shape[1] * self.shape[1] + numbers.flatten()[places]).sort(stable=True)
        self._places = places[order]  # in the flattened rows, document by document
        self.lengths = keys.unique_consecutive(return_counts=True)[1]
        self.longest, self._starts = int(self.lengths.max()), self.lengths.cumsum(0) - self.lengths

    @cached_property
    def boundaries(self) -> Tensor:
        """The cumulative lengths from 0 on, as flash attention takes them."""
        return self._on_device(F.pad(self.lengths.cumsum(0), (1, 0)).int())

    @cached_property
    def groups(self) -> list[Group]:
        groups = []
        for places, is_real in self._grouped_places:
            rows, columns = self._on_device(places[:, :1] // self.shape[1]), self._on_device(places % self.shape[1])
            groups.append(Group(rows, columns, None if is_real.all() else self._on_device(is_real)))
        return groups

    def in_groups(self, attention: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Call ``attention(index, query, key, value)`` on each of the :attr:`groups`, and return whole rows.

        All tensors are ``[rows or documents, heads, length, head_width]``. The result is 0 at padding.
        """
        shapes, route = [group.columns.shape for group in self.groups], self._grouped_route
        # One gather and one split: a slice for each group would make a gradient of the whole pack for each.
        split = [route.taken(part).split([shape.numel() for shape in shapes]) for part in (query, key, value)]
        results = []
        for index, (shape, *parts) in enumerate(zip(shapes, *split, strict=True)):
            attended = attention(index, *(part.unflatten(0, shape).transpose(1, 2) for part in parts))
            results.append(attended.transpose(1, 2).flatten(0, 1))
        return route.put_back(results[0] if len(results) == 1 else torch.cat(results))

    def end_to_end(self, attention: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """The same with one call, on ``[tokens, heads, head_width]`` tensors that :attr:`boundaries` divides."""
        route = self._joined_route
        return route.put_back(attention(*map(route.taken, (query, key, value))))

    @cached_property
    def _grouped_places(self) -> list[tuple[Tensor, Tensor]]:
        sizes = (self.lengths.clamp(min=_SHORTEST_GROUP).log() / torch.tensor(_GROUP_RATIO, device="cpu").log()).ceil()
        groups = []
        for size in sizes.unique():
            starts, lengths = self._starts[sizes == size, None], self.lengths[sizes == size, None]
            offsets = torch.arange(int(lengths.max()), device="cpu")
            groups.append((self._places[starts + offsets.minimum(lengths - 1)], offsets < lengths))
        return groups

    @cached_property
    def _grouped_route(self) -> "_Route":
        places, is_real = (torch.cat([group[i].flatten() for group in self._grouped_places]) for i in range(2))
        return _Route(places, is_real, self.shape, self.device)

    @cached_property
    def _joined_route(self) -> "_Route":
        return _Route(self._places, torch.ones_like(self._places, dtype=torch.bool), self.shape, self.device)

    def _on_device(self, values: Tensor) -> Tensor:
        return values.to(self.device, non_blocking=True)


class _Route:
    """From ``[rows, heads, length, head_width]`` to the tokens at some flat ``places``, and back."""

    def __init__(self, places: Tensor, is_real: Tensor, shape: torch.Size, device: torch.device) -> None:
        slots = torch.arange(len(places), device="cpu")
        back = places.new_full((shape.numel(),), len(places)).index_put((places[is_real],), slots[is_real])
        self._shape, self._has_padding = shape, int(is_real.sum()) < shape.numel()
        self._moves_nothing = not self._has_padding and torch.equal(places, slots)
        self._places, self._back = (index.to(device, non_blocking=True) for index in (places, back))

    def taken(self, values: Tensor) -> Tensor:
        tokens = values.transpose(1, 2).flatten(0, 1)
        return tokens if self._moves_nothing else tokens.index_select(0, self._places)

    def put_back(self, tokens: Tensor) -> Tensor:
        if self._has_padding:  # which reads this further row of zeros
            tokens = F.pad(tokens, (0, 0, 0, 0, 0, 1))
        tokens = tokens if self._moves_nothing else tokens.index_select(0, self._back)
        return tokens.unflatten(0, self._shape).transpose(1, 2)
