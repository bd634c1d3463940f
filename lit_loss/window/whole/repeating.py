"""Running a forward pass twice so that it counts once: with the same random draws, and one set of side effects."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from lit_loss.patches import Patches, require
from lit_loss.window.fillers import MetricStates


class RandomState:
    """The global generators of torch, NumPy and Python as they are now. Models and augmentations draw from all."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._of_host = torch.get_rng_state(), np.random.get_state(), random.getstate()
        has_generator = device.type not in ("cpu", "meta")
        self._of_device = torch.get_device_module(device).get_rng_state(device) if has_generator else None

    def restore(self) -> None:
        of_torch, of_numpy, of_python = self._of_host
        torch.set_rng_state(of_torch)
        np.random.set_state(of_numpy)
        random.setstate(of_python)
        if self._of_device is not None:
            torch.get_device_module(self._device).set_rng_state(self._of_device, self._device)

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """Draw the same numbers again, and then go on from where the generators were."""
        current = RandomState(self._device)
        self.restore()
        try:
            yield
        finally:
            current.restore()


@contextmanager
def without_side_effects(module: nn.Module) -> Iterator[None]:
    """Afterwards the module's buffers and torchmetrics are as they were, and it has logged nothing."""
    # A buffer that is not saved in checkpoints is a cache, such as a table of positions, and may stay as it is.
    saved = [
        (owner, name, buffer.clone())
        for owner in module.modules()
        for name, buffer in owner.named_buffers(recurse=False)
        if name not in require(owner, "_non_persistent_buffers_set") and not nn.parameter.is_lazy(buffer)
    ]
    metrics = MetricStates(module)
    with Patches() as patches:
        if hasattr(module, "log"):
            patches.set(module, "log", lambda *args, **kwargs: None)
        yield
    metrics.restore()
    for owner, name, before in saved:
        buffer = getattr(owner, name)
        # One that was expanded, and so has a stride of 0, cannot have been changed in place.
        if buffer is not None and buffer.shape == before.shape and (buffer.is_sparse or all(buffer.stride())):
            buffer.copy_(before)
