"""Checking that another package's private API is as we expect. ``loops/wrapped.py`` describes the entries."""

import inspect
from collections.abc import Iterable
from functools import reduce
from types import ModuleType
from typing import Any

from lit_loss.patches import label, require, unexpected


def locate(root: Any, entry: str) -> tuple[Any, str]:
    """The object that has an entry's last attribute, and that attribute's name."""
    *parents, name = entry.partition("(")[0].split(".")
    return reduce(require, parents, root), name


def expect(root: Any, entries: Iterable[str]) -> None:
    """Raise unless ``root`` has all these entries."""
    for entry in entries:
        owner, name = locate(root, entry)
        require(owner, name)
        if entry.endswith(")"):
            _check_parameters(owner, name, entry.partition("(")[2].removesuffix(")"))


def _check_parameters(owner: Any, name: str, expected: str) -> None:
    # The class's method, since a tool may have wrapped the instance's as we do. A proxy's class has none.
    holder = owner if isinstance(owner, type | ModuleType) or not hasattr(type(owner), name) else type(owner)
    parameters = list(inspect.signature(require(holder, name)).parameters.values())
    if isinstance(holder, type) and parameters and parameters[0].kind != inspect.Parameter.VAR_POSITIONAL:
        parameters = parameters[1:]
    passes_all_on = [p.kind for p in parameters] == [inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD]
    if (found := ", ".join(p.name for p in parameters)) != expected and not passes_all_on:
        raise unexpected(f"`{label(owner, name)}` takes ({found}) instead of ({expected})")
