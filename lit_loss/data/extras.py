"""The packages of the extras, imported only where they are used."""

from importlib import import_module
from typing import Any


def import_extra(module: str, extra: str = "hf") -> Any:
    """A module that only pretrained models and tokenizers need (``hf``), or only some formats of files (``data``)."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):  # it is installed, but something that it needs is not
            raise
        package = module if module.startswith("backports.") else module.partition(".")[0]
        raise ModuleNotFoundError(
            f"This needs {package}, which is not installed. Install lit_loss with its [{extra}] extra, or run "
            f"pip install {package}."
        ) from None
