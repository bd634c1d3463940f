"""Named numbers that the ranks add up or maximize, and their places in the int64 arrays that a reduction takes.

A float is added as a fixed-point integer. So a sum is exact until it is rounded once, and does not depend on the order
in which a backend adds, or on whether the numbers went through a reduction at all.
"""

import math
import struct
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

Values = tuple[Any, ...]  # of ints, bools and floats; the empty tuple says only that some rank has the name

LOWEST = -(2**63)

_WORD_BITS = 44  # of an int64's 63, which leaves room for the carries of 2**19 ranks
_WORD_MASK = 2**_WORD_BITS - 1
_FLOAT_SHIFTS = range(0, 5 * _WORD_BITS, _WORD_BITS)
_FLOAT_SCALE = 2**150  # with five words, that holds every float32 below 1e21, and every float64 from 1e-29 to there
_FLOAT_LIMIT = 2 ** (len(_FLOAT_SHIFTS) * _WORD_BITS) // _FLOAT_SCALE
_KEPT_SLOTS = 4096
_INT, _FLOAT = struct.Struct("q"), struct.Struct("d")


class Sums(dict[Hashable, Values]):
    """Each name's values are added over the ranks that have the name, element by element."""


class Maxima(dict[Hashable, Values]):
    """As `Sums`, for the largest. A minimum is the largest negative."""


class Keys(NamedTuple):
    """A row of int64 for each of a rank's items. They are joined rank after rank, and ``own`` says where ours went."""

    rows: np.ndarray
    own: slice = slice(None)


# By the name of each part: `Sums`, `Maxima`, at most one `Keys`, or None. All ranks give parts of the same kinds.
Message = dict[str, Any]

_Slot = tuple[str, bool, Hashable, tuple[type, ...]]  # the part, whether it is a sum, the name, and the values' types


class Slots:
    """The places of the names that recent messages have had. Every rank has the same, since all learn together."""

    def __init__(self) -> None:
        self._starts: dict[_Slot, int] = {}
        self.sum_words = self.max_words = 0
        self.news_in_a_row = 0  # how many of the latest messages have had something that did not fit

    def encode(self, message: Message) -> tuple[np.ndarray, np.ndarray] | None:
        """The words to add and those to maximize. None if a name is new, or a value does not fit."""
        sums, maxima = np.zeros(self.sum_words, np.int64), np.full(self.max_words, LOWEST, np.int64)
        for slot, values in _entries(message):
            is_sum, words = slot[1], [1]  # the first word says that the name is there
            try:
                start = self._starts[slot]
                for value in values:
                    words += _sum_words(value) if is_sum else _max_words(value)
            except (KeyError, OverflowError):
                return None
            (sums if is_sum else maxima)[start : start + len(words)] = words
        return sums, maxima

    def decode(self, sums: list[int], maxima: list[int]) -> Iterator[tuple[_Slot, Values]]:
        """The slots that any rank has filled."""
        for slot, start in self._starts.items():
            _, is_sum, _, types = slot
            if is_sum and sums[start]:
                yield slot, tuple(_read_sums(types, sums, start + 1))
            elif not is_sum and maxima[start] > 0:
                yield slot, tuple(map(_read_maximum, types, maxima[start + 1 : start + 1 + len(types)]))

    def learn(self, messages: Sequence[Message]) -> list[tuple[_Slot, Values]]:
        """Give a place to each name in the messages of all ranks, and return what :meth:`decode` would have."""
        by_slot = defaultdict(list)
        for slot, values in (entry for message in messages for entry in _entries(message)):
            by_slot[slot].append(values)
        is_news = not by_slot.keys() <= self._starts.keys()
        self.news_in_a_row = self.news_in_a_row + 1 if is_news else 0
        if len(self._starts) > max(_KEPT_SLOTS, 4 * len(by_slot)):  # a keyed term may have new keys in every window
            self._starts, self.sum_words, self.max_words = {}, 0, 0
        for slot in [slot for slot in by_slot if slot not in self._starts]:
            _, is_sum, _, types = slot
            self._starts[slot] = self.sum_words if is_sum else self.max_words
            if is_sum:
                self.sum_words += 1 + sum(len(_FLOAT_SHIFTS) if kind is float else 1 for kind in types)
            else:
                self.max_words += 1 + len(types)
        return [(slot, _combined(slot[1], values)) for slot, values in by_slot.items()]


