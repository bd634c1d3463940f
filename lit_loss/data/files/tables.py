"""CSV and TSV as spreadsheets save them. The header is found by the names that it holds."""

import csv
import io
import itertools
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from lit_loss.data.files.keys import known_among
from lit_loss.data.files.limits import MAX_RECORD_CHARACTERS, BadFile, too_long

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # for a table of one column, where a comma is only text
_HEADER_LINES = 50  # how far down a header is looked for
# A line of TSV whose quotes are a spreadsheet's: around whole cells, the last of which may go on in the next line.
_QUOTED_LINE = re.compile(r'(?:(?:[^"\t]*+| *+"(?:[^"]++|"")*+(?:"[ \r\n]*+|\Z))(?:\t|\Z))*+')


class Cells(dict[str, str]):
    """A row of a CSV or TSV file. Its values are text, whatever they look like."""


@dataclass
class Header:
    line: int
    separator: str
    cells: list[str]
    known: int  # how many of the cells are names that can make a record

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def find_header(start: str, name: str, keys: Collection[str]) -> Header | None:
    """The header, from the file's first lines. None for one column without a header, which is lines of text."""
    # The limit is the whole process's, and by default 131,072 characters.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    lines = list(itertools.islice(io.StringIO(start.lstrip("\ufeff"), newline=""), _HEADER_LINES))
    stated = re.match(r'\ufeff*"?sep=(.)', start, re.IGNORECASE)
    separators = stated[1] if stated else _SEPARATORS
    if stated:
        lines[0] = "\n"
    headers = [header for separator in separators if (header := _header_among(lines, separator, keys))]
    if not headers:
        _refuse_columns(lines, separators, name, keys)
        return None
    header = max(headers, key=lambda header: (header.known, -header.line, len(header.cells)))
    if len(header.cells) == 1:
        header.separator = _NO_SEPARATOR
    names = Counter(cell.strip().lower() for cell in header.cells)
    if repeated := [key for key in known_among(names, keys) if names[key] > 1]:
        raise BadFile(f"{name}, line {header.line}: the column {repeated[0]!r} comes twice. Rename or remove one.")
    if any(line.strip(f"{separators} \r\n") for line in lines[: header.line - 1]):
        warnings.warn(f"{name}: line {header.line} is the header, so what is above it is not read.", stacklevel=1)
    return header


def starts_as_table(start: str, keys: Collection[str]) -> bool:
    """Whether the first line is a header of several columns, and not prose that happens to hold a known name."""
    line = next(io.StringIO(start.lstrip("\ufeff"), newline=""), "")
    headers = (_header_among([line], separator, keys) for separator in _SEPARATORS if separator in line)
    return any(header and (header.known > 1 or header.separator == "\t" or " " not in line) for header in headers)


def _header_among(lines: list[str], separator: str, keys: Collection[str]) -> Header | None:
    best, filled_above = None, 0
    for number, cells in _loose_rows(lines, separator):
        row = Header(number, separator, cells, _count_known(cells, keys))
        # A cell of data may happen to be a known name. A header has several, or is wider than the title above it.
        is_header = row.known > 1 or (row.known == 1 and row.filled > filled_above)
        if is_header and (best is None or (row.known > best.known and row.filled > best.filled)):
            best = row
        filled_above = 0 if "".join(cells).startswith("#") else row.filled  # as in "# Exported: ..."
    return best


def _count_known(cells: list[str], keys: Collection[str]) -> int:
    return len(known_among([cell.strip(' "\t\xa0').lower() for cell in cells], keys))


