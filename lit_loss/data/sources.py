"""Where records come from, and a fingerprint that changes when they do."""

import copy
import hashlib
import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset
from tqdm.auto import tqdm

from lit_loss.data.extras import import_extra
from lit_loss.data.files.arrow import without_nulls
from lit_loss.data.files.limits import naming, one_line
from lit_loss.data.files.locations import JSON_SUFFIXES, TABLE_SUFFIXES, File, files_at
from lit_loss.data.files.reading import layout_of, read_records
from lit_loss.data.files.skipping import Skip
from lit_loss.data.files.streams import is_compressed, stored_bytes

_READER_VERSION = 1  # of what 0.1.0 did not read alike; raise it when the same bytes give other records
_SETTLED_SECONDS = 2  # a file's times are coarse, so they say nothing about one that has only just changed
_QUIET_SECONDS = 1  # short work shows no progress bar
_BYTES_AT_ONCE = 1 << 16
_CHECKSUMS = ("ETag", "etag", "Content-MD5", "Digest", "md5Hash", "blob_id")  # as fsspec's file systems name them
_USUAL_SPLITS = {"val": ("validation", "valid", "val", "dev"), "test": ("test",), "": ("train",)}


class Source(ABC):
    """Records that can be read again and again, in the same order."""

    name: str
    can_change = False  # whether the records can change while they are read, as those of a file can

    @property
    def has_only_lines(self) -> bool:
        """Whether every record is a line of a plain text file."""
        return False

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
    """The source for either ``paths`` or ``dataset``.

    Args:
        paths: Files, folders, globs or URLs.
        dataset: A dataset or a list; or a Hugging Face dataset's name, or the arguments of ``load_dataset``.
        name: The argument's name, for messages. One that starts with "val" or "test" chooses that split of a dataset.
        keys: The names, in lower case, that can make a record. They tell which row of a table is its header.
        streaming: A dataset that is given by name is not downloaded in advance.
    """
    if isinstance(dataset, str | Path):
        path = Path(dataset).expanduser()
        if path.is_file() or (path / "state.json").is_file():  # which `load_dataset` refuses
            return Files(str(path), keys)
        dataset = {"path": str(path if path.exists() else dataset)}
    if isinstance(dataset, Mapping) and isinstance(dataset.get("path"), str):
        return NamedDataset(dataset, name, streaming=streaming)
    return Records(dataset, name) if paths is None else Files(paths, keys)


class Files(Source):
    """Files of any formats, one after another."""

    can_change = True

    def __init__(self, paths: str | Sequence[str], keys: Collection[str]) -> None:
        given = [File.at(path) for path in ([paths] if isinstance(paths, str) else paths)]
        if not given:
            raise ValueError("The list of files is empty.")
        self._files = [file for path in given for file in files_at(path)]
        self._keys, self._is_each_named = frozenset(keys), given == self._files
        self.name = ", ".join(file.name for file in given)

    @property
    def has_only_lines(self) -> bool:
        return all(layout_of(file, self._keys) == "lines" for file in self._files)

    def fingerprint(self, cache_dir: Path) -> str:
        def reading(file: File) -> Any:
            return sorted(self._keys) if file.suffix in TABLE_SUFFIXES else file.suffix in JSON_SUFFIXES

        if released := self.released_fingerprint(cache_dir):  # the same records keep their name
            return released
        contents = [_content(file, cache_dir) for file in self._files]
        return repr((_READER_VERSION, contents, list(map(reading, self._files))))

    def released_fingerprint(self, cache_dir: Path) -> str | None:
        def was_read_alike(file: File) -> bool:
            then = "json lines" if Path(file.location).suffix.lower() in JSON_SUFFIXES else "lines"
            return file.is_local and not is_compressed(file) and layout_of(file, self._keys) == then

        if not (self._is_each_named and all(map(was_read_alike, self._files))):
            return None
        return repr([(_content(file, cache_dir), file.suffix in JSON_SUFFIXES) for file in self._files])

    def records(self, *, progress: bool = True, skip: int = 0) -> Iterator[tuple[str, Any]]:
        left = Skip(skip)
        for file in self._files:
            size = Path(file.location).stat().st_size if file.is_local else None
            with _bar(f"Tokenizing {Path(file.name).name}", size, progress, unit="B", unit_scale=True) as bar:
                yield from read_records(file, bar.update, keys=self._keys, skip=left)

    def pieces(self) -> list[Source]:
        pieces = [copy.copy(self) for _ in self._files]  # which asks no server about each file again
        for piece, file in zip(pieces, self._files, strict=True):
            piece._files, piece.name = [file], file.name
        return list(pieces)


