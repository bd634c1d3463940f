"""Undoing what passes through a user's code have changed. It may count, cache, log or draw whatever its mode."""

import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from operator import is_
from typing import Any, TypeGuard

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lit_loss.loops.attach import trainer_of
from lit_loss.network.probing import probing
from lit_loss.patches import Patches
from lit_loss.window.fillers import MetricStates

_CONTAINERS = (list, deque, set, dict, OrderedDict, defaultdict, Counter)
_LARGEST_COPY = 2**20  # items. What is larger is data or quantized weights, and a copy of those might not fit.


@contextmanager
def leaving_no_trace(module: LightningModule) -> Iterator[None]:
    """As :func:`probing`, and the module is told that it is on a filler. What it logs is dropped."""
    with same_state(module), Patches() as patches, probing(module):
        patches.set(module, "_on_filler", True)
        patches.set(module, "log", lambda *args, **kwargs: None)
        # In evaluation, `nn.TransformerEncoder` would take a path of its own that training never sees.
        patches.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        yield


@contextmanager
def same_state(module: LightningModule) -> Iterator[None]:
    """Put back the random generators, and the attributes and buffers of the module and of all its parts."""
    metrics, attributes = MetricStates(module), _Attributes(module)
    try:
        with _same_randomness(module):
            yield
    finally:
        attributes.restore()
        metrics.restore()


class _Attributes:
    """Which value each attribute has, and what those that are containers or small tensors hold."""

    def __init__(self, module: nn.Module) -> None:
        parts = [part for part in module.modules() if not isinstance(part, torch.jit.ScriptModule)]
        self._flags = [(vars(part), name, v) for part in parts for name, v in vars(part).items() if type(v) is bool]
        # An engine swaps the parameters as it gathers them.
        held = [value for part in parts for name, value in vars(part).items() if name != "_parameters"]
        containers = [*map(vars, parts), *(v for v in held if type(v) in _CONTAINERS and len(v) <= _LARGEST_COPY)]
        self._containers = [(container, container.copy()) for container in containers]
        self._tensors = [(tensor, tensor.clone()) for tensor in filter(_is_state, (*held, *module.buffers()))]
        self._buffers = [(part, *entry) for part in module.modules() for entry in part.named_buffers(recurse=False)]

    def restore(self) -> None:
        for tensor, values in self._tensors:
            # A needless write would spoil a graph that holds the tensor. NaN differs even from itself.
            if tensor.shape == values.shape and ((tensor != values) & (values == values)).any():
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    tensor.copy_(values)
        for part, name, buffer in self._buffers:
            now, is_saved = getattr(part, name, None), name not in part._non_persistent_buffers_set
            if is_saved and _is_placed_like(now, buffer) and now.shape == buffer.shape:  # or else a cache has grown
                setattr(part, name, buffer)
        if not self._has_set_itself_up():
            for container, before in self._containers:
                _refill(container, before)

    def _has_set_itself_up(self) -> bool:
        """A flag such as ``merged``, or a moved buffer, may go with a change to the weights, which is not undone."""
        has_moved = not all(_is_placed_like(getattr(part, name, None), before) for part, name, before in self._buffers)
        return has_moved or any(attributes.get(name) is not flag for attributes, name, flag in self._flags)


def _is_placed_like(value: Any, tensor: Tensor) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and (value.device, value.dtype) == (tensor.device, tensor.dtype)


def _is_state(value: Any) -> bool:
    if type(value) is not Tensor or value.layout != torch.strided or value.is_nested or value.is_quantized:
        return False
    return value.numel() <= _LARGEST_COPY and not (value.is_meta or value.requires_grad)


def _refill(container: Any, before: Any) -> None:
    if isinstance(container, dict):  # never emptied, since another thread may be reading the module's attributes
        for key in container.keys() - before.keys():
            del container[key]
        for key, value in before.items():
            container[key] = value
    elif len(container) != len(before) or not all(map(is_, container, before)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(before)


@contextmanager
def _same_randomness(module: LightningModule) -> Iterator[None]:
    """Put back the global random generators, and those that are attributes of the module's parts or its DataModule."""
    device, data = module.device, getattr(trainer_of(module), "datamodule", None)
    attributes = [value for owner in (*module.modules(), data) for value in getattr(owner, "__dict__", {}).values()]
    with ExitStack() as stack:
        devices = [] if device.type == "cpu" else [device]
        stack.enter_context(torch.random.fork_rng(devices, device_type=device.type))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for value in attributes:
            if isinstance(value, torch.Generator | np.random.RandomState):
                stack.callback(value.set_state, value.get_state())  # type: ignore[arg-type]
            elif isinstance(value, np.random.Generator):
                stack.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
            elif type(value) is random.Random:
                stack.callback(value.setstate, value.getstate())
        yield
