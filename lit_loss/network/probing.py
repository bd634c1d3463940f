"""Running a network on made-up tokens, and telling a real difference between two passes from rounding."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import cast

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lit_loss.loops.attach import trainer_of
from lit_loss.loops.compat.packages import is_lightning_module

_FLOAT32_TOLERANCE = 1e-4
_TF32_TOLERANCE = 3e-3
OTHER_KERNELS = 4  # how much more rounding is allowed for, where it builds up through every layer
_MASKED_LOGIT = -1e4  # some models rule tokens out with a logit far below this


@contextmanager
def probing(module: nn.Module) -> Iterator[None]:
    """No gradients and no dropout, and no compiling, which would use up the recompilations that torch allows a layer.

    Only the flags are set. ``eval()`` may do more, as loralib's merges its adapters, and training would start so.
    """
    with ExitStack() as stack:
        stack.callback(torch.clear_autocast_cache)  # weights that were cast without gradients must not be reused
        for child in module.modules():
            stack.callback(setattr, child, "training", child.training)
            child.training = False
        with torch.no_grad(), torch.random.fork_rng(devices=[]), torch.compiler.set_stance("force_eager"):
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
