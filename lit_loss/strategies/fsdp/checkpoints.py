"""Checkpoints of a sharded module, which load on any number of ranks: one ordinary file, or a folder of shards.

The folder has the layout of Lightning's ``ModelParallelStrategy``. Its code is not used, because that steps an
optimizer without state in order to save or load it, and fails on one that has none, such as SGD.
"""

import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lit_loss.loops.resume.rank_files import read_rank_files, write_rank_files
from lit_loss.parallel.hooks import comes_from
from lit_loss.strategies.fsdp.filling import fill
from lit_loss.strategies.weights.unread import Unread
from lit_loss.window.ranks import Ranks

META_FILE = "meta.pt"  # all but the weights and the optimizers
_OTHERS_KEY = "optimizer_extras"  # in that file: what an optimizer saves beside its parameters' state and groups
_WITHOUT_USERS_CODE = ("lit_loss.", "lightning.", "pytorch_lightning.")

# What the pickled index of the shards is made of, beside dtypes.
_IN_METADATA = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size"},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}


def is_sharded_folder(path: Any) -> bool:
    return (Path(path) / META_FILE).is_file()


def gathered(state: Any) -> Any:
    """On the first rank, the state with whole tensors on the host. All ranks take part, one tensor at a time."""
    wholes: dict[int, Tensor | None] = {}

    def whole(shard: DTensor) -> Tensor | None:
        if id(shard) not in wholes:
            values = shard.full_tensor().detach()
            wholes[id(shard)] = values.to("cpu", copy=True) if dist.get_rank() == 0 else None
        return wholes[id(shard)]

    return apply_to_collection(state, DTensor, whole)


def is_whole_of(values: Any, parameter: Any) -> bool:
    """Whether this is a whole tensor with a sharded parameter's shape."""
    return type(values) in (Tensor, Unread) and isinstance(parameter, DTensor) and values.shape == parameter.shape


def shard_like(values: Any, parameter: Any) -> Any:
    """This rank's shard of a whole tensor that has a sharded parameter's shape. Anything else stays whole."""
    if is_whole_of(values, parameter):
        return fill(torch.empty_like(parameter, dtype=values.dtype, requires_grad=False), values)
    return values.keep() if isinstance(values, Unread) else values


def optimizer_state_like(saved: Mapping[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    """A saved state, with each parameter's tensors sharded as that parameter is."""
    parameters = _by_key(saved, optimizer)
    state = {
        key: {name: shard_like(values, parameters.get(key)) for name, values in entries.items()}
        for key, entries in saved["state"].items()
    }
    return {**saved, "state": state}


def write_folder(checkpoint: dict[str, Any], module: nn.Module, optimizers: Sequence[Optimizer], path: Path) -> None:
    """Each rank writes its own shards."""
    import torch.distributed.checkpoint as dcp

    rest = dict(write_rank_files(checkpoint, path, Ranks(_strategy_of(module))))
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    shards = {"state_dict": rest.pop("state_dict")}
    for index, (saved, optimizer) in enumerate(zip(rest.pop("optimizer_states", []), optimizers, strict=False)):
        named = {key: names[id(parameter)] for key, parameter in _by_key(saved, optimizer).items()}
        shards[f"optimizer_{index}"] = {
            "state": {named[key]: entries for key, entries in saved["state"].items()},
            "param_groups": [g | {"params": [named[key] for key in g["params"]]} for g in saved["param_groups"]],
        }
        if others := {key: value for key, value in saved.items() if key not in ("state", "param_groups")}:
            rest.setdefault(_OTHERS_KEY, {})[index] = others
    dcp.save(shards, checkpoint_id=path)
    rest = gathered(rest)
    if dist.get_rank() == 0:
        torch.save(rest, path / META_FILE)


def read_folder(path: Path, module: nn.Module | None, *, with_optimizers: bool, weights_only: bool | None) -> dict:
    """An ordinary checkpoint. Its tensors are this rank's shards for ``module`` or, without one, whole."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint._nested_dict import unflatten_state_dict

    own = {} if module is None else dict(module.named_parameters()) | module.state_dict()
    metadata = dcp.FileSystemReader(path).read_metadata()
    # Reading into the module's own shards spares a second copy of them. But a user's hook may want to keep some.
    may_overwrite = comes_from(getattr(module, "on_load_checkpoint", None), _WITHOUT_USERS_CODE)
    flat = {}
    for key, entry in metadata.state_dict_metadata.items():
        section, *place = metadata.planner_data[key]
        if section == "state_dict":
            flat[key] = _tensor_for(entry, own.get(place[0]), may_overwrite=may_overwrite)
        elif with_optimizers:
            flat[key] = _tensor_for(entry, own.get(place[1]), may_overwrite=False)
    dcp.load(flat, checkpoint_id=path, no_dist=module is None)
    sections = unflatten_state_dict(flat, metadata.planner_data)
    checkpoint = torch.load(path / META_FILE, map_location="cpu", weights_only=weights_only)
    if module is not None and with_optimizers:
        strategy = _strategy_of(module)
        read_rank_files(
            checkpoint, path, Ranks(strategy), weights_only=weights_only, saves_shards=strategy._saves_shards
        )
    checkpoint["state_dict"] = sections.pop("state_dict")
    others = checkpoint.pop(_OTHERS_KEY, {})
    if sections:
        states = (sections[f"optimizer_{i}"] | others.get(i, {}) for i in range(len(sections)))
        checkpoint["optimizer_states"] = [{"state": {}} | state for state in states]
    return checkpoint


def check_metadata(path: Path) -> None:
    """Raise an UnpicklingError if the index of the shards, which torch unpickles freely, holds anything else."""
    with (path / ".metadata").open("rb") as file:
        _MetadataUnpickler(file).load()


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in _IN_METADATA.get(module, ()) or (module == "torch" and type(vars(torch).get(name)) is torch.dtype):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"GLOBAL {module}.{name} is no part of an index of shards")


def _strategy_of(module: Any) -> Any:
    return module.trainer.strategy


def _tensor_for(entry: Any, parameter: Any, *, may_overwrite: bool) -> Tensor | None:
    if not hasattr(entry, "size"):
        return None
    if isinstance(parameter, DTensor) and parameter.shape == entry.size:
        if may_overwrite:
            return parameter
        return torch.empty_like(parameter, dtype=entry.properties.dtype, requires_grad=False)
    return torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")


def _by_key(saved: Mapping[str, Any], optimizer: Optimizer) -> dict[Any, Tensor]:
    """An optimizer matches saved keys to its parameters by their order."""
    keys = (key for group in saved["param_groups"] for key in group["params"])
    return dict(zip(keys, (p for group in optimizer.param_groups for p in group["params"]), strict=False))
