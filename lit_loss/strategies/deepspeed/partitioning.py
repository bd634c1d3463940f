"""Handing unread weights to ZeRO-3 one at a time. Its engine would first move the whole module to the device."""

from typing import Any

import torch
from torch import nn

from lit_loss.strategies.weights.unread import Unread


def partition_unread(module: nn.Module, config: Any, remote_device: str | None) -> None:
    """If the module has unread parameters, partition all, in the dtypes that the engine would give them."""
    if not any(isinstance(parameter, Unread) for parameter in module.parameters()):
        return
    from deepspeed import zero
    from deepspeed.runtime.keep_in_fp32 import keep_in_fp32_pattern

    # With a module, it converts at once and patches no constructor. This one has nothing to convert.
    init = zero.Init(nn.Module(), config_dict_or_path=config, remote_device=remote_device)
    is_half = init.dtype != torch.float32
    can_mix_dtypes = init.remote_device == init.local_device
    kept = keep_in_fp32_pattern(module, init.keep_in_fp32_modules, init.dtype) if can_mix_dtypes else None
    for name, parameter in module.named_parameters():
        if hasattr(parameter, "ds_id"):
            continue
        dtype = parameter.dtype
        if is_half and parameter.is_floating_point():
            dtype = torch.float32 if kept is not None and kept.search(name) else init.dtype
        if isinstance(parameter, Unread):
            parameter.become(parameter.read().contiguous())
        parameter.data = parameter.data.to(init.local_device, dtype)
        init._convert_to_zero_parameters([parameter])
    for owner in module.modules():  # the engine moves nothing of a module that comes partitioned
        for name, buffer in owner.named_buffers(recurse=False):
            setattr(owner, name, buffer.to(init.local_device))
