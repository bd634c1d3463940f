"""Laying a module out over a device mesh with FSDP2 and DTensor, and calling it there."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method
from torch.distributed.tensor import DTensor
from torch.utils.module_tracker import ModuleTracker

from lit_loss.parallel.hooks import drop_hooks
from lit_loss.patches import Patches, require
from lit_loss.strategies.fsdp.precision import shard
from lit_loss.strategies.fsdp.tensor_parallel import Ties, is_split_by, ranks_of, split, ties_of
from lit_loss.strategies.fsdp.unused import reduce_unused_parameters
from lit_loss.window.objective import head_to_gather, methods_that_run_network

T = TypeVar("T")

_ENTRY = "_call_gathered"


@cache  # each mesh opens connections, which are never closed
def mesh_of(world: Any, device_type: str, **sizes: int) -> DeviceMesh:
    """A mesh over the ``world`` process group, with these dimensions."""
    return init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def is_laid_out(module: nn.Module) -> bool:
    return _ENTRY in vars(module)


def lay_out(module: nn.Module, mesh: DeviceMesh, device: torch.device, ties: Ties, precision: str) -> None:
    """Do what ``configure_model`` has not: split the layers for tensor parallelism, then shard all over the data."""
    data, tensor = mesh["data_parallel"], mesh["tensor_parallel"]
    for values in itertools.chain(module.parameters(), module.buffers()):
        if not isinstance(values, DTensor) and not values.is_meta:  # as DDP does, for runs without a seed
            _broadcast(values, device, None)
    if tensor.size() > 1:
        split(module, tensor, ties + ties_of(module))
    for unit in [*([] if _units(module) else _blocks(module)), module]:
        if not isinstance(unit, FSDPModule):  # the root takes every parameter that is left, so that all are reduced
            shard(unit, data, precision)
    reduce_unused_parameters(module)
    _check_reduced_over(data, module)
    for unit in _units(module):
        require(unit, "_get_fsdp_state")
        setattr(unit, _ENTRY, lambda call: call())
        register_fsdp_forward_method(unit, _ENTRY)
    for name in methods_that_run_network(module):
        setattr(module, name, partial(call_gathered, module, getattr(module, name)))


def align_replicas(module: nn.Module, tensor: DeviceMesh, device: torch.device) -> None:
    """What tensor parallelism does not split must start out the same on its ranks, or they never agree."""
    for parameter in module.parameters() if tensor.size() > 1 else ():
        if isinstance(parameter, DTensor) and not is_split_by(parameter, tensor):
            _broadcast(parameter.to_local(), device, tensor.get_group())


def call_gathered(module: nn.Module, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """As :func:`step_gathered`, and then free the gathered weights, since no backward pass may follow to do so."""
    result = step_gathered(module, function, *args, **kwargs)
    # Activation checkpointing repeats the call inside a backward pass, which needs the weights and frees them itself.
    if vars(module)[_ENTRY] is not None and not ModuleTracker().is_bw:
        cast(FSDPModule, module).reshard()
    return result


def step_gathered(module: nn.Module, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call ``function`` as if it were the module's ``forward``, which is where FSDP gathers weights.

    Any FSDP unit that contains the output head is gathered too, since the loss calls the head after that unit returns.
    """
    call = partial(function, *args, **kwargs)
    if vars(module)[_ENTRY] is None:  # we are inside already
        return call()
    head = head_to_gather(module)
    units = [unit for unit in _units(module) if unit is module or (unit is not head and head in unit.modules())]
    with Patches() as patches:
        for unit in reversed(units):
            call = partial(getattr(unit, _ENTRY), call)
            # A nested `self(...)` would end the unit's pass early.
            drop_hooks(unit, patches, lambda hook, unit=unit: getattr(hook, "__self__", None) is unit._get_fsdp_state())  # type: ignore[misc]
        patches.set(module, _ENTRY, None)
        return call()


def _units(module: nn.Module) -> list[Any]:
    return [child for child in module.modules() if isinstance(child, FSDPModule)]


def _blocks(module: nn.Module) -> list[nn.Module]:
    """The layers of each outermost stack, unless they share a parameter with anything else."""

    def uses(owner: nn.Module) -> Counter[int]:
        return Counter(id(parameter) for _, parameter in owner.named_parameters(remove_duplicate=False))

    def stacked(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            is_layer = type(child).forward is not nn.Module.forward and any(True for _ in child.children())
            yield from [child] if isinstance(parent, nn.ModuleList) and is_layer else stacked(child)

    everywhere = uses(module)
    return [
        block for block in stacked(module) if uses(block) and all(everywhere[p] == n for p, n in uses(block).items())
    ]


def _check_reduced_over(data: DeviceMesh, module: nn.Module) -> None:
    for name, parameter in module.named_parameters():
        is_reduced = isinstance(parameter, DTensor) and ranks_of(data) <= ranks_of(parameter.device_mesh)
        if parameter.requires_grad and not is_reduced:
            raise ValueError(
                f"{name} is not sharded over all the data-parallel ranks, so its gradient would miss their rows. "
                'Call `fully_shard` with mesh=self.device_mesh["data_parallel"], and ignore only frozen parameters.'
            )


@torch.no_grad()
def _broadcast(values: Tensor, device: torch.device, group: Any) -> None:
    """Copy from the group's first rank, one tensor at a time, since the whole module may not fit on a device."""
    if values.numel():
        on_device = values.detach().to(device).contiguous()
        dist.broadcast(on_device, group=group, group_src=0)
        values.copy_(on_device)
