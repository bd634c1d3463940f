"""The packages of the ``[hf]`` extra, imported only where they are used."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any


def import_extra(package: str) -> Any:
    """A package that only pretrained models and tokenizers need."""
    if find_spec(package) is None:
        raise ModuleNotFoundError(
            f"This needs {package}, which is not installed. Install lit_loss with its [hf] extra, or run "
            f"pip install {package}."
        )
    return import_module(package)
