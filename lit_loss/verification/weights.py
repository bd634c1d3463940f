"""Reading a module's weights whole, whichever engine holds them, and writing them into another module."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

Weights = dict[str, Tensor]

_WRAPPERS = re.compile(r"(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)\.")


def read_weights(strategy: Any) -> Weights:
    """A copy on the host of the parameters and buffers. Every rank must call this."""
    weights = {}
    with _unflattened(strategy.model):
        for name, tensor in _named_tensors(strategy.lightning_module):
            with _gathered(tensor):
                whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
                weights[name] = whole.detach().to("cpu", copy=True)
    return weights


def trainable_names(strategy: Any) -> list[str]:
    with _unflattened(strategy.model):
        named = strategy.lightning_module.named_parameters()
        return [_WRAPPERS.sub("", name) for name, parameter in named if parameter.requires_grad]


@torch.no_grad()
def write_weights(module: nn.Module, weights: Weights) -> None:
    """For a module in a single process. Buffers that are caches may be missing, or have another shape."""
    for name, tensor in _named_tensors(module):
        if name in weights and weights[name].shape == tensor.shape:
            (tensor.to_local() if isinstance(tensor, DTensor) else tensor).copy_(weights[name])
        elif isinstance(tensor, nn.Parameter):
            found = f"has shape {tuple(weights[name].shape)}" if name in weights else "is missing"
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)} on one device, but {found} in the layout, so their updates "
                "cannot be compared. Build the same parameters on any number of devices."
            )


def take_gradients(module: nn.Module, trained: list[Tensor]) -> Weights:
    """Copy the gradients to the host, and clear them. A parameter that is not in ``trained`` gets zeros."""
    is_trained, gradients = set(map(id, trained)), {}
    for name, parameter in module.named_parameters():
        values = parameter.grad if parameter.grad is not None and id(parameter) in is_trained else 0 * parameter
        whole = values.full_tensor() if isinstance(values, DTensor) else values
        gradients[_WRAPPERS.sub("", name)] = whole.detach().to_dense().cpu()
    module.zero_grad()
    return gradients


def dot(first: Weights, second: Weights) -> float:
    """The inner product, over the tensors that ``first`` names."""
    return sum(torch.vdot(_flat(values), _flat(second[name])).real.item() for name, values in first.items())


def norm(weights: Weights) -> float:
    return dot(weights, weights) ** 0.5


def distance(first: Weights, second: Weights, factor: float = 1.0) -> float:
    """The L2 distance between ``first`` and ``factor`` times ``second``."""
    return sum(norm({name: _flat(values) - factor * _flat(second[name])}) ** 2 for name, values in first.items()) ** 0.5


def _flat(values: Tensor) -> Tensor:
    return values.flatten().to(torch.promote_types(values.dtype, torch.float64))


def _named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        yield _WRAPPERS.sub("", name), tensor


def _gathered(tensor: Tensor) -> AbstractContextManager[Any]:
    if not hasattr(tensor, "ds_id"):
        return nullcontext()
    from deepspeed.runtime.zero import GatheredParameters

    return GatheredParameters(tensor)


def _unflattened(model: nn.Module) -> AbstractContextManager[Any]:
    """Lightning's ``FSDPStrategy`` keeps flat shards in place of the parameters."""
    from torch.distributed.fsdp import FullyShardedDataParallel

    is_flat = any(isinstance(part, FullyShardedDataParallel) for part in model.modules())
    return FullyShardedDataParallel.summon_full_params(model, writeback=False) if is_flat else nullcontext()
