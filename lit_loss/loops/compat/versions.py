"""The versions whose private API lit_loss is tested against. ``pyproject.toml`` declares the same ranges."""

import re
from typing import Any

# For each distribution: the oldest version that is admitted, and the first that is not.
RANGES = {"lightning": ("2.6", "2.7"), "deepspeed": ("0.20.2", "0.21"), "torch": ("2.9", None)}
FSDP_RANGE = ("2.11", None)  # of torch: `strategies/fsdp/unused.py` is tested on the internals of no older one


def check_version(package: Any, admitted: tuple[str, str | None] | None = None, *, user: str = "lit_loss") -> None:
    """pip only warns when a later install leaves the range, and it never looks at ``pytorch-lightning``'s."""
    name = package.__name__.split(".")[0].replace("_", "-")
    oldest, too_new = admitted or RANGES[name.removeprefix("pytorch-")]
    found = _release(package.__version__)
    if found < _release(oldest) or (too_new is not None and found >= _release(too_new)):
        requirement = f"{name}>={oldest}" + (f",<{too_new}" if too_new else "")
        raise RuntimeError(
            f"{user} relies on the internals of {name}, and cannot be sure to train exactly with the installed "
            f'version, {package.__version__}. Run pip install "{requirement}".'
        )


def _release(version: str) -> tuple[int, ...]:
    """Three numbers. A pre-release or a local build counts as its release."""
    numbers = re.findall(r"\d+", re.split(r"[^\d.]", version)[0])
    return (*map(int, numbers), 0, 0)[:3]
