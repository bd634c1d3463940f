"""Reading text and JSON Lines files one record at a time, however they were saved."""

import codecs
import io
import itertools
import json
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

MAX_RECORD_CHARACTERS = 10_000_000

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_MARKED_ENCODINGS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
_NOT_TEXT = re.compile("[\0\udfff]")

# Decoding runs ahead of the lines, so a bad byte leaves a mark that no valid text holds, to be found on its line.
codecs.register_error("lit_loss.mark", lambda error: ("\udfff", error.end))


class Cells(dict[str, str]):
    """A row of a CSV or TSV file. Its values are text, whatever they look like."""


def is_json_lines(path: Path) -> bool:
    return path.suffix.lower() in _JSON_SUFFIXES


def read_records(path: Path, on_bytes: Callable[[int], Any] = lambda _: None) -> Iterator[tuple[str, Any]]:
    """Each line that is not blank, as its place and its text or JSON object. ``on_bytes`` hears of the progress."""
    is_json = is_json_lines(path)
    for index, (place, line) in enumerate(_lines(path, on_bytes)):
        if index == 0 and not is_json and line.startswith('{"') and line.endswith("}"):
            warnings.warn(f"{path} is read as plain text. If it is JSON Lines, end its name in .jsonl.", stacklevel=1)
        yield place, _parse(place, line) if is_json else line


def _lines(path: Path, on_bytes: Callable[[int], Any]) -> Iterator[tuple[str, str]]:
    with path.open("rb") as file:
        start, reported = file.peek(4), 0
        encoding = next((name for marks, name in _MARKED_ENCODINGS if start.startswith(marks)), "utf-8")
        text = io.TextIOWrapper(file, encoding, errors="lit_loss.mark")
        for number in itertools.count(1):
            line, place = text.readline(MAX_RECORD_CHARACTERS + 1), f"{path}, line {number}"
            if number % 256 == 0 or not line:
                on_bytes(file.tell() - reported)
                reported = file.tell()
            if not line:
                return
            if found := _NOT_TEXT.search(line):
                is_nul = found[0] == "\0"
                cause = "a NUL character, so this is binary or unmarked UTF-16" if is_nul else f"not valid {encoding}"
                raise ValueError(f"{place}: {cause}. Save it as UTF-8, without compression.")
            if len(line.removesuffix("\n")) > MAX_RECORD_CHARACTERS:
                raise ValueError(
                    f"{place}: more than {MAX_RECORD_CHARACTERS:,} characters. Split it into several lines."
                )
            # Files that were joined together have a byte order mark at the start of each part.
            if line := line.lstrip("\ufeff").strip():
                yield place, line


def _parse(place: str, line: str) -> dict[str, Any]:
    try:
        record = json.loads(line, object_pairs_hook=_without_repeats, strict=False)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{place}: not valid JSON ({error.msg}, column {error.colno}). Each line must be one whole object."
        ) from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{place}: {error}.") from None
    if not isinstance(record, dict):
        raise ValueError(
            f'{place}: a {type(record).__name__}. Each line must be one object, such as {{"text": "..."}}.'
        )
    return record


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if record.setdefault(key, value) != value:
            raise ValueError(f"the key {key!r} comes twice, with different values")
    return record


def python_manual() -> list[str]:
    """The distinct paragraphs of Python's language reference, which every installation has."""
    from pydoc_data.topics import topics

    paragraphs = (" ".join(part.split()) for name in sorted(topics) for part in topics[name].split("\n\n"))
    # Some topics repeat others, and a repeat would leak into the validation set.
    return [paragraph for paragraph in dict.fromkeys(paragraphs) if paragraph]
