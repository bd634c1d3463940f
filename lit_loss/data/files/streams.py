"""A file's bytes, fetched and decompressed. Binary formats are told by their first bytes, whatever the name."""

import io
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from lit_loss.data.extras import import_extra
from lit_loss.data.files.limits import BadFile, naming
from lit_loss.data.files.locations import File

_START_BYTES = 512
_COMPRESSIONS = {
    rb"\x1f\x8b": "gzip",
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": "compression.zstd"
    if sys.version_info >= (3, 14)
    else "backports.zstd",
    rb"BZh[1-9](1AY&SY|\x17rE8P)": "bz2",
    rb"\xfd7zXZ\0": "lzma",
}
_REFUSALS = {
    rb"PK\x03\x04": "a zip archive or a workbook. Unpack it, or save the sheet as CSV UTF-8",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook or another Office file. Save the sheet as CSV UTF-8",
    rb"(?s).{257}ustar(\0|  \0)|7z\xbc\xaf|Rar!\x1a": "an archive. Unpack it",
    rb"version https://git-lfs\.github\.com/spec/": "a Git LFS pointer, not the file itself. Run git lfs pull",
    rb"%PDF-\d\.\d\s*[\r\n]": "a PDF. Save its text as UTF-8",
}


class Stream(io.RawIOBase):
    """Bytes that are read once, from start to end. The first of them can be seen ahead, in ``start``."""

    def __init__(self, file: Any, on_bytes: Callable[[int], Any] = lambda _: None) -> None:
        self.file, self._on_bytes, self.start = file, on_bytes, b""
        while len(self.start) < _START_BYTES and (more := file.read(_START_BYTES)):
            self.start += more
        self._unread = io.BytesIO(self.start)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._unread.read(len(buffer)) or self.file.read(len(buffer))
        memoryview(buffer).cast("B")[: len(data)] = data
        self._on_bytes(len(data))
        return len(data)

    @contextmanager
    def with_random_access(self) -> Iterator[Any]:
        """The same bytes, for a format whose index is at its end."""
        if self.file.seekable():
            self.file.seek(0)
            yield self.file
        else:
            with tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(self, copy)
                yield copy


@contextmanager
def stored_bytes(file: File) -> Iterator[Any]:
    """As they are on the disk or the server."""
    if file.is_local:
        with open(file.location, "rb") as opened:
            yield opened
        return
    system, path = file.on_file_system()
    if file.is_http and not _serves_ranges(system, path):
        with system.open(path, block_size=0) as opened:
            yield Stream(opened)  # fsspec's own object claims that it can seek
    else:
        with system.open(path) as opened:
            yield opened


def _serves_ranges(system: Any, url: str) -> bool:
    """Ranges are preferred, since a server drops a connection that is read only as fast as a model trains."""
    with suppress(ValueError), system.open(url, cache_type="none") as probe:
        probe.seek(1)
        return len(probe.read(1)) == 1 and probe.size > 2
    return False


@contextmanager
def decompressed(file: File, on_bytes: Callable[[int], Any] = lambda _: None) -> Iterator[Stream]:
    """``on_bytes`` hears how many stored bytes each read takes."""
    with ExitStack() as stack:
        stream = Stream(stack.enter_context(stored_bytes(file)), on_bytes)
        if module := matching(_COMPRESSIONS, stream.start):
            inner = stack.enter_context(import_extra(module, "data").open(io.BufferedReader(stream)))
            stream = Stream(Stream(inner))  # twice, to hide `seek`: a decompressor does that by starting again
        if refusal := matching(_REFUSALS, stream.start):
            raise BadFile(f"{file.name}: this is {refusal}.")
        yield stream


def is_compressed(file: File) -> bool:
    with naming(file.name), stored_bytes(file) as stored:
        return matching(_COMPRESSIONS, Stream(stored).start) is not None


def matching(table: dict[bytes, str], start: bytes) -> str | None:
    return next((value for pattern, value in table.items() if re.match(pattern, start)), None)
