"""Parquet and Arrow files, and rows without the nulls that Arrow adds."""

import io
import json
from collections.abc import Callable, Iterator
from typing import Any

from lit_loss.data.extras import import_extra
from lit_loss.data.files.limits import MAX_ARROW_NESTING, MAX_ROW_BYTES, BadFile
from lit_loss.data.files.skipping import Skip
from lit_loss.data.files.streams import Stream

# By a file's first bytes.
ARROW_FORMATS = {rb"PAR1\x15": "parquet", rb"ARROW1\0\0": "arrow file", rb"\xff\xff\xff\xff": "arrow stream"}

_BYTES_AT_ONCE = 1 << 20
_ROWS_AT_ONCE = 128


def arrow_records(stream: Stream, layout: str, name: str, skip: Skip) -> Iterator[tuple[str, Any]]:
    arrow, to_skip, given = import_extra("pyarrow", "data"), skip.left, 0
    for batch in _parquet_batches(stream, name, skip) if layout == "parquet" else _arrow_batches(stream, layout):
        if _depth(row_type := arrow.struct(batch.schema)) > MAX_ARROW_NESTING:
            raise BadFile(f"{name}: its columns are nested more than {MAX_ARROW_NESTING} levels deep.")
        for first in range(skip.take(len(batch)), len(batch), _ROWS_AT_ONCE):
            rows, number = batch.slice(first, _ROWS_AT_ONCE), to_skip - skip.left + given + 1
            for index in range(len(rows)) if rows.nbytes > MAX_ROW_BYTES else ():
                if rows.slice(index, 1).nbytes > MAX_ROW_BYTES:
                    raise _too_large(f"{name}, record {number + index}")
            for index, row in enumerate(rows.to_pylist(maps_as_pydicts="strict")):
                yield f"{name}, record {number + index}", without_nulls(row, row_type, json.loads)
            given += len(rows)


def _depth(arrow_type: Any) -> int:
    return max((_depth(arrow_type.field(index).type) + 1 for index in range(arrow_type.num_fields)), default=0)


def _parquet_batches(stream: Stream, name: str, skip: Skip) -> Iterator[Any]:
    parquet = import_extra("pyarrow.parquet", "data")
    with stream.with_random_access() as file:
        # With a buffer it reads a page at a time, and not a row group, which may be the whole file.
        reader = parquet.ParquetFile(
            file, buffer_size=_BYTES_AT_ONCE, pre_buffer=False, page_checksum_verification=True
        )
        before = 0
        for index in range(reader.num_row_groups):
            group = reader.metadata.row_group(index)
            row_bytes = group.total_byte_size // max(group.num_rows, 1) + 1
            if skip.left >= group.num_rows:
                skip.take(group.num_rows)
            elif row_bytes > 2 * MAX_ROW_BYTES:  # known before it is decompressed; twice, for the encoding's overhead
                raise _too_large(f"{name}, records {before + 1} to {before + group.num_rows}")
            else:
                rows = min(_BYTES_AT_ONCE // row_bytes + 1, _ROWS_AT_ONCE)
                yield from reader.iter_batches(rows, [index], use_threads=False)
            before += group.num_rows


def _arrow_batches(stream: Stream, layout: str) -> Iterator[Any]:
    ipc = import_extra("pyarrow.ipc", "data")
    if layout == "arrow stream":
        yield from ipc.open_stream(io.BufferedReader(stream))
    else:
        with stream.with_random_access() as file:
            reader = ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))


def _too_large(place: str) -> BadFile:
    return BadFile(
        f"{place}: a row has more than {MAX_ROW_BYTES:,} bytes. Split it, or drop columns that are not text."
    )


def without_nulls(value: Any, arrow_type: Any, from_json: Callable[[Any], Any] = lambda value: value) -> Any:
    """Arrow gives all rows one schema, and fills the keys that a row lacks with nulls.

    A null in a list, a map or a column of JSON is the record's own, and stays. ``arrow_type`` may be None if unknown.
    """
    if getattr(arrow_type, "extension_name", None) == "arrow.json" and value is not None:
        return from_json(value)
    if isinstance(value, dict) and not hasattr(arrow_type, "key_type"):
        types = {field.name: field.type for field in getattr(arrow_type, "fields", ())}
        return {key: without_nulls(part, types.get(key), from_json) for key, part in value.items() if part is not None}
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return [without_nulls(part, getattr(arrow_type, "value_type", None), from_json) for part in value]
    return value
