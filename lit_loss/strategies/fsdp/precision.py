"""FSDP2's mixed-precision policy, from the Trainer's precision."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from lit_loss.strategies.weights.float32 import stays_in_float32

_GATHERED_IN = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


def shard(unit: nn.Module, mesh: DeviceMesh, precision: str) -> None:
    """``fully_shard``. Gradients are reduced in float32, and under a mixed precision weights are gathered in half."""
    if len(_trained_dtypes(unit)) > 1:  # FSDP wants one in each unit
        for owner in list(_owners(unit)):
            if owner is not unit and not any(owner.children()) and _trained_dtypes(owner) == {torch.float32}:
                shard(owner, mesh, precision)
    if len(_trained_dtypes(unit)) > 1:
        raise ValueError(
            f"FSDP2 needs one dtype for the trained weights of a layer, but {type(unit).__name__} has several. "
            'Load the model in float32, and set the Trainer\'s precision to "bf16-mixed".'
        )
    half = _GATHERED_IN.get(precision)
    if half is not None and any(_needs_full_precision(unit, half)):
        half = None  # autocast then casts what it can, as on one device
    reduce_dtype = None if torch.float64 in _trained_dtypes(unit) else torch.float32
    if half is not None and mesh.device_type == "cpu":
        for owner in _owners(unit):
            if isinstance(owner, nn.LayerNorm | nn.GroupNorm):
                owner.register_forward_pre_hook(_cast_to_weight)
    # Inputs stay as they are: they may be rotary angles or the weights of a loss.
    policy = MixedPrecisionPolicy(param_dtype=half, reduce_dtype=reduce_dtype, cast_forward_inputs=False)
    fully_shard(unit, mesh=mesh, mp_policy=policy)


def _owners(unit: nn.Module) -> Iterator[nn.Module]:
    """The modules whose parameters would belong to this unit."""
    yield unit
    for child in unit.children():
        if not isinstance(child, FSDPModule):
            yield from _owners(child)


def _trained_dtypes(unit: nn.Module) -> set[torch.dtype]:
    return {p.dtype for owner in _owners(unit) for p in owner.parameters(recurse=False) if p.requires_grad}


def _needs_full_precision(unit: nn.Module, half: torch.dtype) -> Iterator[bool]:
    """Matrices, biases and the scales of norms may be rounded. A learned log Z or a decay rate may not."""
    for owner in _owners(unit):
        has_statistics = getattr(owner, "running_mean", None) is not None  # which must match the weight's dtype
        is_norm = "Norm" in type(owner).__name__
        for name, parameter in owner.named_parameters(recurse=False):
            is_usual = parameter.ndim > 1 or is_norm or "bias" in name
            is_marked = stays_in_float32(owner, name, half)
            yield has_statistics or is_marked or not is_usual or parameter.dtype == torch.float64


def _cast_to_weight(norm: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """On a CPU, autocast passes these norms over, and their kernels refuse an input that is wider than the weight."""
    return inputs if norm.weight is None or not inputs else (inputs[0].to(norm.weight.dtype), *inputs[1:])
