"""The columns of the records that a batch of prompts was made from."""

import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

COLUMNS_KEY = "record_columns"  # in a batch: for each row, a mapping from a column's name to its value


class Columns(dict[str, Any]):
    """What the rewards get as ``rollouts.batch``. Like a record's other keys, a name may be in any letter case."""

    def __missing__(self, name: str) -> Any:
        if (written := self._as_written(name)) is None:
            raise KeyError(
                f"The prompts have no column {name!r}, only {sorted(self)}. A stream knows only those of its first "
                "records, so read one that comes later with `rollouts.batch.get`."
            )
        return self[written]

    def __contains__(self, name: object) -> bool:
        return self._as_written(name) is not None

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def _as_written(self, name: object) -> str | None:
        return next((key for key in self if str(key).strip().lower() == str(name).strip().lower()), None)


def by_column(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """A list for each column, with None for the rows that lack it."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def digest_of(row: Mapping[str, Any]) -> int:
    """A hash of 32 bits. It leaves out the missing values, whose names may depend on the batch's other rows."""
    present = sorted((name, value) for name, value in row.items() if value is not None)
    return zlib.crc32(json.dumps(present, default=repr).encode())
