"""A look at the start of each source, which every rank takes alike before it trains on its own part."""

import hashlib
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from lit_loss.data.streaming import blocks
from lit_loss.data.streaming.mix import Mix
from lit_loss.data.streaming.rows import RowMaker

_RECORDS = 1000


@dataclass(frozen=True)
class Survey:
    digest: str  # changes with the sources' first records, their tokens, their weights and their files' names
    contents: int  # of the first records and the number of files, which nodes must share even if their names differ
    has_groups: bool


def survey_of(mix: Mix, maker: RowMaker) -> Survey:
    """Refuses a source that has no row. No rank could tell that later on, since each sees only its own lanes.

    It tokenizes records until it has found a row, and from there on only the first with each set of keys.
    """
    digest, contents, has_groups = hashlib.sha256(), 0, False
    for index, source in enumerate(mix.sources):
        pieces = source.source.pieces()
        names = [PurePath(piece.name).name for piece in pieces]  # without their folders, which may have moved
        digest.update(ascii((source.weight and float(source.weight), names)).encode())
        contents = zlib.crc32(ascii((source.weight and float(source.weight), len(pieces))).encode(), contents)
        has_row, seen_keys, characters = False, set(), 0
        for count, (_, _, record) in enumerate(mix.records_in(index, pieces), start=1):
            digest.update(record.identity)
            contents = zlib.crc32(record.identity, contents)
            if (keys := _keys_of(record.content)) not in seen_keys or not has_row:
                seen_keys.add(keys)
                for row in maker.rows_of([record])[0]:
                    digest.update(b"".join(side.ids.astype("<i4").tobytes() for side in row.sides))
                    has_row, has_groups = True, has_groups or row.group_id is not None
            characters += blocks.size_of(record.content)
            if has_row and (count >= _RECORDS or characters >= blocks.BLOCK_CHARACTERS):
                break
        if not has_row:
            cause = (
                f"{source.name} has nothing to train on: its records, if any, are held out or have no token to score"
            )
            raise ValueError(". ".join([cause, " ".join(maker.findings.values())]).strip())
    return Survey(digest.hexdigest()[:32], contents, has_groups)


def _keys_of(content: Any) -> frozenset[Any]:
    items = content.items() if isinstance(content, Mapping) else ()
    return frozenset(key for key, value in items if value is not None)
