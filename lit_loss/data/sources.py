"""Where records come from, and a fingerprint that changes when they do."""

import hashlib
import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset
from tqdm.auto import tqdm

from lit_loss.data.files import is_json_lines, read_records

_SETTLED_SECONDS = 2  # a file's times are coarse, so they say nothing about one that has only just changed
_QUIET_SECONDS = 1  # short work shows no progress bar


class Source(ABC):
    """Records that can be read again and again, in the same order."""

    name: str
    can_change = False  # whether the records can change while they are read, as those of a file can
    has_only_lines = False  # whether every record is a line of a plain text file

    @abstractmethod
    def fingerprint(self, cache_dir: Path) -> str:
        """Covers the content, and everything that decides how it is read."""

    @abstractmethod
    def released_fingerprint(self, cache_dir: Path) -> str | None:
        """The fingerprint that version 0.1.0 gave, or None if that version did not read the same records."""

    @abstractmethod
    def records(self, *, progress: bool = True, skip: int = 0) -> Iterator[tuple[str, Any]]:
        """Each record after the first ``skip``, as its place and its content."""

    def pieces(self) -> list["Source"]:
        """One source for each file. In turn, they give the same records."""
        return [self]


def source_of(
    paths: str | Sequence[str] | None, dataset: Any, *, name: str, keys: Collection[str], streaming: bool = False
) -> Source:
    """The source for either ``paths`` or ``dataset``."""
    return Records(dataset, name) if paths is None else Files(paths)


class Files(Source):
    """Text or JSON Lines files, one after another."""

    can_change = True

    def __init__(self, paths: str | Sequence[str]) -> None:
        self._paths = [Path(path).expanduser() for path in ([paths] if isinstance(paths, str) else paths)]
        self.name = ", ".join(map(str, self._paths))
        self.has_json = any(map(is_json_lines, self._paths))
        self.has_only_lines = not self.has_json
        if not self._paths:
            raise ValueError("The list of files is empty.")
        for path in self._paths:
            if not path.is_file():
                cause = "is not a regular file. Name each file" if path.exists() else "does not exist"
                raise FileNotFoundError(f"{path} {cause}.")

    def fingerprint(self, cache_dir: Path) -> str:
        return repr([(_digest(path, cache_dir), is_json_lines(path)) for path in self._paths])

    def released_fingerprint(self, cache_dir: Path) -> str | None:
        return self.fingerprint(cache_dir)

    def records(self, *, progress: bool = True, skip: int = 0) -> Iterator[tuple[str, Any]]:
        for path in self._paths:
            size, label = path.stat().st_size, f"Tokenizing {path.name}"
            with tqdm(
                desc=label, total=size, unit="B", unit_scale=True, delay=_QUIET_SECONDS, disable=not progress
            ) as bar:
                for record in read_records(path, bar.update):
                    if (skip := skip - 1) < 0:
                        yield record

    def pieces(self) -> list[Source]:
        return [Files(str(path)) for path in self._paths]


class Records(Source):
    """A Hugging Face dataset, a torch dataset or a list."""

    def __init__(self, dataset: Any, name: str) -> None:
        if isinstance(dataset, str | Path | Mapping | Iterator):
            raise TypeError(
                f"{name} is a {type(dataset).__name__}, but must be a dataset or a list that can be read twice. "
                "Give a file as a path, and one split of a DatasetDict."
            )
        self._dataset, self.name = dataset, name

    def fingerprint(self, cache_dir: Path) -> str:
        if type(self._dataset).__module__ == "datasets.arrow_dataset":  # a wrapper's or subclass's would be stale
            return self._dataset._fingerprint
        digest = hashlib.sha256()
        for record in self._progress("Reading", True):
            digest.update(f"{_as_plain(record)!a}\n".encode())
        return digest.hexdigest()

    def released_fingerprint(self, cache_dir: Path) -> str | None:
        return self.fingerprint(cache_dir)

    def records(self, *, progress: bool = True, skip: int = 0) -> Iterator[tuple[str, Any]]:
        for index, record in itertools.islice(enumerate(self._progress("Tokenizing", progress)), skip, None):
            yield f"{self.name}, record {index}", record

    def _progress(self, doing: str, shown: bool) -> Iterator[Any]:
        dataset = self._dataset
        total = None if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__") else len(dataset)
        records = (
            iter(dataset) if total is None or hasattr(dataset, "__iter__") else map(dataset.__getitem__, range(total))
        )
        return iter(tqdm(records, f"{doing} {self.name}", total, delay=_QUIET_SECONDS, disable=not shown))


def _as_plain(value: Any) -> Any:
    """Without tensors and arrays, whose ``repr`` leaves values out."""
    if isinstance(value, Mapping):
        return {key: _as_plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int):
        return [_as_plain(part) for part in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _digest(path: Path, cache_dir: Path) -> str:
    """The hash of a file's content. It is remembered for as long as the file system shows no change."""
    stat = path.stat()
    identity = str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    note = cache_dir / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}.sha256"
    if note.is_file() and len(known := note.read_text("ascii", "replace")) == 64:
        return known
    is_settled = time.time() - max(stat.st_ctime, stat.st_mtime) > _SETTLED_SECONDS
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if is_settled:
        note.write_text(digest, "ascii")
    return digest
