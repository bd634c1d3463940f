"""Reversible changes to single objects. No class and no module of Lightning is ever changed."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any


class _Wrapped(partial):
    place: tuple[Any, str]
    was_called = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.was_called = True
        return self.func(*self.args, *args, **self.keywords | kwargs)  # a compiled step cannot trace `super()` here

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
        self._wrapped: dict[tuple[int, str], _Wrapped] = {}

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
        """Send calls of a method or reads of a property to ``wrapper``, with the original as its first argument."""
        if isinstance(stock := getattr(type(owner), name, None), property):
            self._wrap_property(owner, name, partial(wrapper, partial(stock.__get__, owner)))
            return
        wrapped = self._wrapped[id(owner), name] = _Wrapped(wrapper, require(owner, name))
        wrapped.place = owner, name
        self.set(owner, name, wrapped)

    def _wrap_property(self, owner: Any, name: str, read: Callable[[], Any]) -> None:
        """An instance's attribute cannot hide a property, so the instance gets a subclass of its own."""
        stock = type(owner)
        members = {name: property(lambda _: read()), "__module__": stock.__module__}
        members["__reduce_ex__"] = lambda instance, _: (object.__new__, (stock,), vars(instance))
        owner.__class__ = type(stock.__name__, (stock,), members)
        self.callback(setattr, owner, "__class__", stock)

    def require_call(self, owner: Any, name: str) -> None:
        """Raise unless a wrapped method has been called by now."""
        if not self._wrapped[id(owner), name].was_called:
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
