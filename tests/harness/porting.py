"""The harness's own classes as they would be had they been written with ``import pytorch_lightning as pl``."""

from functools import cache
from importlib import import_module
from types import CellType, FunctionType


@cache
def ported(kind):
    """The class with the same body, on the same bases in ``pytorch_lightning``. lit_loss's mixins stay as they are."""
    if kind.__module__.startswith("lightning.pytorch."):
        return getattr(import_module(kind.__module__.replace("lightning.pytorch", "pytorch_lightning")), kind.__name__)
    if not any(base.__module__.startswith("lightning.pytorch.") for base in kind.__mro__):
        return kind
    cell = CellType()
    body = {name: _in_class(cell, value) for name, value in vars(kind).items() if name != "_abc_impl"}
    cell.cell_contents = type(kind.__name__, tuple(map(ported, kind.__bases__)), body)
    return cell.cell_contents


def _in_class(cell, method):
    """``super()`` finds its class in a cell of the method."""
    if not isinstance(method, FunctionType) or "__class__" not in method.__code__.co_freevars:
        return method
    cells = zip(method.__code__.co_freevars, method.__closure__, strict=True)
    closure = tuple(cell if name == "__class__" else old for name, old in cells)
    copy = FunctionType(method.__code__, method.__globals__, None, method.__defaults__, closure)
    copy.__kwdefaults__ = method.__kwdefaults__
    return copy
