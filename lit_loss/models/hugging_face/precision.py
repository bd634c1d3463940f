"""Casting a model to half precision as if transformers had loaded it so, which leaves some of it in float32."""

import copy
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from lit_loss.strategies.weights.float32 import keep_in_float32, stays_in_float32

HALF = (torch.bfloat16, torch.float16)


def mark_float32(net: Any) -> None:
    """Mark what the model lists, and what it makes in float32 whatever its dtype, such as rotary frequencies."""
    fixed = _fixed_in_float32(net)
    strict = list(getattr(net, "_keep_in_fp32_modules_strict", None) or ())
    listed = {torch.bfloat16: strict, torch.float16: [*strict, *(getattr(net, "_keep_in_fp32_modules", None) or ())]}
    for name, _ in chain(net.named_parameters(), net.named_buffers(remove_duplicate=False)):
        layer, _, attribute = name.rpartition(".")
        for half, patterns in listed.items():
            if name in fixed or any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns):
                keep_in_float32(net.get_submodule(layer), attribute, half)


def sparing_float32(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """A conversion for ``module._apply`` that only moves the marked tensors, where it would round them."""
    marked = {
        (id(tensor), half)
        for layer in module.modules()
        for name, tensor in chain(layer.named_parameters(recurse=False), layer.named_buffers(recurse=False))
        for half in HALF
        if tensor.dtype == torch.float32 and stays_in_float32(layer, name, half)
    }

    def spare(tensor: Tensor) -> Tensor:
        converted = convert(tensor)
        return tensor.to(converted.device) if (id(tensor), converted.dtype) in marked else converted

    return spare


def _fixed_in_float32(net: Any) -> set[str]:
    with suppress(Exception), torch.device("meta"):  # a model that needs further arguments or real values
        config = copy.deepcopy(net.config)
        for part in (config, *(getattr(config, key) for key in config.sub_configs)):
            if part is not None:
                part.dtype = torch.bfloat16
        twin = type(net)._from_config(config, dtype=torch.bfloat16)
        tensors = chain(twin.named_parameters(), twin.named_buffers(remove_duplicate=False))
        return {name for name, tensor in tensors if tensor.dtype == torch.float32}
    return {name for name, _ in net.named_buffers(remove_duplicate=False) if name.endswith("inv_freq")}
