"""From a file to its records: which format it has, and who reads that."""

import itertools
import re
import warnings
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from lit_loss.data.files.arrow import ARROW_FORMATS, arrow_records
from lit_loss.data.files.decoding import decoded, filled_lines, lines_of
from lit_loss.data.files.json_values import SPLIT_OR_UNWRAP, json_records, parse_line, refuse_wrapper, starts_as_lines
from lit_loss.data.files.limits import BadFile, naming
from lit_loss.data.files.locations import ARROW_SUFFIXES, JSON_SUFFIXES, TABLE_SUFFIXES, File
from lit_loss.data.files.skipping import Skip
from lit_loss.data.files.streams import Stream, decompressed, matching
from lit_loss.data.files.tables import find_header, starts_as_table, table_records

Placed = Iterator[tuple[str, Any]]

_USUAL_KEYS = ("text", "prompt", "completion", "messages", "input_ids")
_STARTS_AS_JSON = re.compile(r'[\s\ufeff]*(\[\s*)*\{\s*"')
_STARTS_AS_PAGE = re.compile(r"[\s\ufeff]*<(!doctype html|html)", re.IGNORECASE)


def read_records(
    path: File | Path | str,
    on_bytes: Callable[[int], Any] = lambda _: None,
    *,
    keys: Collection[str] = _USUAL_KEYS,
    skip: Skip | None = None,
) -> Placed:
    """Each record of one file, as its place and its content.

    Args:
        path: The file.
        on_bytes: Hears of the progress.
        keys: The names, in lower case, that can make a record. They tell which row of a table is its header.
        skip: The records to pass over.
    """
    file = path if isinstance(path, File) else File(str(path))
    with naming(file.name), decompressed(file, on_bytes) as stream:
        yield from _reader_of(file, stream, keys, skip or Skip())[1]


def layout_of(file: File, keys: Collection[str]) -> str:
    """How a file is read, such as "lines" or "json lines". Only its start is looked at."""
    with naming(file.name), decompressed(file) as stream:
        return _reader_of(file, stream, keys, Skip())[0]


def _reader_of(file: File, stream: Stream, keys: Collection[str], skip: Skip) -> tuple[str, Placed]:
    name, is_table = file.name, file.suffix in TABLE_SUFFIXES
    if layout := matching(ARROW_FORMATS, stream.start):
        return layout, arrow_records(stream, layout, name, skip)
    if file.suffix in ARROW_SUFFIXES:
        raise BadFile(f"{name}: it does not start as Parquet or Arrow does. Check that it is whole and undamaged.")
    blocks = decoded(stream, name)
    start = next(blocks, "")
    blocks = itertools.chain([start], blocks)
    if file.is_http and file.suffix not in (".html", ".htm") and _STARTS_AS_PAGE.match(start):
        raise BadFile(f"{name}: this is a web page. Give the URL of the raw file, or download it first.")
    if file.suffix in JSON_SUFFIXES and starts_as_lines(start):
        lines = _after(skip, filled_lines(lines_of(blocks, name, SPLIT_OR_UNWRAP), name))
        return "json lines", _unwrapped(((place, parse_line(place, line)) for place, line in lines), keys)
    if file.suffix in JSON_SUFFIXES:
        return "json", _unwrapped(_after(skip, json_records(blocks, name)), keys)
    if is_table and (header := find_header(start, name, keys)):
        return "table", _after(skip, table_records(lines_of(blocks, name), header, name))
    if is_table and start.strip():
        _warn(
            f"{name} has no header that names a known column, so each line is read as text, the first one too. "
            "If that line is a header, give its name as `text` in `columns`."
        )
    elif _STARTS_AS_JSON.match(start):
        _warn(f"{name} is read as plain text. If it is JSON Lines, end its name in .jsonl.")
    elif starts_as_table(start, keys):
        _warn(f"{name} is read as plain text, its first line too. If it is a table, end its name in .csv or .tsv.")
    return "lines", _after(skip, filled_lines(lines_of(blocks, name), name))


def _after(skip: Skip, records: Placed) -> Placed:
    return itertools.dropwhile(lambda _: skip.take(), records)


def _unwrapped(records: Placed, keys: Collection[str]) -> Placed:
    for place, record in itertools.islice(records, 1):
        refuse_wrapper(place, record, keys)
        yield place, record
    yield from records


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)
