"""Turning bytes into text, and text into lines, a block at a time."""

import codecs
import io
import itertools
from collections.abc import Iterable, Iterator

from charset_normalizer.utils import identify_sig_or_bom

from lit_loss.data.files.limits import MAX_RECORD_CHARACTERS, BadFile, too_long

_BLOCK_BYTES = 1 << 15


def decoded(file: io.RawIOBase, name: str) -> Iterator[str]:
    """The text in blocks, with its line ends as they are. No block ends between a CR and its LF.

    A code page is never guessed: most bytes are valid in all of them, so a wrong guess would garble text unseen.
    """
    blocks = _blocks(file)
    first = next(blocks)
    marked, _ = identify_sig_or_bom(first)
    encoding = marked if marked in ("utf_16", "utf_32") else "utf_8"
    decoder, line_ends = codecs.getincrementaldecoder(encoding)(), io.IncrementalNewlineDecoder(None, translate=False)
    line = 1
    for block in itertools.chain([first], blocks, [b""]):
        try:
            text, cause = line_ends.decode(decoder.decode(block, not block), not block), None
        except UnicodeDecodeError as error:
            text = line_ends.decode(error.object[: error.start].decode(error.encoding), True)
            cause = f"not valid {codecs.lookup(encoding).name}"
        if "\0" in text:
            text, cause = text.partition("\0")[0], "a NUL character, so this is binary or unmarked UTF-16"
        line += count_line_ends(text)
        if cause:
            raise BadFile(f'{name}, line {line}: {cause}. Save it as UTF-8 text, which Excel calls "CSV UTF-8".')
        yield text


def _blocks(file: io.RawIOBase) -> Iterator[bytes]:
    with io.BufferedReader(file) as reader:
        yield reader.read(max(_BLOCK_BYTES, 4))
        yield from iter(lambda: reader.read(_BLOCK_BYTES), b"")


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
