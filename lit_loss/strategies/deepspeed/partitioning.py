"""Preparing a module for ZeRO-3, whose engine would first move all of it to the device."""

from typing import Any

import torch
from torch import nn

from lit_loss.patches import require
from lit_loss.strategies.weights.unread import Unread, values_for


def gather_trained_tokens_together(module: nn.Module) -> None:
    """PEFT's layer for trained tokens uses its children's weights without calling them, which is when ZeRO gathers."""
    from deepspeed.runtime.zero import register_external_parameter

    for layer in module.modules():
        if "trainable_tokens_delta" in dict(layer.named_children()):
            for parameter in layer.parameters():
                register_external_parameter(layer, parameter)


def partition_unread(module: nn.Module, config: Any, remote_device: str | None) -> None:
    """If the module has unread parameters, partition all, in the dtypes that the engine would give them."""
    sizes = [p.numel() * max(p.element_size(), 4) for p in module.parameters() if isinstance(p, Unread)]
    if not sizes:
        return
    from deepspeed import zero
    from deepspeed.runtime.keep_in_fp32 import keep_in_fp32_pattern

    # With a module, it converts at once and patches no constructor. This one has nothing to convert.
    init = zero.Init(nn.Module(), config_dict_or_path=config, remote_device=remote_device)
    is_half = init.dtype != torch.float32
    can_mix_dtypes = init.remote_device == init.local_device
    kept = keep_in_fp32_pattern(module, init.keep_in_fp32_modules, init.dtype) if can_mix_dtypes else None
    # One buffer for all, since whole tensors that are freed between the partitions would leave holes in the heap.
    whole = torch.empty(max(sizes), dtype=torch.uint8, device=init.local_device)
    for name, parameter in module.named_parameters():
        if hasattr(parameter, "ds_id"):
            continue
        dtype = parameter.dtype
        if is_half and parameter.is_floating_point():
            dtype = torch.float32 if kept is not None and kept.search(name) else init.dtype
        if isinstance(parameter, Unread):
            room = whole[: parameter.numel() * dtype.itemsize].view(dtype).view(parameter.shape)
            parameter.become(room.copy_(values_for(parameter, dtype)))
        parameter.data = parameter.data.to(init.local_device, dtype)
        require(init, "_convert_to_zero_parameters")([parameter])
    for owner in module.modules():  # the engine moves nothing of a module that comes partitioned
        for name, buffer in owner.named_buffers(recurse=False):
            setattr(owner, name, buffer.to(init.local_device))
