"""Where documents come from: a text file, or the manual that ships with Python."""

import codecs
import re
from pathlib import Path

_LINE_END = re.compile(r"\r\n|\r|\n")
# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_MARKED_ENCODINGS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def read_documents(path: str | Path) -> list[str]:
    """Each line of a text file that is not blank, without the white space around it."""
    data = Path(path).expanduser().read_bytes()
    encoding = next((name for marks, name in _MARKED_ENCODINGS if data.startswith(marks)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = _line_number(data[: error.start].decode(encoding, errors="replace"))
        raise ValueError(f"{path}, line {line}: not valid {encoding} ({error.reason}). Save it as UTF-8.") from None
    if "\0" in text:
        line = _line_number(text[: text.index("\0")])
        raise ValueError(
            f"{path}, line {line}: a NUL character, so this is binary or unmarked UTF-16. Save it as UTF-8."
        )
    # Files that were joined together have a byte order mark at the start of each part.
    documents = [stripped for line in _LINE_END.split(text) if (stripped := line.lstrip("\ufeff").strip())]
    if not documents:
        raise ValueError(f"{path} has no text.")
    return documents


def python_manual() -> list[str]:
    """The distinct paragraphs of Python's language reference, which every installation has."""
    from pydoc_data.topics import topics

    paragraphs = (" ".join(part.split()) for name in sorted(topics) for part in topics[name].split("\n\n"))
    # Some topics repeat others, and a repeat would leak into the validation set.
    return [paragraph for paragraph in dict.fromkeys(paragraphs) if paragraph]


def _line_number(text_before: str) -> int:
    return len(_LINE_END.findall(text_before)) + 1
