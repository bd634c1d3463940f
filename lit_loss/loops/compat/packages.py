"""Lightning ships twice, as ``lightning.pytorch`` and ``pytorch_lightning``, and the two share no class.

Their enums compare equal, and ``rank_zero_warn`` is one function. Any class must come from :func:`package_of`.
"""

from collections.abc import Iterable
from importlib import import_module
from typing import Any

UNIFIED, STANDALONE = "lightning.pytorch", "pytorch_lightning"


def package_of(instance: Any) -> Any:
    """The package that a module, Trainer or strategy was built on."""
    return import_module(STANDALONE if _base_from(STANDALONE, type(instance)) else UNIFIED)


def is_lightning_module(kind: type) -> bool:
    """Whether this is ``LightningModule`` itself, of either package."""
    return kind.__name__ == "LightningModule" and kind.__module__.startswith((f"{UNIFIED}.", f"{STANDALONE}."))


def refuse_other_package(trainer: Any, parts: Iterable[Any]) -> None:
    """Lightning would not recognize such a part: it takes a CombinedLoader for one loader, and does not shard it."""
    own = package_of(trainer).__name__
    other = UNIFIED if own == STANDALONE else STANDALONE
    for part in parts:
        if (base := _base_from(other, type(part))) is not None:
            is_shipped = type(part).__module__.startswith("lit_loss.")
            advice = f"It needs a Trainer from `{other}`." if is_shipped else "Import both from the same package."
            if is_shipped and base.__name__.endswith("Callback"):
                advice = f"Import it from `lit_loss{f'.{STANDALONE}' if own == STANDALONE else ''}`."
            raise TypeError(
                f"The Trainer is from `{own}`, but {type(part).__name__} is built on `{other}`'s {base.__name__}, "
                f"and the two packages do not recognize each other's classes. {advice}"
            )


def _base_from(package: str, kind: type) -> type | None:
    return next((base for base in kind.__mro__ if base.__module__.startswith(f"{package}.")), None)