def _loose_rows(lines: list[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row's first line and its cells, with any fault of quoting let pass."""
    reader, number = csv.reader(lines, delimiter=separator), 1
    for cells in reader:
        yield number, cells
        number = reader.line_num + 1


def _refuse_columns(lines: list[str], separators: str, name: str, keys: Collection[str]) -> None:
    """Prose has commas too, but not the same number in most lines, nor some in all."""
    for separator in separators:
        rows = [cells for _, cells in _loose_rows(lines, separator) if "".join(cells).strip()]
        widths = Counter(map(len, rows))
        for width, count in widths.most_common(1):
            if width > 1 and (count > len(rows) / 2 or 1 not in widths):
                found = [cell.strip()[:40] for cell in next(row for row in rows if len(row) == width)[:20]]
                raise BadFile(
                    f"{name}: no header names a known column, such as 'text' or 'prompt'. Its columns are {found}. "
                    "Say what they mean with `columns`, or end the name in .txt to read each line as text. "
                    "`columns` may be {prompt: question, completion: answer}, or {chosen: better, rejected: worse}. "
                    f"If they are data, add a header.{_advice_on_lower_header(lines, separator, keys)}"
                )


def _advice_on_lower_header(lines: list[str], separator: str, keys: Collection[str]) -> str:
    """One known name below a row that is as wide may be a header under headings, or a cell of data."""
    for number, cells in _loose_rows(lines, separator):
        if _count_known(cells, keys):
            return f" If line {number} is the header, remove the lines above it."
    return ""


def table_records(lines: Iterator[str], header: Header, name: str) -> Iterator[tuple[str, Cells]]:
    first, *others = header.cells
    # As in "prompt, completion". In any other table, a space at the start of a cell is part of its text.
    is_spaced = not first.startswith(" ") and bool(others) and all(cell[:1] in (" ", "") for cell in others)
    names = [cell.strip().strip('"') for cell in header.cells]
    width = max(index for index, column in enumerate(names, 1) if column)
    rows = _rows(lines, header, name, skips_spaces=is_spaced and any(others))
    next(rows)
    for place, cells in rows:
        # A byte order mark and the header come again where files were joined.
        if not "".join(cells).strip() or (width > 1 and [cell.strip('\ufeff" ') for cell in cells] == names):
            continue
        if len(cells) < width or "".join(cells[width:]).strip():
            raise BadFile(
                f"{place}: {len(cells)} cell{'s' * (len(cells) > 1)}, but the header on line {header.line} names "
                f"{width} columns. Put quotes around a cell that holds {header.separator!r} or a line break."
            )
        named = enumerate(zip(names, cells, strict=False), 1)
        yield place, Cells({column or f"column {index}": cell for index, (column, cell) in named if column or cell})


def _rows(lines: Iterator[str], header: Header, name: str, *, skips_spaces: bool) -> Iterator[tuple[str, list[str]]]:
    """From the header on."""
    place, length = f"{name}, line {header.line}", 0

    def within_limit() -> Iterator[str]:
        nonlocal length
        for line in itertools.islice(lines, header.line - 1, None):
            line = line if length else line.lstrip("\ufeff")
            if (length := length + len(line)) > MAX_RECORD_CHARACTERS:
                raise too_long(place, "Split the row, or close the quote that it opens.")
            yield line

    quoted = _with_quoting(within_limit()) if header.separator == "\t" else within_limit()
    reader = csv.reader(quoted, delimiter=header.separator, skipinitialspace=skips_spaces, strict=True)
    try:
        for cells in reader:
            yield place, cells
            place, length = f"{name}, line {header.line + reader.line_num}", 0
    except csv.Error:
        raise BadFile(
            f"{place}: a quote opens a cell, but none closes it at the cell's end. Put the whole cell in quotes, "
            'and write a quote inside it as "".'
        ) from None


def _with_quoting(lines: Iterator[str]) -> Iterator[str]:
    """Some programs quote the cells of TSV, and others never do. The first line with a quote shows which it was."""
    is_quoted = None
    for line in lines:
        if '"' in line and is_quoted is None:
            is_quoted = _QUOTED_LINE.fullmatch(line) is not None
        if '"' in line and not is_quoted:
            line = '"' + line.rstrip("\r\n").replace('"', '""').replace("\t", '"\t"') + '"'
        yield line
