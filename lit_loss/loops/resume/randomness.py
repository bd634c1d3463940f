"""The random state that dropout and shuffling draw from."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch


def random_state(device: torch.device, loaders: Sequence[Any] = ()) -> dict[str, Any]:
    """Torch's generators on the host and the device, and those that the loaders and their samplers hold."""
    state = {"cpu": torch.get_rng_state(), "loaders": [generator.get_state() for generator in _generators(loaders)]}
    return state | ({"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {})


def set_random_state(state: dict[str, Any], device: torch.device, loaders: Sequence[Any] = ()) -> None:
    torch.set_rng_state(state["cpu"].cpu())
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"].cpu(), device)
    set_generators(state, loaders)


def set_generators(state: dict[str, Any], loaders: Sequence[Any]) -> None:
    """Restore only the generators that the loaders and their samplers hold."""
    for generator, saved in zip(_generators(loaders), state["loaders"], strict=False):
        generator.set_state(saved.cpu())


def _generators(holders: Sequence[Any]) -> Iterator[torch.Generator]:
    for holder in holders:
        attributes = getattr(holder, "__dict__", {})
        if isinstance(attributes.get("generator"), torch.Generator):
            yield attributes["generator"]
        parts = [attributes[name] for name in ("batch_sampler", "sampler", "source") if name in attributes]
        yield from _generators([part for part in parts if part is not holder])  # a loader may be its own sampler
