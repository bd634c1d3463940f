"""Which errors end in one line, and adding the path that a library's error leaves out."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lit_loss.data import TextDataModule
from lit_loss.data.cache import default_cache_dir
from lit_loss.data.files.limits import one_line

_ABOUT_INPUT = (
    "lit_loss.cli.",
    "lit_loss.data.",
    "lit_loss.models.optimization.",
    "lit_loss.loops.nodes.",
    "lit_loss.loops.validation",
    "lit_loss.loops.joint.separate_states",  # a checkpoint of other optimizers
    "lit_loss.mixins.token_batch.mapping_of",  # pairs for a loss of tokens
    "lit_loss.mixins.preference.mixin._sides_of",  # and the reverse
)
_CHECKING_HOOKS = ("__init__", "setup", "on_load_checkpoint")
_RELAY = "lit_loss.window.ranks."  # which raises another rank's error
_OF_A_FAILED_WRITE = re.compile("os error|PytorchStreamWriter|inline_container")  # safetensors and torch.save


def is_about_input(error: Exception) -> bool:
    """Then its one line says all, whereas a fault in the user's own code needs its traceback."""
    return _raised_in(error).startswith((*_ABOUT_INPUT, _RELAY)) or _is_of_model_settings(error)


@contextmanager
def unwrapping() -> Iterator[None]:
    """Raise a constructor's own error. jsonargparse buries it under a list of types and a dump of all arguments."""
    try:
        yield
    except ValueError as error:
        cause: BaseException = error
        while cause.__cause__ is not None and _raised_in(cause).startswith("jsonargparse."):
            cause = cause.__cause__
        raise cause from cause.__cause__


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


def _is_of_model_settings(error: BaseException) -> bool:
    """A shipped model checks its settings in these hooks, and so do transformers and PEFT when it calls them there."""
    return any(
        frame.f_globals["__name__"].startswith("lit_loss.models.") and frame.f_code.co_name in _CHECKING_HOOKS
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )


def _raised_in(error: BaseException) -> str:
    """The innermost frame, as ``module.function``."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return f"{frame.f_globals['__name__']}.{frame.f_code.co_name}"
