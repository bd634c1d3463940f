"""The token cache: each source is tokenized once, into files that every rank maps into memory.

A cache is a folder, named by a hash of everything that decides its content:

- ``tokens.bin``: every document's ids, as little-endian integers. One that is not scored is stored as ``~id``.
- ``ends.bin``: where each document ends, as little-endian int64.
- ``info.json``: ``format_version``, the ids' ``dtype``, and counts.
"""

import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from lit_loss.data.records import other_document, plain_text, text_document
from lit_loss.data.sources import Files, Records
from lit_loss.data.tokenizer import Tokenizer

FORMAT_VERSION = 1

_CHARACTERS_AT_ONCE = 200_000
_TOKENS_AT_ONCE = 1 << 20
_DOCUMENTS_AT_ONCE = 1 << 15


class TokenCache:
    """A finished cache. A copy that is sent to a loader's worker maps the file again."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.info = json.loads((folder / "info.json").read_text("utf-8"))

    def __reduce__(self) -> Any:
        return TokenCache, (self.folder,)

    @cached_property
    def tokens(self) -> np.ndarray:
        return np.memmap(self.folder / "tokens.bin", self.info["dtype"], "r")

    def spans(self) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Some documents at a time: which they are, and where each starts and ends."""
        end = 0
        for first in range(0, self.info["documents"], _DOCUMENTS_AT_ONCE):
            ends = np.fromfile(self.folder / "ends.bin", "<i8", _DOCUMENTS_AT_ONCE, offset=8 * first)
            yield slice(first, first + len(ends)), np.concatenate([[end], ends[:-1]]), ends
            end = ends[-1]

    def unscored(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """How many tokens are not scored in each of these spans, which come in order and don't overlap."""
        places = np.stack([starts, ends], axis=1).flatten()
        before, so_far, dtype = np.zeros_like(places), 0, np.dtype(self.info["dtype"])
        for start in range(places[0], places[-1], _TOKENS_AT_ONCE) if self.info["has_unscored"] and len(places) else ():
            # Not through the map, whose pages would stay resident.
            ids = np.fromfile(self.folder / "tokens.bin", dtype, _TOKENS_AT_ONCE, offset=dtype.itemsize * start)
            running = so_far + np.cumsum(ids < 0)
            inside = slice(*np.searchsorted(places, [start, start + len(ids)], side="right"))
            before[inside], so_far = running[places[inside] - start - 1], running[-1]
        return before[1::2] - before[::2]

    @property
    def is_whole(self) -> bool:
        sizes = [(self.folder / name).stat().st_size for name in ("tokens.bin", "ends.bin")]
        return sizes == [self.info["tokens"] * np.dtype(self.info["dtype"]).itemsize, self.info["documents"] * 8]


def default_cache_dir() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lit_loss")
    return Path(os.environ.get("LIT_LOSS_CACHE") or usual).expanduser().absolute()


def tokenized(source: Files | Records, tokenizer: Tokenizer, cache_dir: Path, *, add_end: bool) -> TokenCache:
    """The source's cache. The first process to ask builds it, while the others wait for a lock.

    It gets its name only when it is whole, so a build that is killed leaves nothing that could be mistaken for one.
    """
    cache_dir.mkdir(parents=True, exist_ok=True)
    fingerprint = source.fingerprint(cache_dir)
    name = hashlib.sha256(repr((FORMAT_VERSION, fingerprint, tokenizer.fingerprint, add_end)).encode()).hexdigest()[:32]
    folder, partial = cache_dir / name, cache_dir / f"{name}.partial"
    with FileLock(cache_dir / f"{name}.lock"):
        if (cache := _open(folder)) is not None:
            return cache
        for stale in (folder, partial):
            shutil.rmtree(stale, ignore_errors=True)
        partial.mkdir()
        try:
            _write(partial, source, tokenizer, add_end)
            if isinstance(source, Files) and source.fingerprint(cache_dir) != fingerprint:
                raise ValueError(f"{source.name} changed while it was being tokenized. Run again once it is written.")
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return TokenCache(folder)


def _open(folder: Path) -> TokenCache | None:
    try:
        cache = TokenCache(folder)
        return cache if cache.info["format_version"] == FORMAT_VERSION and cache.is_whole else None
    except (OSError, ValueError, KeyError, TypeError):  # absent or damaged
        return None


def _write(folder: Path, source: Files | Records, tokenizer: Tokenizer, add_end: bool) -> None:
    dtype = "<i2" if isinstance(source, Files) and not source.has_json and tokenizer.vocab_size <= 2**15 else "<i4"
    info: dict[str, Any] = {"format_version": FORMAT_VERSION, "dtype": dtype, "has_unscored": False}
    info |= {"documents": 0, "tokens": 0, "empty_records": 0}
    with (folder / "tokens.bin").open("wb") as tokens, (folder / "ends.bin").open("wb") as ends:
        for documents in _documents(source, tokenizer, add_end):
            lengths = np.array([len(document) for document in documents if document], "<i8")
            ids = np.fromiter(itertools.chain.from_iterable(documents), dtype, lengths.sum())
            tokens.write(ids.data)
            ends.write((info["tokens"] + lengths.cumsum()).astype("<i8").data)
            info["documents"] += len(lengths)
            info["empty_records"] += len(documents) - len(lengths)
            info["tokens"] += len(ids)
            info["has_unscored"] |= bool((ids < 0).any())
        for file in (tokens, ends):
            file.flush()
            os.fsync(file.fileno())
    if not info["documents"]:
        raise ValueError(f"{source.name} has no text.")
    (folder / "info.json").write_text(json.dumps(info), "utf-8")


def _documents(source: Files | Records, tokenizer: Tokenizer, add_end: bool) -> Iterator[list[list[int]]]:
    """In order, a few at a time, since a pretrained tokenizer works on many texts in parallel."""
    waiting: list[str | list[int]] = []

    def finished() -> list[list[int]]:
        texts = iter(tokenizer.encode_many([item for item in waiting if isinstance(item, str)]))
        return [text_document(next(texts), tokenizer, add_end=add_end) if isinstance(i, str) else i for i in waiting]

    size = 0
    for place, record in source.records():
        try:
            text = plain_text(record)
            waiting.append(other_document(record, tokenizer, add_end=add_end) if text is None else text)
        except ValueError as error:
            raise ValueError(f"{place}: {error}.") from None
        size += len(waiting[-1]) + 1
        if size >= _CHARACTERS_AT_ONCE:
            yield finished()
            waiting, size = [], 0
    yield finished()
