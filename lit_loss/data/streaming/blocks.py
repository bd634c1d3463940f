"""Blocks: the stretches of an epoch's records that are held in memory, and shuffled, together.

They depend on the data, the seed and the epoch alone, so a block's number and a slot in it name the same record in any
layout. A checkpoint holds such names: a change to how blocks are made needs a new format version.
"""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from lit_loss.data.streaming.mix import Mix, MixReader, Offset, Record

BLOCK_RECORDS = 10_000
BLOCK_CHARACTERS = 32_000_000
CHARACTERS_PER_TOKEN = 4  # a guess, on which only memory and the balance between lanes depend


class Start(NamedTuple):
    """All that it takes to read on from a block."""

    block: int
    offsets: tuple[Offset, ...]


class Label(NamedTuple):
    """What is remembered of a block: how to find it again, and how to tell whether it is still the same."""

    start: Start
    digest: int


@dataclass
class Block:
    label: Label
    records: list[Record]
    sizes: list[int]  # of each record, in characters
    following: Start | None  # None after the epoch's last


def read_block(mix: Mix, start: Start, reader: MixReader) -> Block:
    """From a reader that is at ``start``. It is empty if the sources have changed, and now end before that."""
    records, sizes, total = [], [], 0
    for record in reader:
        records.append(record)
        sizes.append(size_of(record.content))
        total += sizes[-1]
        if len(records) == BLOCK_RECORDS or total >= BLOCK_CHARACTERS:
            break
    label = Label(start, zlib.crc32(b"".join(record.identity for record in records)))
    order = mix.random("slots", start.block).permutation(len(records)).tolist()
    following = None if reader.has_ended else Start(start.block + 1, reader.offsets)
    return Block(label, [records[index] for index in order], [sizes[index] for index in order], following)


def size_of(value: Any) -> int:
    """Roughly in characters. It stands in for a record's memory, and for its tokens before they are known."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, Mapping):
        return sum(map(size_of, value.values()))
    if isinstance(value, list | tuple):
        are_numbers = bool(value) and isinstance(value[0], int | float)
        return len(value) * CHARACTERS_PER_TOKEN if are_numbers else sum(map(size_of, value))
    return math.prod(getattr(value, "shape", ())) * CHARACTERS_PER_TOKEN
