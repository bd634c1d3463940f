"""The columns of the records that a batch of prompts was made from."""

import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

COLUMNS_KEY = "record_columns"  # in a batch: for each row, a mapping from a column's name to its value


class Columns(dict[str, Any]):
    """What the rewards get as ``rollouts.batch``."""

    def __missing__(self, name: str) -> Any:
        raise KeyError(
            f"The prompts have no column {name!r}, only {sorted(self)}. A stream knows only those of its first "
            "records, so read one that comes later with `rollouts.batch.get`."
        )


def by_column(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """A list for each column, with None for the rows that lack it."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def digest_of(row: Mapping[str, Any]) -> int:
    """A hash of 32 bits. It leaves out the missing values, whose names may depend on the batch's other rows."""
    present = sorted((name, value) for name, value in row.items() if value is not None)
    return zlib.crc32(json.dumps(present, default=repr).encode())
