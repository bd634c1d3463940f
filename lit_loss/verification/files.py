"""Keeping a module's hooks from saving a trial's results over the user's own."""

import builtins
import io
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lit_loss.patches import Patches


class FileGuard:
    """Until ``patches`` are undone, what would change one of the user's files goes to ``folder``, or is not done.

    New files are written where they are asked for, since compilers' caches are among them. New weights are removed.
    """

    def __init__(self, folder: str, patches: Patches) -> None:
        self._folder, self._started_ns, self._project = Path(folder).resolve(), time.time_ns(), Path.cwd()
        self._is_users: dict[Path, bool] = {}  # as first judged, since a trial's own doing changes a file's times
        self._spared: set[Path] = set()  # which the hooks take to be gone
        self._weights: set[Path] = set()
        patches.callback(self._remove_weights)
        wrappers: dict[tuple[Any, str], Callable[..., Any]] = {
            **dict.fromkeys([(builtins, "open"), (io, "open")], self._open),
            **dict.fromkeys([(os, "replace"), (os, "rename")], self._move),
            **dict.fromkeys([(os, "remove"), (os, "unlink"), (shutil, "rmtree")], self._remove),
            **dict.fromkeys([(os, "chmod"), (os, "utime")], self._touch),
            (os, "mkdir"): partial(self._create, 0, "path"),
            (os, "symlink"): partial(self._create, 1, "dst"),
            (torch, "save"): partial(self._save, "f"),
        }
        if hasattr(safetensors := sys.modules.get("safetensors.torch"), "serialize_file"):
            wrappers[safetensors, "serialize_file"] = partial(self._save, "filename")
        for (owner, name), wrapper in wrappers.items():
            patches.wrap(owner, name, wrapper)

    def _remove_weights(self) -> None:
        for path in self._weights:
            path.unlink(missing_ok=True)

    def _open(self, original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if set(mode) & set("wa+") and self._protects(file) and os.path.isfile(file):
            handle, scratch = tempfile.mkstemp(dir=self._folder)
            os.close(handle)
            file = shutil.copyfile(file, scratch) if "+" in mode and "w" not in mode else scratch
        return original(file, mode, *args, **kwargs)

    def _move(self, original: Callable[..., None], src: Any, dst: Any, **kwargs: Any) -> None:
        if self._protects(src):
            self._spared.add(_resolved(src))
        elif self._protects(dst):
            (shutil.rmtree if os.path.isdir(src) and not os.path.islink(src) else os.remove)(src)
        else:
            original(src, dst, **kwargs)
            if _resolved(src) in self._weights:
                self._weights.add(_resolved(dst))

    def _remove(self, original: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("dir_fd") is None and self._protects(path):
            self._spared.add(_resolved(path))
        else:
            original(path, *args, **kwargs)

    def _touch(self, original: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
        if not self._protects(path):
            original(path, *args, **kwargs)

    def _create(self, place: int, keyword: str, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if _resolved(kwargs[keyword] if keyword in kwargs else args[place]) not in self._spared:
            original(*args, **kwargs)

    def _save(self, keyword: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        path = kwargs[keyword] if keyword in kwargs else args[1]
        if self._protects(path, wherever=True):
            return None
        if isinstance(path, str | os.PathLike):
            self._weights.add(_resolved(path))
        return original(*args, **kwargs)

    def _protects(self, given: Any, *, wherever: bool = False) -> bool:
        """A file that changed since the trial began, and not by it, is a running job's or a compiler's."""
        if not isinstance(given, str | os.PathLike) or (path := _resolved(given)).is_relative_to(self._folder):
            return False
        if path.is_dir() and not path.is_symlink():
            return any(self._protects(inner) for inner in path.iterdir())
        if path not in self._is_users:
            status = path.lstat() if path.is_file() or path.is_symlink() else None
            is_old = status is not None and status.st_mtime_ns < self._started_ns
            is_of_a_job = status is not None and status.st_size > 0 and (wherever or path.is_relative_to(self._project))
            self._is_users[path] = is_old or is_of_a_job
        return self._is_users[path]


def _resolved(path: Any) -> Path:
    """A link itself, not what it points to."""
    absolute = Path(os.fsdecode(path)).absolute()
    return absolute.parent.resolve() / absolute.name
