"""The few neighbouring ranks that pool their rows. Their number is fixed, so the cost does not grow with the ranks."""

import math
import pickle
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from lit_loss.window.ranks import Ranks
from lit_loss.window.wire import collective_device

T = TypeVar("T")

MOST_NEIGHBOURS = 8  # the GPUs of a usual node

# By the default group, and then by the replicas. A process group holds sockets or GPU memory, so runs share it.
_groups: WeakKeyDictionary[Any, dict[int, Any]] = WeakKeyDictionary()


class Neighbours:
    """This rank's group. Under tensor or sequence parallelism, each replica meets the same replica of the others.

    Every process must build it at the same time, since creating a process group is a collective. Without ``ranks``,
    it is a group of this process alone.
    """

    def __init__(self, ranks: Ranks | None) -> None:
        self._error: Exception | None = None
        self.size, self.place = 1, 0
        if ranks is not None and ranks.size > 1:
            groups = groups_of(ranks.size)
            own = next(group for group in groups if ranks.rank in group)
            self.size, self.place = len(own), own.index(ranks.rank)
            self._group = None if len(groups) == ranks.replicas == 1 else _group_of(groups, ranks)
            self._device = collective_device(dist.get_backend(), ranks.device)

    def swap(self, produce: Callable[[], Sequence[T | None]]) -> list[T] | None:
        """Send each neighbour its entry of what ``produce`` returns, and return the entry that each has for this rank.

        If any entry is None, or ``produce`` raises on any of them, all get None. The error waits for
        :meth:`raise_own_error`, so that every rank makes the same collectives whatever happens.
        """
        try:
            values = produce()
            messages = [b"" if place == self.place else pickle.dumps(value) for place, value in enumerate(values)]
        except Exception as error:
            self._error, values, messages = error, [None] * self.size, [pickle.dumps(None)] * self.size
        received: list[Any] = [
            values[place] if place == self.place else pickle.loads(message)
            for place, message in enumerate(self._all_to_all(messages))
        ]
        return None if any(value is None for value in received) else received

    def raise_own_error(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _all_to_all(self, messages: list[bytes]) -> Sequence[bytes | memoryview]:
        if self.size == 1:
            return messages
        device, sizes = self._device, list(map(len, messages))
        coming = torch.empty(self.size, dtype=torch.long, device=device)
        dist.all_to_all_single(coming, torch.tensor(sizes, device=device), group=self._group)
        coming_sizes = coming.tolist()
        sent = torch.frombuffer(bytearray().join(messages), dtype=torch.uint8).to(device)
        received = sent.new_empty(sum(coming_sizes))
        dist.all_to_all_single(received, sent, coming_sizes, sizes, group=self._group)
        data = received.cpu().numpy().data
        return [data[start:end] for start, end in pairwise(accumulate(coming_sizes, initial=0))]


def groups_of(ranks: int) -> list[range]:
    """As few groups as possible, of nearly equal size, since all wait for the one that pools the fewest rows.

    >>> groups_of(16), groups_of(9)
    ([range(0, 8), range(8, 16)], [range(0, 4), range(4, 9)])
    """
    count = math.ceil(ranks / MOST_NEIGHBOURS)
    return [range(ranks * index // count, ranks * (index + 1) // count) for index in range(count)]


def _group_of(groups: list[range], ranks: Ranks) -> Any:
    replicas, known = ranks.replicas, _groups.setdefault(dist.group.WORLD, {})
    if replicas not in known:
        members = [[rank * replicas + replica for rank in group] for group in groups for replica in range(replicas)]
        known[replicas] = dist.new_subgroups_by_enumeration(members)[0]
    return known[replicas]
