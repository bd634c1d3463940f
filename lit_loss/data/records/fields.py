"""Reading an object's values by keys in any letter case, and knowing afterwards which were not read."""

import json
import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

MAX_TEXT_CHARACTERS = 10_000_000
MAX_NESTING = 100

_TRUTH = {"true": 1.0, "false": 0.0}


class Fields:
    """A record, a message or a part of one. A key whose value is None counts as absent.

    Args:
        given: The object.
        columns: The user's own key for some of ours.
    """

    def __init__(self, given: Mapping[Any, Any], columns: Mapping[str, str] | None = None) -> None:
        self.given = given
        self._keys: dict[str, Any] = {}
        self._read: set[Any] = set()
        for key, value in given.items():
            if value is not None:
                self._add(key)
        own_keys = {ours: self._find(theirs) for ours, theirs in (columns or {}).items()}
        if own_keys := {ours: key for ours, key in own_keys.items() if key is not None}:
            self._keys = {name: key for name, key in self._keys.items() if key not in own_keys.values()} | own_keys

    def __contains__(self, name: str) -> bool:
        return name in self._keys

    def peek(self, name: str) -> Any:
        """The value, which does not count as read."""
        return self.given[self._keys[name]] if name in self._keys else None

    def key(self, name: str) -> str:
        """As the object writes it."""
        return str(self._keys.get(name, name))

    def get(self, *names: str) -> Any:
        """The value under the first of these names that the object has. An empty one gives way to a later one."""
        empty = None
        for name in names:
            if name in self._keys:
                self._read.add(key := self._keys[name])
                if not _is_empty(value := self.given[key]):
                    return value
                empty = value if empty is None else empty
        return empty

    def text(self, name: str, *others: str, default: str | None = None) -> str:
        value = self.get(name, *others)
        return checked_text(default if value is None else value, self.key(name))

    def structure(self, name: str, *others: str) -> Any:
        """A list or an object, which a table's cell or a format of strings alone holds as JSON."""
        value = self.get(name, *others)
        return parsed(value, name) if isinstance(value, str) else value

    def unread(self) -> dict[str, Any]:
        """The values that nobody asked for, but for empty ones, under the keys as they are written."""
        return {
            str(key): value
            for key, value in self.given.items()
            if key not in self._read and value is not None and not _is_empty(value)
        }

    def _add(self, key: Any) -> None:
        """Of two keys that differ in case alone, the lower-case one wins, or else the first. The other stays unread."""
        name = str(key).strip().lower()
        if key == name or name not in self._keys:
            self._keys[name] = key

    def _find(self, column: str) -> Any:
        return column if self.given.get(column) is not None else self._keys.get(column.strip().lower())


def _is_empty(value: Any) -> bool:
    return isinstance(value, str | list | dict) and not value


def checked_text(value: Any, key: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"`{key}` must be a string, but is {'missing' if value is None else type(value).__name__}")
    if len(value) > MAX_TEXT_CHARACTERS:
        raise ValueError(f"`{key}` has more than {MAX_TEXT_CHARACTERS:,} characters. Split it")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"`{key}` holds half a character, {value[error.start]!a}") from None
    return value


def parsed(text: str, key: str) -> Any:
    """The JSON in a string, or None if that is blank."""
    try:
        return json.loads(text, strict=False) if text.strip() else None
    except json.JSONDecodeError as error:
        raise ValueError(f"`{key}` must be a list or an object, or its JSON, but is other text ({error})") from None


def plain(value: Any, key: str, depth: int = 0) -> Any:
    """As JSON's types alone. A chat template is somebody's program, and must not get objects with methods."""
    if depth > MAX_NESTING:
        raise ValueError(f"`{key}` is nested more than {MAX_NESTING} levels deep")
    if isinstance(value, str):
        return checked_text(str(value), key)
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, Mapping):
        return {plain(name, key, depth): plain(part, key, depth + 1) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return [plain(part, key, depth + 1) for part in value]
    return plain(value.tolist(), key, depth + 1) if hasattr(value, "tolist") else str(value)


def checked_weight(value: Any, key: str) -> float:
    """From a number or a truth value, also where a table's cell holds it as text."""
    number = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(number, str):
        try:
            number = float(_TRUTH.get(number.strip().lower(), number))
        except ValueError:
            number = None
    if not isinstance(number, Real) or not 0 <= float(number) < math.inf:
        raise ValueError(f"`{key}` must be one number of at least 0, such as 0.5, but is {value!r:.60}")
    return float(number)
