"""Splitting a module's layers over the tensor-parallel ranks, with its tied parameters still tied."""

from collections import defaultdict

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module

Ties = list[list[tuple[str, nn.Module, str]]]  # for each parameter, every name, owner and attribute that it has


def ties_of(module: nn.Module) -> Ties:
    places = defaultdict(list)
    for name, parameter in module.named_parameters(remove_duplicate=False):
        owner, _, attribute = name.rpartition(".")
        places[id(parameter)].append((name, module.get_submodule(owner), attribute))
    return [tied for tied in places.values() if len(tied) > 1]


def split(module: nn.Module, tensor: DeviceMesh, ties: Ties) -> None:
    """Follow the module's ``tensor_parallel_plan``, unless ``configure_model`` has split it already."""
    is_sharded = any(isinstance(child, FSDPModule) for child in module.modules())
    if not _is_any_split(module, tensor):
        plan_for = getattr(module, "tensor_parallel_plan", None)
        if plan_for is None or is_sharded:
            raise ValueError(
                f"tensor_parallel_size is {tensor.size()}, but {type(module).__name__} is not split. Define "
                "`tensor_parallel_plan`, or call `parallelize_module` in `configure_model`, before any `fully_shard`."
            )
        plan = plan_for(tensor.size())
        frozen = [name for name, p in module.named_parameters(remove_duplicate=False) if not p.requires_grad]
        parallelize_module(module, tensor, plan)
        if not _is_any_split(module, tensor):
            raise ValueError(f"`tensor_parallel_plan` splits no layer. Its keys, {list(plan)}, must name submodules.")
        for name in frozen:
            module.get_parameter(name).requires_grad_(False)
    _tie_again(ties, tensor, is_sharded=is_sharded)


def is_split_by(parameter: Tensor, tensor: DeviceMesh) -> bool:
    return isinstance(parameter, DTensor) and ranks_of(tensor) <= ranks_of(parameter.device_mesh)


def ranks_of(mesh: DeviceMesh) -> set[int]:
    return set(mesh.mesh.flatten().tolist())


def _is_any_split(module: nn.Module, tensor: DeviceMesh) -> bool:
    return any(is_split_by(parameter, tensor) for parameter in module.parameters())


def _tie_again(ties: Ties, tensor: DeviceMesh, *, is_sharded: bool) -> None:
    """``parallelize_module`` gives each layer a new parameter."""
    for (first, first_owner, first_attribute), *others in ties:
        shared = getattr(first_owner, first_attribute)
        for name, owner, attribute in others:
            own = getattr(owner, attribute)
            if own is shared or not (is_split_by(own, tensor) or is_split_by(shared, tensor)):
                continue
            if is_sharded:
                raise ValueError(f"`parallelize_module` has untied {first} and {name}. Tie them before `fully_shard`.")
            if getattr(shared, "placements", None) != getattr(own, "placements", None):
                raise ValueError(
                    f"{first} and {name} are tied, but are split differently. Give an embedding "
                    "RowwiseParallel(input_layouts=Replicate()), and the head ColwiseParallel."
                )
            setattr(owner, attribute, shared)
