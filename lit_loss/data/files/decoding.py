"""Turning bytes into text, and text into lines, a block at a time."""

import codecs
import io
import itertools
import math
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from charset_normalizer import from_bytes

from lit_loss.data.files.limits import MAX_RECORD_CHARACTERS, BadFile, too_long

_BLOCK_BYTES = 1 << 15
_UNICODE = ["utf_8", "utf_16", "utf_32"]
_WINDOWS = "cp1252"
# Excel's encodings elsewhere. The library cannot tell these apart reliably, so they only serve to cast doubt.
_RIVALS = ["cp1250", "cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "cp949", "cp950", "gbk"]
_MESS_TOLERANCE = 0.01


def decoded(file: io.RawIOBase, name: str, *, may_be_windows: bool) -> Iterator[str]:
    """The text in blocks, with its line ends as they are. No block ends between a CR and its LF."""
    reader = io.BufferedReader(file)
    blocks = itertools.chain(iter(lambda: reader.read(_BLOCK_BYTES), b""), [b""])
    encoding, line = "ascii", 1
    decoder, line_ends = codecs.getincrementaldecoder(encoding)(), io.IncrementalNewlineDecoder(None, translate=False)
    for block, following in itertools.pairwise(blocks):
        # All the encodings agree on ASCII, so the choice waits for the first other byte, however late that is.
        if encoding == "ascii" and not block.isascii():
            others = [_WINDOWS, *_RIVALS] if may_be_windows and not _holds_utf_8(block) else []
            encoding = _encoding_of(block, following, others)
            decoder = codecs.getincrementaldecoder(encoding)()
            if encoding == _WINDOWS:
                _warn_of_windows(name, block)
        elif encoding == _WINDOWS and _holds_utf_8(block):
            raise BadFile(f"{name}: UTF-8 comes after line {line}, but not before. Save all of it as UTF-8 text.")
        try:
            text, cause = line_ends.decode(decoder.decode(block, not following), not following), None
        except UnicodeDecodeError as error:
            text = line_ends.decode(error.object[: error.start].decode(error.encoding), True)
            cause = f"not valid {codecs.lookup(encoding).name}"
        if "\0" in text:
            text, cause = text.partition("\0")[0], "a NUL character, so this is binary or unmarked UTF-16"
        line += count_line_ends(text)
        if cause:
            raise BadFile(f"{name}, line {line}: {cause}. Save it as UTF-8 text.")
        yield text


def _encoding_of(block: bytes, following: bytes, others: list[str]) -> str:
    """Unicode if it is marked or valid, however odd the text. If nothing fits, UTF-8, which fails at the bad byte."""
    whole = block + re.split(rb"[^\x80-\xbf]", following[:3])[0]  # with the rest of a character of UTF-8
    options: dict[str, Any] = {"steps": 1, "chunk_size": len(whole), "threshold": math.inf}
    mess = {
        encoding: match.chaos
        # The library sees a byte order mark only before whole characters. One of the short samples is just that.
        for sample in (block[:4], block[:6], whole)
        for match in from_bytes(sample, cp_isolation=[*_UNICODE, *others], preemptive_behaviour=False, **options)
        for encoding in match.could_be_from_charset
        if match.bom or sample is whole
    }
    plausible = [name for name in mess if name in _UNICODE or mess[name] <= min(mess.values()) + _MESS_TOLERANCE]
    return next((name for name in (*_UNICODE, _WINDOWS) if name in plausible), "utf_8")


def _holds_utf_8(block: bytes) -> bool:
    """Whether Windows-1252 would garble a line or a Western character. Other valid pairs, as ß“, come by chance."""
    has_line = any(not line.isascii() and line.decode(errors="ignore").encode() == line for line in block.splitlines())
    return has_line or not block.decode(errors="ignore").encode(_WINDOWS, "ignore").isascii()


def _warn_of_windows(name: str, block: bytes) -> None:
    """Only a reader of the language can tell it from the encodings of Turkish or Hungarian, so show some words."""
    words = {letter: word for word in block.decode(_WINDOWS).split() for letter in word if not letter.isascii()}
    shown = list(dict.fromkeys(word[:30] for word in words.values()))[:10]
    warnings.warn(
        f"{name} is not UTF-8, and is read as Windows-1252. If any of {shown} looks wrong, save it as CSV UTF-8.",
        stacklevel=1,
    )


def count_line_ends(text: str) -> int:
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)


def lines_of(blocks: Iterable[str], name: str, fix: str = "Split it into several lines.") -> Iterator[str]:
    """Every line, with its end. ``fix`` is the advice for one that is too long."""
    parts: list[str] = []
    number, length = 1, 0
    for block in blocks:
        for part in io.StringIO(block, newline=""):
            is_whole = part.endswith(("\n", "\r"))
            if parts or not is_whole:
                parts.append(part)
                if (length := length + len(part.rstrip("\r\n"))) > MAX_RECORD_CHARACTERS:
                    raise too_long(f"{name}, line {number}", fix)
                if not is_whole:
                    continue
                part, parts, length = "".join(parts), [], 0
            yield part
            number += 1
    if parts:
        yield "".join(parts)


def filled_lines(lines: Iterable[str], name: str) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, as its place and its text."""
    for number, line in enumerate(lines, 1):
        # Files that were joined together have a byte order mark at the start of each part.
        if line := line.lstrip("\ufeff").strip():
            yield f"{name}, line {number}", line
