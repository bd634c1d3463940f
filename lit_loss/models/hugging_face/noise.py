"""Switching off a model's dropout and other noise, whose random draws depend on how a batch is split."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_NOISE = re.compile("dropout|pdrop$|layerdrop$|jitter_noise$")

Silenced = dict[str, float]  # the settings that were switched off, with the values that they had


def silence(config: Any) -> Silenced:
    """Set the config's noise to 0, before a model is built from it."""
    settings = {name: value for name, value in vars(config).items() if _NOISE.search(name) and isinstance(value, float)}
    if config.model_type == "phimoe":  # whose router also takes this as a threshold, in evaluation too
        settings.pop("router_jitter_noise", None)
    config.update(dict.fromkeys(settings, 0.0))
    return settings


@contextmanager
def restored(config: Any, silenced: Silenced) -> Iterator[None]:
    """Inside, the config has the noise that it came with."""
    config.update(silenced)
    try:
        yield
    finally:
        config.update(dict.fromkeys(silenced, 0.0))
