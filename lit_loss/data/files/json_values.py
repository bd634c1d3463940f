"""JSON Lines, and JSON of any size: an array of records, or objects that span lines."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from lit_loss.data.files.decoding import count_line_ends
from lit_loss.data.files.keys import known_among
from lit_loss.data.files.limits import MAX_NESTING, MAX_RECORD_CHARACTERS, BadFile, one_line, too_long

SPLIT_OR_UNWRAP = "Split the record. If it wraps a list of records, save that list as the file."

# Files that were joined together have a byte order mark at the start of each part.
_SPACE = re.compile(r"[\s\ufeff]*")
_FIRST_LINE_IS_OBJECT = re.compile(r"[\s\ufeff]*\{[^\r\n]*(\}[^\S\r\n]*[\r\n]|\Z)")
_LONGEST_WORD = 16  # an error this near to the end of the text may come from a word or an escape that was cut


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    for key, value in pairs if len(record) < len(pairs) else ():
        if record[key] is not value and record[key] != value:
            raise ValueError(f"the key {key!r} comes twice, with different values")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)


def starts_as_lines(start: str) -> bool:
    return _FIRST_LINE_IS_OBJECT.match(start) is not None


def parse_line(place: str, line: str) -> dict[str, Any]:
    try:
        record = _DECODER.decode(line)
    except json.JSONDecodeError as error:
        raise BadFile(
            f"{place}: not valid JSON ({error.msg}, column {error.colno}). Each line must be one whole object."
        ) from None
    except (ValueError, RecursionError) as error:
        raise _refusal(place, error) from None
    if not isinstance(record, dict):
        raise BadFile(f'{place}: {_kind(record)}. Each line must be one object, such as {{"text": "..."}}.')
    _check_nesting(place, record, line)
    return record


def json_records(blocks: Iterator[str], name: str) -> Iterator[tuple[str, Any]]:
    """The items of the file's one array, or its objects."""
    text, number = _Text(blocks), 0
    in_array = text.takes("[")
    while not (text.takes("]") if in_array else text.peek() == ""):
        place = f"{name}, record {(number := number + 1)}"
        if in_array and not text.peek():
            raise BadFile(f"{place}: the file ends before its array does. It may have been cut short.")
        if in_array and number > 1 and not text.takes(","):
            raise BadFile(f"{place}: not valid JSON (a comma must come before it, line {text.line()}).")
        record = text.value(place)
        if not (isinstance(record, dict) or (in_array and _is_bare_record(record))):
            raise BadFile(f'{place}: {_kind(record)}. A record must be an object, such as {{"text": "..."}}.')
        yield place, record
    if text.peek():
        raise BadFile(
            f"{name}, line {text.line()}: more follows the array. A file must be one array, or one object on each line."
        )


def _is_bare_record(value: Any) -> bool:
    """A text, a row of ids, or the messages of a chat."""
    if not isinstance(value, list):
        return isinstance(value, str)
    if value and isinstance(value[0], dict):
        return any(key.lower() in ("role", "from") for key in value[0])
    return all(type(item) is int for item in value)


def refuse_wrapper(place: str, record: Any, keys: Collection[str]) -> None:
    """Refuse an object that is no record itself, but holds all of them."""

    def is_record(value: Any) -> bool:
        return isinstance(value, dict) and bool(known_among([key.lower() for key in value], keys))

    def wrapped(how: str, query: str) -> BadFile:
        return BadFile(
            f"{place}: the records seem to be {how}. Save a list of them as the file, as jq '{query}' does. "
            "If this is one record, say what its keys mean with `columns`."
        )

    if not isinstance(record, dict):
        return
    if _is_data_frame(record):
        raise BadFile(f'{place}: this seems to be a whole data frame. Save it with to_json(path, orient="records").')
    if is_record(record):
        return
    for key, value in record.items():
        if isinstance(value, list) and value and is_record(value[0]):
            raise wrapped(f"wrapped in {key!r}", f".[{json.dumps(key)}]")
    values = list(record.values())
    if len(values) > 1 and all(isinstance(value, dict) and value.keys() & values[0].keys() for value in values):
        raise wrapped("the values of one object, each under its id", "[.[]]")


def _is_data_frame(record: dict[str, Any]) -> bool:
    """As pandas writes one by default, with each column's cells under their row numbers, or with orient="split"."""
    if record.keys() - {"index"} == {"columns", "data"}:
        return isinstance(record["data"], list) and all(isinstance(row, list) for row in record["data"])
    return bool(record) and all(isinstance(cells, dict) and "".join(cells).isdigit() for cells in record.values())


class _Text:
    """The part of a file that is in memory. The standard parser reads one value at a time from it."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self._blocks, self._text, self._start, self._lines_before = blocks, "", 0, 0

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the file's end."""
        while True:
            self._start = _SPACE.match(self._text, self._start).end()  # type: ignore[union-attr]
            if self._start < len(self._text) or not self._read_more():
                return self._text[self._start : self._start + 1]

    def takes(self, character: str) -> bool:
        is_next = self.peek() == character
        self._start += is_next
        return is_next

    def line(self, position: int | None = None) -> int:
        return self._lines_before + count_line_ends(self._text[: self._start if position is None else position]) + 1

    def value(self, place: str) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._start)
                break
            except json.JSONDecodeError as error:
                line = self.line(error.pos)
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_WORD
                if may_go_on and len(self._text) - self._start > MAX_RECORD_CHARACTERS:
                    raise too_long(place, SPLIT_OR_UNWRAP) from None
                if not (may_go_on and self._read_more()):
                    raise BadFile(
                        f"{place}: not valid JSON ({error.msg}, line {line}). It may have been cut short, or hold a "
                        "comment, a code fence or a trailing comma."
                    ) from None
            except (ValueError, RecursionError) as error:
                raise _refusal(place, error) from None
        if end - self._start > MAX_RECORD_CHARACTERS:
            raise too_long(place, SPLIT_OR_UNWRAP)
        _check_nesting(place, value, self._text[self._start : end])
        self._start = end
        return value

    def _read_more(self) -> bool:
        """Double what is left, so that a long record is not parsed again for every block."""
        parts, added = [self._text[self._start :]], 0
        while added <= len(parts[0]) and (block := next(self._blocks, None)) is not None:
            parts.append(block)
            added += len(block)
        self._lines_before = self.line() - 1
        self._text, self._start = "".join(parts), 0
        return added > 0


def _check_nesting(place: str, value: Any, source: str) -> None:
    if source.count("[") + source.count("{") <= MAX_NESTING:
        return
    level = [value]
    for _ in range(MAX_NESTING):
        inside = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [item for item in inside if isinstance(item, dict | list)]):
            return
    raise _refusal(place, RecursionError())


def _refusal(place: str, error: Exception) -> BadFile:
    cause = f"nested more than {MAX_NESTING} levels deep" if isinstance(error, RecursionError) else one_line(error)
    return BadFile(f"{place}: {cause}.")


def _kind(value: Any) -> str:
    return (
        "null" if value is None else {list: "a list", str: "a string", bool: "a boolean"}.get(type(value), "a number")
    )
