"""A finished cache. Its files are described in docs/token-cache.md.

A document is one record's tokens. It is one sequence, or two for a pair, or several where a chat needs more rows.
"""

import hashlib
import json
import socket
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from lit_loss.data.notes import Notes

FORMAT_VERSION = 2
NO_GROUP = -(2**63)
# The files that only some caches have: the type of a value, what there is one value for, and its default.
EXTRAS = {
    "weights": ("<f4", "tokens", 1),
    "groups": ("<i8", "sequences", NO_GROUP),
    "continues": ("u1", "sequences", 0),
    "rejected": ("u1", "sequences", 0),  # a version that knows no pairs fails on this, and so never trains on them
    "prompt_lengths": ("<i8", "sequences", 0),
    "column_ends": ("<i8", "sequences", 0),
    "columns": ("u1", "column_bytes", 0),
}

_TOKENS_AT_ONCE = 1 << 20
_SEQUENCES_AT_ONCE = 1 << 15  # even, so that no pair is parted


class TokenCache:
    """A copy that is sent to a loader's worker maps the files again. Format 1 is format 2 without the extras."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        info = json.loads((folder / "info.json").read_text("utf-8"))
        self.info = {"sequences": info["documents"], "extras": [], "notes": {}} | info
        self.documents: int = info["documents"]
        self.notes = Notes(**self.info["notes"])

    def __reduce__(self) -> Any:
        return TokenCache, (self.folder,)

    @cached_property
    def tokens(self) -> np.ndarray:
        return np.memmap(self.folder / "tokens.bin", self.info["dtype"], "r")

    @cached_property
    def ends(self) -> np.ndarray:
        return np.memmap(self.folder / "ends.bin", "<i8", "r")

    @cached_property
    def extras(self) -> dict[str, np.ndarray]:
        return {name: np.memmap(self.folder / f"{name}.bin", EXTRAS[name][0], "r") for name in self.info["extras"]}

    @property
    def has_pairs(self) -> bool:
        return "rejected" in self.info["extras"]

    @property
    def has_prompts(self) -> bool:
        return "columns" in self.info["extras"]

    def columns_of(self, sequence: int) -> str:
        """A prompt's record, as JSON."""
        ends = self.extras["column_ends"]
        return self.extras["columns"][ends[sequence - 1] if sequence else 0 : ends[sequence]].tobytes().decode()

    @property
    def is_whole(self) -> bool:
        layout = {"tokens": (self.info["dtype"], "tokens"), "ends": ("<i8", "sequences")}
        layout |= {name: EXTRAS[name][:2] for name in self.info["extras"]}
        return all(
            (self.folder / f"{name}.bin").stat().st_size == self.info[unit] * np.dtype(dtype).itemsize
            for name, (dtype, unit) in layout.items()
        )

    def spans(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Some sequences at a time: the document of each, and where each starts and ends."""
        end, document = 0, -1
        for first in range(0, self.info["sequences"], _SEQUENCES_AT_ONCE):
            ends = np.fromfile(self.folder / "ends.bin", "<i8", _SEQUENCES_AT_ONCE, offset=8 * first)
            continues = self.extras["continues"][first : first + len(ends)] if "continues" in self.extras else 0
            documents = document + np.cumsum(np.ones(len(ends), np.int64) - continues)
            yield documents, np.concatenate([[end], ends[:-1]]), ends
            end, document = ends[-1], documents[-1]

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

    @cached_property
    def digests(self) -> np.ndarray:
        """A number for each document, which its copies share. They lie beside the folder, which never changes."""
        path = self.folder.with_suffix(".digests")
        partial = unfinished(path)
        with FileLock(self.folder.with_suffix(".lock")):
            if not path.is_file() or path.stat().st_size != 8 * self.documents:
                with partial.open("wb") as file:
                    file.writelines(self._digests())
                partial.replace(path)
        return np.memmap(path, "<u8", "r")

    def _digests(self) -> Iterator[bytes]:
        dtype, digest, current = np.dtype(self.info["dtype"]), hashlib.blake2b(digest_size=8), 0
        with (self.folder / "tokens.bin").open("rb") as file:
            for documents, starts, ends in self.spans():
                for document, length in zip(documents.tolist(), (ends - starts).tolist(), strict=True):
                    if document != current:
                        yield digest.digest()
                        digest, current = hashlib.blake2b(digest_size=8), document
                    ids = np.frombuffer(file.read(length * dtype.itemsize), dtype)
                    digest.update(np.maximum(ids, ~ids, dtype="<i4").data)  # whether scored or not
        yield digest.digest()


def open_cache(folder: Path, format_version: int = FORMAT_VERSION) -> TokenCache | None:
    """None if it is absent or damaged."""
    try:
        cache = TokenCache(folder)
        return cache if cache.info["format_version"] == format_version and cache.is_whole else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def unfinished(path: Path) -> Path:
    """Where this node writes what is to get that name."""
    return path.with_name(f"{path.name}.{socket.gethostname()}.partial")
