"""Telling a real difference between two forward passes from rounding."""

import torch
from torch import Tensor, nn

from lit_loss.loops.attach import trainer_of

_FLOAT32_TOLERANCE = 1e-4
_TF32_TOLERANCE = 3e-3
_MASKED_LOGIT = -1e4  # some models rule tokens out with a logit far below this


def tolerance_of(module: nn.Module, outputs: Tensor) -> float:
    """The relative difference that rounding may make in a module's outputs, which are often cast up at the end."""
    dtypes = {outputs.dtype, *(p.dtype for p in module.parameters() if p.is_floating_point())}
    if torch.is_autocast_enabled(outputs.device.type):
        dtypes.add(torch.get_autocast_dtype(outputs.device.type))
    if (trainer := trainer_of(module)) is not None and "16" in trainer.precision:  # an engine may cast by itself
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


def differ(module: nn.Module, found: Tensor, expected: Tensor) -> bool:
    """Whether ``[tokens, width]`` outputs differ by more than rounding."""
    errors, tolerance = token_errors(found, expected), tolerance_of(module, found)
    return bool((errors.median() if is_coarse(tolerance) else errors.mean()) > tolerance)