def reduced_message(own: Message, slots: Iterable[tuple[_Slot, Values]], keys: np.ndarray, start: int) -> Message:
    """The message of all ranks, from its slots and the words of its keys, of which ours begin at ``start``."""
    message = {name: type(part)() if isinstance(part, dict) else part for name, part in own.items()}
    for (part, is_sum, name, _), values in slots:
        named = message[part]  # a name has two slots if one rank gave an int and another a float
        named[name] = _combined(is_sum, [named[name], values]) if name in named else values
    for name, part in own.items():
        if isinstance(part, Keys):
            count, width = part.rows.shape
            message[name] = Keys(keys.reshape(-1, width), slice(start // width, start // width + count))
    return message


def to_compare(value: int) -> Values:
    """For `Maxima`, which makes the ranks' highest value and their lowest of it. :func:`ranks_differ` reads those."""
    return value, -value


def ranks_differ(compared: Values) -> bool:
    highest, minus_lowest = compared
    return highest != -minus_lowest


def key_words(message: Message) -> np.ndarray:
    return next((part.rows.ravel() for part in message.values() if isinstance(part, Keys)), np.zeros(0, np.int64))


def in_order_as_ints(bits: Any) -> Any:
    """From the bits of float64s to ints in the same order, and back. It takes an int, an array or a tensor."""
    return bits ^ ((bits >> 63) & (2**63 - 1))


def _entries(message: Message) -> Iterator[tuple[_Slot, Values]]:
    for part, named in message.items():
        if isinstance(named, dict):
            is_sum = isinstance(named, Sums)
            for name, values in named.items():
                yield (part, is_sum, name, tuple(map(type, values))), values


def _combined(is_sum: bool, parts: Sequence[Values]) -> Values:
    return tuple(map(_exact_sum if is_sum else _maximum, zip(*parts, strict=True)))


def _exact_sum(values: Values) -> Any:
    if any(isinstance(value, float) for value in values):
        with suppress(OverflowError, ValueError):  # the result is infinite or NaN
            return math.fsum(values)
    return sum(values)


def _maximum(values: Values) -> Any:
    return math.nan if any(isinstance(value, float) and math.isnan(value) for value in values) else max(values)


def _sum_words(value: Any) -> list[int]:
    if type(value) is float and abs(value) < _FLOAT_LIMIT and (scaled := value * _FLOAT_SCALE).is_integer():
        fixed = int(scaled)
        return [(fixed >> shift) & _WORD_MASK for shift in _FLOAT_SHIFTS[:-1]] + [fixed >> _FLOAT_SHIFTS[-1]]
    if type(value) in (int, bool) and abs(value) <= _WORD_MASK:
        return [value]
    raise OverflowError


def _read_sums(types: tuple[type, ...], words: list[int], start: int) -> Iterator[Any]:
    for kind in types:
        if kind is float:
            yield sum([words[start + i] << shift for i, shift in enumerate(_FLOAT_SHIFTS)]) / _FLOAT_SCALE
            start += len(_FLOAT_SHIFTS)
        else:
            yield words[start]
            start += 1


def _max_words(value: Any) -> list[int]:
    if type(value) is float:  # a NaN without a sign comes after infinity, so it wins, as in `torch.maximum`
        return [in_order_as_ints(_INT.unpack(_FLOAT.pack(math.nan if math.isnan(value) else value))[0])]
    if type(value) in (int, bool) and LOWEST <= value < -LOWEST:
        return [value]
    raise OverflowError


def _read_maximum(kind: type, word: int) -> Any:
    return _FLOAT.unpack(_INT.pack(in_order_as_ints(word)))[0] if kind is float else kind(word)
