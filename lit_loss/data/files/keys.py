"""Telling whether some names are those of a record's keys."""

from collections.abc import Collection

_ONLY_TOGETHER = {"chosen", "rejected"}  # either alone is a common value of a cell


def known_among(names: Collection[str], keys: Collection[str]) -> list[str]:
    """Those of the lower-case ``names`` that can make a record."""
    is_pair = _ONLY_TOGETHER.issubset(names)
    return [name for name in names if name in keys or (is_pair and name in _ONLY_TOGETHER)]
