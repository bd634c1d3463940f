"""Running a network on made-up tokens, and telling a real difference between two passes from rounding."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import cast

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lit_loss.loops.attach import trainer_of
from lit_loss.loops.compat.packages import is_lightning_module
from lit_loss.network.inference import evaluating
from lit_loss.patches import Patches
from lit_loss.window.fillers import MetricStates

_FLOAT32_TOLERANCE = 1e-4
_TF32_TOLERANCE = 3e-3
OTHER_KERNELS = 4  # how much more rounding is allowed for, where it builds up through every layer
_MASKED_LOGIT = -1e4  # some models rule tokens out with a logit far below this


@contextmanager
def probing(module: nn.Module) -> Iterator[None]:
    """Passes that leave no trace. Compiling their shapes would use up the recompilations that torch allows a layer."""
    with evaluating(module), torch.random.fork_rng(devices=[]), torch.compiler.set_stance("force_eager"):
        yield


@contextmanager
def leaving_no_trace(module: LightningModule) -> Iterator[None]:
    """As :func:`probing`, for passes through a user's code, which may count, log or draw whatever its mode.

    The module is told that it is on a filler. Its metrics and saved buffers are put back, and what it logs is dropped.
    """
    buffers = [
        (child, name, buffer, buffer.clone())
        for child in module.modules()
        for name, buffer in child.named_buffers(recurse=False)
        if name not in child._non_persistent_buffers_set  # those are caches, which other attributes keep track of
    ]
    with Patches() as patches, probing(module), same_randomness(module):
        patches.callback(MetricStates(module).restore)
        patches.set(module, "_on_filler", True)
        patches.set(module, "log", lambda *args, **kwargs: None)
        # In evaluation, `nn.TransformerEncoder` would take a path of its own that training never sees.
        patches.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        for saved in buffers:
            patches.callback(_put_back, *saved)
        yield


def _put_back(owner: nn.Module, name: str, buffer: Tensor, values: Tensor) -> None:
    if getattr(getattr(owner, name, None), "shape", None) == values.shape:  # or else it is a cache that has grown
        setattr(owner, name, buffer)
        if not torch.equal(buffer, values):  # a needless write would spoil a graph that holds the buffer
            with torch.no_grad():
                buffer.copy_(values)


@contextmanager
def same_randomness(module: LightningModule) -> Iterator[None]:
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


def tolerance_of(module: nn.Module, outputs: Tensor) -> float:
    """The relative difference that rounding may make in a module's outputs, which are often cast up at the end."""
    dtypes = {outputs.dtype, *(p.dtype for p in module.parameters() if p.is_floating_point())}
    if torch.is_autocast_enabled(outputs.device.type):
        dtypes.add(torch.get_autocast_dtype(outputs.device.type))
    is_attachable = any(map(is_lightning_module, type(module).__mro__))  # a frozen reference need not be
    trainer = trainer_of(cast(LightningModule, module)) if is_attachable else None
    if trainer is not None and "16" in trainer.precision:  # an engine may cast by itself
        dtypes.add(torch.bfloat16 if "bf16" in trainer.precision else torch.float16)
    rounding = max(torch.finfo(dtype).eps for dtype in dtypes)
    return max(4 * rounding, _TF32_TOLERANCE if outputs.is_cuda else _FLOAT32_TOLERANCE)


def token_errors(found: Tensor, expected: Tensor) -> Tensor:
    """``[tokens]``: the relative difference of each token's ``[tokens, width]`` outputs."""
    found, expected = (part.float().masked_fill(part < _MASKED_LOGIT, 0) for part in (found, expected))
    return (found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-12)


def is_coarse(tolerance: float) -> bool:
    """Whether rounding may send a token to another expert, so that one token's difference proves nothing."""
    return tolerance > _FLOAT32_TOLERANCE


def differ(module: nn.Module, found: Tensor, expected: Tensor, *, is_same_shape: bool = True) -> bool:
    """Whether ``[tokens, width]`` outputs differ by more than rounding. Batches of two shapes use other kernels."""
    errors, tolerance = token_errors(found, expected), tolerance_of(module, found)
    if is_coarse(tolerance):
        return bool(errors.median() > tolerance * (1 if is_same_shape else OTHER_KERNELS))
    return bool(errors.mean() > tolerance)
