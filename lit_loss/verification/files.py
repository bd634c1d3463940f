"""Keeping a module's hooks from saving a trial's results over the user's own."""

import builtins
import io
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lit_loss.window.patches import Patches


class FileGuard:
    """Until ``patches`` are undone, what would change an older file goes to ``folder`` instead.

    New files are written where they are asked for, since compilers' caches are among them. New weights are removed.
    """

    def __init__(self, folder: str, patches: Patches) -> None:
        self._folder, self._patches, self._started_ns = folder, patches, time.time_ns()
        for owner in (builtins, io):
            patches.wrap(owner, "open", self._open)
        for name in ("replace", "rename"):
            patches.wrap(os, name, self._move)
        for name in ("remove", "unlink"):
            patches.wrap(os, name, self._remove)
        patches.wrap(shutil, "rmtree", self._remove_tree)
        patches.wrap(torch, "save", partial(self._save, "f"))
        if hasattr(safetensors := sys.modules.get("safetensors.torch"), "serialize_file"):
            patches.wrap(safetensors, "serialize_file", partial(self._save, "filename"))

    def _open(self, original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        return original(self._diverted(file) if set(mode) & set("wa+") else file, mode, *args, **kwargs)

    def _move(self, original: Callable[..., None], src: Any, dst: Any, **kwargs: Any) -> None:
        if self._is_older(dst):
            os.remove(src)
        elif not self._is_older(src):
            original(src, dst, **kwargs)

    def _remove(self, original: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
        if not self._is_older(path):
            original(path, *args, **kwargs)

    def _remove_tree(self, original: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
        if not any(map(self._is_older, Path(path).rglob("*"))):
            original(path, *args, **kwargs)

    def _save(self, keyword: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        path = kwargs[keyword] if keyword in kwargs else args[1]
        if self._is_older(path):
            return None
        if isinstance(path, str | os.PathLike):
            self._patches.callback(Path(path).absolute().unlink, missing_ok=True)
        return original(*args, **kwargs)

    def _diverted(self, path: Any) -> Any:
        if not self._is_older(path):
            return path
        handle, scratch = tempfile.mkstemp(dir=self._folder)
        os.close(handle)
        return scratch

    def _is_older(self, path: Any) -> bool:
        with suppress(OSError, ValueError):
            if isinstance(path, str | os.PathLike) and os.path.isfile(path):
                return os.stat(path).st_ctime_ns < self._started_ns
        return False
