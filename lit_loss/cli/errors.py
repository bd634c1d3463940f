"""Which errors end in one line, and adding the path that a library's error leaves out."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lit_loss.data import TextDataModule
from lit_loss.data.cache import default_cache_dir
from lit_loss.data.files.limits import one_line

_ABOUT_INPUT = ("lit_loss.cli.", "lit_loss.data.", "lit_loss.models.optimization.", "lit_loss.loops.validation")
_OF_A_FAILED_WRITE = re.compile("os error|PytorchStreamWriter|inline_container")  # safetensors and torch.save


def is_about_input(error: Exception) -> bool:
    """Then its one line says all, whereas a fault in the user's own code needs its traceback."""
    module = _raised_in(error)
    return module.startswith(_ABOUT_INPUT) or module == "lit_loss.window.ranks"  # or relayed


def first_failure(error: BaseException) -> BaseException:
    """torch wraps the errors of reading or writing shards, by rank, in a class that is no ``Exception``."""
    failures = getattr(error, "failures", None)
    return next(iter(failures.values()))[0] if failures else error


@contextmanager
def saving(path: Any) -> Iterator[None]:
    """A failed write inside names ``path``."""
    try:
        yield
    except BaseException as error:
        cause = first_failure(error)
        if not (getattr(cause, "errno", None) or _OF_A_FAILED_WRITE.search(str(cause))):
            raise
        raise _not_saved(path, cause) from error


@contextmanager
def caching(data: Any) -> Iterator[None]:
    """A failed write to the token cache of ``data`` names its folder."""
    try:
        yield
    except OSError as error:
        is_of_cache = error.errno and _raised_in(error).startswith("lit_loss.data.cache.")
        if not (is_of_cache and isinstance(data, TextDataModule)):
            raise
        raise _not_saved(f"The token cache in {data.cache_dir or default_cache_dir()}", error) from error


def _not_saved(what: Any, cause: BaseException) -> OSError:
    return OSError(f"{what} cannot be saved: {one_line(cause)}. Check that the disk has room and can be written to.")


def _raised_in(error: BaseException) -> str:
    """The module of the innermost frame."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_globals["__name__"]
