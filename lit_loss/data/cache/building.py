"""Finding a source's cache by a name that covers all that decides its tokens, or else building it."""

import hashlib
import os
import shutil
from contextlib import suppress
from datetime import date
from pathlib import Path

from filelock import FileLock

from lit_loss.data.cache.format_1 import reused
from lit_loss.data.cache.reading import FORMAT_VERSION, TokenCache, open_cache, unfinished
from lit_loss.data.cache.writing import write_cache
from lit_loss.data.documents import Encoder
from lit_loss.data.sources import Source

_RULES_VERSION = 3  # raise it whenever a record would get other tokens than before


def default_cache_dir() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lit_loss")
    return Path(os.environ.get("LIT_LOSS_CACHE") or usual).expanduser().absolute()


def tokenized(source: Source, encoder: Encoder, cache_dir: Path) -> TokenCache:
    """The source's cache. The first process to ask builds it, while the others wait for a lock.

    It gets its name only when it is whole, so a build that is killed leaves nothing that could be mistaken for one.
    On some shared file systems a lock holds within a node only. Each node then builds one, and the first is kept.
    """
    cache_dir.mkdir(parents=True, exist_ok=True)
    fingerprint = source.fingerprint(cache_dir)
    folder = cache_dir / _name(FORMAT_VERSION, _RULES_VERSION, fingerprint, encoder.fingerprint)
    partial = unfinished(folder)
    with FileLock(folder.with_suffix(".lock")):
        was_there = folder.exists()
        if cache := open_cache(folder) or reused(source, encoder, folder.with_suffix(".reused")):
            return cache
        for stale in (folder, partial) if was_there else (partial,):
            shutil.rmtree(stale, ignore_errors=True)
        partial.mkdir()
        try:
            write_cache(partial, source, encoder)
            if source.can_change and source.fingerprint(cache_dir) != fingerprint:
                raise ValueError(f"{source.name} changed while it was being tokenized. Run again once it is written.")
            partial.rename(folder)
        except OSError:
            if open_cache(folder) is None:  # otherwise another node has been first, and has cleared up
                raise
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        for other in cache_dir.glob(f"{folder.name}*.partial"):  # a killed build may have had another host name
            shutil.rmtree(other, ignore_errors=True)
    return TokenCache(folder)


def remembered_date(cache_dir: Path, key: str, *, replace_by: date | None = None) -> date:
    """The day on which ``key`` was first asked for.

    A chat template that writes the date gets this one. Otherwise each midnight would make the cache stale.
    """
    cache_dir.mkdir(parents=True, exist_ok=True)
    path = cache_dir / f"{_name(key)}.date"
    with FileLock(path.with_suffix(".lock")):
        if replace_by is None:
            with suppress(OSError, ValueError):
                return date.fromisoformat(path.read_text("ascii"))
        day = replace_by or date.today()
        path.write_text(day.isoformat(), "ascii")
        return day


def _name(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]
