"""The versions whose private API lit_loss is tested against. ``pyproject.toml`` declares the same ranges."""

import re
from typing import Any

# For each distribution: the oldest version that is admitted, and the first that is not.
RANGES = {"lightning": ("2.6.6", "2.7"), "deepspeed": ("0.20.3", "0.21"), "torch": ("2.13", None)}


def requirement(name: str) -> str:
    """The range as pip takes it."""
    oldest, too_new = _range_of(name)
    return f"{name}>={oldest}" + (f",<{too_new}" if too_new else "")


def check_version(package: Any) -> None:
    """pip only warns when a later install leaves the range, and it never looks at ``pytorch-lightning``'s."""
    name = package.__name__.split(".")[0].replace("_", "-")
    oldest, too_new = _range_of(name)
    found = _release(package.__version__)
    if found < _release(oldest) or (too_new is not None and found >= _release(too_new)):
        raise RuntimeError(
            f"lit_loss relies on the internals of {name}, and cannot be sure to train exactly with the installed "
            f'version, {package.__version__}. Run pip install "{requirement(name)}".'
        )


def _range_of(name: str) -> tuple[str, str | None]:
    return RANGES[name.removeprefix("pytorch-")]


def _release(version: str) -> tuple[int, ...]:
    """Three numbers. A pre-release or a local build counts as its release."""
    numbers = re.findall(r"\d+", re.split(r"[^\d.]", version)[0])
    return (*map(int, numbers), 0, 0)[:3]
