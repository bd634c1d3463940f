"""What a file may hold, and the one line that says why it is refused."""

from collections.abc import Iterator
from contextlib import contextmanager

MAX_RECORD_CHARACTERS = 10_000_000
MAX_ROW_BYTES = 4 * MAX_RECORD_CHARACTERS  # of Parquet and Arrow, so that any text within the limit above fits
MAX_NESTING = 500  # of JSON
MAX_ARROW_NESTING = 40  # pyarrow itself stops soon after, with a less helpful message


class BadFile(ValueError):
    """Its message names the file already."""


def too_long(place: str, fix: str) -> BadFile:
    return BadFile(f"{place}: more than {MAX_RECORD_CHARACTERS:,} characters. {fix}")


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Name the file in a library's error. Decompressors, Arrow and file systems have no common class of errors."""
    try:
        yield
    except (BadFile, ImportError, MemoryError, Warning):
        raise
    except FileNotFoundError as error:  # which fsspec also raises, with a cause, for any failure of HTTP
        cause = error.__cause__
        detail = f", or cannot be reached ({getattr(cause, 'status', None) or one_line(cause)})" if cause else ""
        raise FileNotFoundError(f"{name} does not exist{detail}.") from None
    except Exception as error:
        raise BadFile(f"{name}: cannot be read ({one_line(error)}). Check that it is whole and undamaged.") from error
