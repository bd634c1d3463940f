"""Lightning ships twice, as ``lightning.pytorch`` and ``pytorch_lightning``, and the two share no class."""

from importlib import import_module
from typing import Any


def package_of(instance: Any) -> Any:
    """The package that a module, Trainer or strategy was built on."""
    is_standalone = any(base.__module__.startswith("pytorch_lightning.") for base in type(instance).__mro__)
    return import_module("pytorch_lightning" if is_standalone else "lightning.pytorch")
