"""Which files a path, folder, glob or URL stands for."""

import glob
import json
import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec

from lit_loss.data.files.limits import BadFile, naming

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
ARROW_SUFFIXES = (".parquet", ".arrow", ".feather")

_RECORD_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, *ARROW_SUFFIXES)
_COMPRESSED_SUFFIX = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
_NOT_DATA = re.compile(
    r"(\.|~\$).*|(readme([_-]\w\w)?|licen[cs]e)(\.md|\.txt|\.rst)?|dataset_(infos?|dict)\.json"
    r"|_success|_(common_)?metadata|__macosx|__pycache__|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)
_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_SILENT_SECONDS = 300  # after which a server counts as gone


@dataclass(frozen=True)
class File:
    """One file, by its path or URL. It holds no connection, so it can be sent to another process."""

    location: str

    @classmethod
    def at(cls, location: str) -> "File":
        if not (location := str(location).removeprefix("file://")):  # which Path takes for the working folder
            raise ValueError("A path is empty. Name a file, or use null to give none.")
        return cls(location if "://" in location else str(Path(location).expanduser()))

    @property
    def is_local(self) -> bool:
        return "://" not in self.location

    @property
    def is_http(self) -> bool:
        return self.location.startswith(("http://", "https://"))

    @property
    def name(self) -> str:
        """For messages, so without a URL's password or query, which may hold a token."""
        return self.location if self.is_local else re.sub(r"(?<=://)[^/]*@|\?[^/]*=.*", "", self.location)

    @property
    def suffix(self) -> str:
        """In lower case, and before that of any compression."""
        return PurePosixPath(_COMPRESSED_SUFFIX.sub("", self.name.partition("::")[0].lower())).suffix

    def on_file_system(self) -> tuple[Any, str]:
        """The fsspec file system of a URL, and the path in it."""
        if not self.is_http:
            return fsspec.core.url_to_fs(self.location)
        from aiohttp import ClientTimeout

        # By default, aiohttp gives up on any download that takes five minutes.
        timeout = ClientTimeout(sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)
        return fsspec.core.url_to_fs(self.location, client_kwargs={"timeout": timeout})

    def info(self) -> dict[str, Any]:
        """What the server of a URL says about it."""
        with naming(self.name):
            system, path = self.on_file_system()
            return system.info(path)


def files_at(given: File) -> list[File]:
    """In sorted order. A name that exists is never taken for a glob."""
    if given.is_http:  # which has no folders, and where "?" starts a query
        return [given]
    if given.is_local and not (os.path.exists(given.location) or glob.has_magic(given.location)):
        raise FileNotFoundError(f"{given.name} does not exist.")
    with naming(given.name):
        found = _local_files(Path(given.location)) if given.is_local else _remote_files(given)
    if found is None:
        return [given]
    is_glob = glob.has_magic(given.location) and not os.path.isdir(given.location)
    names = sorted((name for name in found if not any(map(_NOT_DATA.fullmatch, name.parts))), key=lambda n: n.parts)
    if not names:
        raise FileNotFoundError(f"{given.name} {'matches' if is_glob else 'holds'} no data file.")
    _check_splits(given, names, is_glob)
    files = [File(found[name]) for name in names]
    if not is_glob:
        _check_kinds(files)
    return files


def _check_kinds(files: list[File]) -> None:
    """A dataset's script, configuration or notes would be trained on as lines of text."""
    texts = [file for file in files if file.suffix not in _RECORD_SUFFIXES]
    others = [file for file in texts if file.suffix != ".txt"]
    advice = "may not be data. Name the files that are, with a list or a glob."
    if 0 < len(others) < len(files):
        raise BadFile(f"{others[0].name} {advice}")
    if 0 < len(texts) < len(files):
        warnings.warn(f"{texts[0].name} is read as lines of text, but {advice}", stacklevel=1)


def _local_files(path: Path) -> dict[PurePosixPath, str] | None:
    """Each file by its name below the folder, or None if this is a file itself."""
    if path.is_file():
        return None
    if path.is_dir():
        folder, matches = path, [path]
    elif path.exists():
        raise BadFile(f"{path} is not a regular file. Save what it gives to one, since data is read more than once.")
    else:
        folder = next(parent for parent in path.parents if parent.is_dir())  # whose own name may hold brackets
        matches = [folder / name for name in glob.glob(str(path.relative_to(folder)), root_dir=folder, recursive=True)]
    visited: set[Path] = set()
    files = [file for match in sorted(matches) for file in _walk(match, visited)]
    return {PurePosixPath(file.relative_to(folder).as_posix()): str(file) for file in files}


def _walk(path: Path, visited: set[Path]) -> Iterator[Path]:
    """Links are followed, since a download from the Hugging Face hub consists of them."""
    if not path.is_dir():
        yield path
    elif path.resolve() not in visited:
        visited.add(path.resolve())
        names = _saved_shards(path) or [name for name in os.listdir(path) if not _NOT_DATA.fullmatch(name)]
        for name in sorted(names):
            yield from _walk(path / name, visited)


def _saved_shards(folder: Path) -> list[str]:
    """The files that ``save_to_disk`` lists. Later calls of ``map`` leave other Arrow files beside them."""
    if not ((folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()):
        return []
    return [shard["filename"] for shard in json.loads((folder / "state.json").read_bytes()).get("_data_files", ())]


def _remote_files(given: File) -> dict[PurePosixPath, str] | None:
    system, path = given.on_file_system()
    if system.isfile(path):
        return None
    paths = system.find(path) or [file for match in system.glob(path) for file in system.find(match)]
    folder = re.split(r"[^/]*[*?\[]", path)[0]
    _, link, container = given.location.partition("::")  # as in zip://*.jsonl::data.zip
    return {
        PurePosixPath(file.removeprefix(folder).lstrip("/")): system.unstrip_protocol(file) + link + container
        for file in paths
    }


def _check_splits(given: File, names: list[PurePosixPath], is_glob: bool) -> None:
    first_of_split: dict[str | None, PurePosixPath] = {}
    for name in names:
        words = re.findall("[a-z]+", str(name).lower())
        # The last, since train/ may hold a validation file.
        first_of_split.setdefault(next((_SPLIT_OF_WORD[w] for w in words[::-1] if w in _SPLIT_OF_WORD), None), name)
    if len(first_of_split) < 2 or not first_of_split.keys() & {"validation", "test"}:
        return
    message = (
        f"{given.name} seems to hold several splits ({', '.join(map(str, first_of_split.values()))}). "
        "Give each split's files on their own, with a list or a glob."
    )
    if is_glob or len(first_of_split.keys() - {None}) < 2:  # the user chose them, or one name may be chance
        warnings.warn(f"{message} They are all read together.", stacklevel=1)
    else:
        raise BadFile(message)
