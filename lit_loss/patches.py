"""Reversible changes to single objects. No class and no module of Lightning is ever changed."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import ModuleType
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

    def __init__(self) -> None:
        super().__init__()
        self._called: set[tuple[int, str]] = set()

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute that the owner or its class already has."""
        require(owner, name)
        attributes = vars(owner)
        if name in attributes:
            self.callback(attributes.__setitem__, name, attributes[name])
        else:
            self.callback(attributes.pop, name, None)
        attributes[name] = value

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Send calls of a method to ``wrapper``, with the original method as its first argument."""
        wrapped = _Wrapped(wrapper, require(owner, name))
        wrapped.place = owner, name
        self.set(owner, name, wrapped)

    def watch(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """:meth:`wrap` a method that :meth:`require_call` will ask about."""

        def noting(*args: Any, **kwargs: Any) -> Any:
            self._called.add((id(owner), name))
            return wrapper(*args, **kwargs)

        self.wrap(owner, name, noting)

    def require_call(self, owner: Any, name: str) -> None:
        """Raise unless a watched method has been called by now."""
        if (id(owner), name) not in self._called:
            raise not_called(owner, name)


def unexpected(finding: str) -> RuntimeError:
    return RuntimeError(
        f"{finding}, so lit_loss stops rather than train wrongly. Install the versions of Lightning, torch and "
        "DeepSpeed that it declares, and remove whatever replaces their internals."
    )


def not_called(owner: Any, name: str) -> RuntimeError:
    """For a method that lit_loss has replaced, and that exists but was passed over."""
    return unexpected(f"`{label(owner, name)}` was not called where it should have been")


def require(owner: Any, name: str) -> Any:
    """``getattr``, with an error that says what to do."""
    try:
        return getattr(owner, name)
    except AttributeError as error:
        raise unexpected(f"`{label(owner, name)}` is missing") from error


def label(owner: Any, name: str) -> str:
    return f"{(owner if isinstance(owner, type | ModuleType) else type(owner)).__name__}.{name}"
