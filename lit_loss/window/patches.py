"""Reversible changes to single objects. No class and no module of Lightning is ever changed."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any


class _Wrapped(partial):
    place: tuple[Any, str]

    def __reduce__(self) -> Any:
        # A loader's worker may be sent the whole Trainer, through a DataModule's bound `collate_fn`. It gets it stock.
        return getattr, (*self.place, None)


class NoneWhenPickled:
    """For what a run hangs on the Trainer, and a copy of the Trainer has no use for."""

    def __reduce__(self) -> Any:
        return type(None), ()


class Patches(ExitStack):
    """Instance attributes that are set now and put back on ``close()``, or at the end of a ``with`` block."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute that the owner or its class already has."""
        _require(owner, name)
        attributes = vars(owner)
        if name in attributes:
            self.callback(attributes.__setitem__, name, attributes[name])
        else:
            self.callback(attributes.pop, name, None)
        attributes[name] = value

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Send calls of a method to ``wrapper``, with the original method as its first argument."""
        _require(owner, name)
        wrapped = _Wrapped(wrapper, getattr(owner, name))
        wrapped.place = owner, name
        self.set(owner, name, wrapped)


def _require(owner: Any, name: str) -> None:
    if not hasattr(owner, name):
        raise RuntimeError(
            f"lit_loss relies on `{type(owner).__name__}.{name}`, which the installed version does not have. "
            "Install the Lightning and DeepSpeed versions that lit_loss declares."
        )