class Records(Source):
    """A Hugging Face dataset, a torch dataset or a list."""

    def __init__(self, dataset: Any, name: str) -> None:
        if isinstance(dataset, Mapping | Iterator):
            raise TypeError(
                f"{name} is a {type(dataset).__name__}, but must be a dataset or a list that can be read twice. "
                "Give one split of a DatasetDict, or the arguments of load_dataset with a `path`."
            )
        if hasattr(type(dataset), "__dataframe__"):  # which iterates over its columns
            raise TypeError(
                f"{name} is a {type(dataset).__name__}, but must be a dataset or a list of records. Convert it, as "
                "datasets.Dataset.from_pandas does, or save it as Parquet and give its path."
            )
        self._dataset, self.name = dataset, name
        has_length = not isinstance(dataset, IterableDataset) and hasattr(dataset, "__len__")
        self._length = len(dataset) if has_length else None
        self._is_table = type(dataset).__module__ == "datasets.arrow_dataset"  # not a wrapper or a subclass
        self._has_arrow_nulls = any(base.__module__.startswith("datasets.") for base in type(dataset).__mro__)

    def fingerprint(self, cache_dir: Path) -> str:
        return repr((_READER_VERSION, self._content)) if self._has_arrow_nulls else self._content

    def released_fingerprint(self, cache_dir: Path) -> str | None:
        return self._content

    @cached_property
    def _content(self) -> str:
        if self._is_table:  # a wrapper's or subclass's would be stale
            return self._dataset._fingerprint
        digest = hashlib.sha256()
        for record in _bar(f"Reading {self.name}", self._length, True, iterable=self._after(0)):
            digest.update(f"{_as_plain(record)!a}\n".encode())
        return digest.hexdigest()

    def records(self, *, progress: bool = True, skip: int = 0) -> Iterator[tuple[str, Any]]:
        records = self._after(skip)
        if self._has_arrow_nulls:
            features = self._dataset.features
            records = map(without_nulls, records, itertools.repeat(features.type if features else None))
        with _bar(f"Tokenizing {self.name}", self._length, progress, iterable=records, initial=skip) as bar:
            for index, record in enumerate(bar, skip):
                yield f"{self.name}, record {index}", record

    def _after(self, skip: int) -> Iterator[Any]:
        dataset, length = self._dataset, self._length
        if length is not None and not hasattr(dataset, "__iter__"):
            return map(dataset.__getitem__, range(skip, length))
        if length is not None and self._is_table and skip:
            return iter(dataset.select(range(skip, length)) if skip < length else ())
        return itertools.islice(dataset, skip, None)


class NamedDataset(Source):
    """A Hugging Face dataset, by the arguments of ``load_dataset``. Each process loads it when it first needs it."""

    def __init__(self, arguments: Mapping[str, Any], argument_name: str, *, streaming: bool = False) -> None:
        self._arguments, self._argument_name = {"streaming": streaming, **arguments}, argument_name
        self.name = arguments["path"]
        self._shard: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_loaded"}

    def fingerprint(self, cache_dir: Path) -> str:
        return Records(self._loaded, self.name).fingerprint(cache_dir)

    def released_fingerprint(self, cache_dir: Path) -> str | None:
        return None

    def records(self, *, progress: bool = True, skip: int = 0) -> Iterator[tuple[str, Any]]:
        dataset = self._loaded
        with naming(self.name):  # a stream meets its files only now
            dataset = dataset if self._shard is None else dataset.shard(dataset.num_shards, self._shard)
            yield from Records(dataset, self.name).records(progress=progress, skip=skip)

    def pieces(self) -> list[Source]:
        """One for each shard of a streamed dataset, so that they are shuffled and a resume opens only its own."""
        if not self._arguments["streaming"] or self._shard is not None or self._loaded.num_shards == 1:
            return [self]
        pieces = [copy.copy(self) for _ in range(self._loaded.num_shards)]
        for shard, piece in enumerate(pieces):
            piece._loaded, piece._shard, piece.name = self._loaded, shard, f"{self.name}, shard {shard}"
        return list(pieces)

    @property
    def _usual_splits(self) -> tuple[str, ...]:
        return next(splits for prefix, splits in _USUAL_SPLITS.items() if self._argument_name.startswith(prefix))

    @cached_property
    def _loaded(self) -> Any:
        datasets, start = import_extra("datasets", "data"), f"{self._argument_name}: {self.name}"
        try:
            dataset = datasets.load_dataset(**self._arguments)
        except Exception as error:  # of the hub, the network or any format's reader
            kind = FileNotFoundError if isinstance(error, FileNotFoundError) else ValueError
            cause = f" ({one_line(error.__cause__)})" if error.__cause__ else ""
            raise kind(f"{start} cannot be loaded: {one_line(error)}{cause}.") from error
        if isinstance(dataset, Mapping):
            if not (split := next((split for split in self._usual_splits if split in dataset), None)):
                raise ValueError(
                    f"{start} has no {self._usual_splits[0]} split, only {list(dataset)}. "
                    f"Choose one, as in {{path: {self.name}, split: {next(iter(dataset))}}}."
                )
            dataset = dataset[split]
        return dataset


def _bar(label: str, total: int | None, is_shown: bool, **options: Any) -> Any:
    return tqdm(desc=label, total=total, disable=not is_shown, delay=_QUIET_SECONDS, **options)


def _as_plain(value: Any) -> Any:
    """Without tensors and arrays, whose ``repr`` leaves values out."""
    if isinstance(value, Mapping):
        return {key: _as_plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int):
        return [_as_plain(part) for part in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _content(file: File, cache_dir: Path) -> str:
    """The hash of a file's content. It is remembered for as long as the file system shows no change."""
    if not file.is_local:
        info = file.info()
        checksums = [info[key] for key in _CHECKSUMS if info.get(key)]
        return _hash((file.location, info["size"], checksums)) if checksums else _digest(file)
    stat = (path := Path(file.location)).stat()
    identity = str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    note = cache_dir / f"{_hash(identity)[:32]}.sha256"
    if note.is_file() and len(known := note.read_text("ascii", "replace")) == 64:
        return known
    is_settled = time.time() - max(stat.st_ctime, stat.st_mtime) > _SETTLED_SECONDS
    digest = _digest(file)
    if is_settled:
        note.write_text(digest, "ascii")
    return digest


def _digest(file: File) -> str:
    digest = hashlib.sha256()
    with naming(file.name), stored_bytes(file) as stored:
        while block := stored.read(_BYTES_AT_ONCE):
            digest.update(block)
    return digest.hexdigest()


def _hash(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
