"""Leaving frozen weights out of a checkpoint, and taking them from the source again when it is loaded."""

import hashlib
import zlib
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lit_loss.models.hugging_face.adapters import base_name
from lit_loss.models.hugging_face.loading import Stored
from lit_loss.strategies.weights.left_out import LEFT_OUT_KEY, left_out_of
from lit_loss.strategies.weights.unread import Unread

_PREFIX = "net."
_NUMBERS_AT_ONCE = 1 << 22
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class FrozenWeights:
    """Only a weight that still has the source's values is left out. One that was trained and then frozen is saved."""

    def __init__(self, net: Any, stored: Stored, source_name: str) -> None:
        self.stored, self._source_name = stored, source_name
        self._checksums: dict[tuple[str, torch.dtype, torch.Size], int] = {}  # of the source's values
        self._quantized_layers = {name for name, layer in net.named_modules() if _is_quantized(layer)}
        if not stored.parameters:  # they were read whole, and cannot be read again one by one
            for name, parameter in net.named_parameters():
                if name not in stored.missing and name.rpartition(".")[0] not in self._quantized_layers:
                    self._checksums[name, parameter.dtype, parameter.shape] = int(_checksum(parameter))

    def leave_out(self, module: nn.Module, checkpoint: dict[str, Any], *, save_frozen: bool) -> None:
        """Quantized layers are always left out, since ``load_state_dict`` cannot restore them. All ranks call this."""
        state = checkpoint["state_dict"]
        keys = [key for key in state if self._is_in_quantized_layer(key)]
        if not save_frozen:
            frozen = {n: p for n, p in module.named_parameters(remove_duplicate=False) if not p.requires_grad}
            keys += self._unchanged({key: p for key, p in frozen.items() if key not in keys})
        if keys:
            checkpoint["state_dict"] = state = state.copy()
            for key in keys:
                state.pop(key, None)
            checkpoint[LEFT_OUT_KEY] = {"keys": keys, "source": self._fingerprint}

    def put_back(self, module: nn.Module, checkpoint: dict[str, Any]) -> None:
        """Complete the checkpoint with the module's own weights, so that whatever else it lacks is still an error."""
        if not (keys := left_out_of(checkpoint)):
            return
        if checkpoint[LEFT_OUT_KEY]["source"] != self._fingerprint:
            raise ValueError(
                f"The checkpoint takes its frozen weights from {self._source_name}, which holds other weights than "
                "when it was saved. Set model_name and revision to the model that it was trained from."
            )
        own = module.state_dict(keep_vars=True)
        needed = {key: own[key] for key in keys if key in own and not self._is_in_quantized_layer(key)}
        if changed := sorted(needed.keys() - self._unchanged(needed)):
            raise ValueError(
                f"The checkpoint takes {changed[0]} from {self._source_name}, but this module has changed that weight. "
                "Load the checkpoint into a new module."
            )
        if "state_dict" in checkpoint:  # DeepSpeed's has none
            state = checkpoint["state_dict"] = checkpoint["state_dict"].copy()
            state.update({key: own[key] for key in needed if key not in state})

    def with_own_quantized(self, module: nn.Module, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """The state with the quantized layers as they are. Their ``state_dict`` has keys that they do not load."""
        if not self._quantized_layers:
            return state
        own = (*module.named_parameters(), *module.named_buffers())
        rest = {key: tensor for key, tensor in state.items() if not self._is_in_quantized_layer(key)}
        return rest | {key: tensor for key, tensor in own if self._is_in_quantized_layer(key)}

    @cached_property
    def _fingerprint(self) -> str:
        """Of the tensors as they are stored, so it depends neither on ``dtype`` nor on how files divide them."""
        digest = hashlib.sha256()
        for key, read in sorted((self.stored.tensors or {}).items()):
            digest.update(f"{key} {zlib.crc32(read().reshape(-1).view(torch.uint8).numpy().data)}".encode())
        for path in self.stored.files if self.stored.tensors is None else ():
            with open(path, "rb") as file:
                while block := file.read(_NUMBERS_AT_ONCE):
                    digest.update(block)
        return digest.hexdigest()

    def _is_in_quantized_layer(self, key: str) -> bool:
        layer, found, _ = base_name(key.removeprefix(_PREFIX)).partition(".weight")
        return (layer if found else layer.rpartition(".")[0]) in self._quantized_layers and not key.endswith(".bias")

    def _unchanged(self, parameters: dict[str, Any]) -> list[str]:
        aliases = defaultdict(list)
        for key, parameter in parameters.items():
            if key.startswith(_PREFIX):
                aliases[id(parameter)].append(key)
        return [key for keys in aliases.values() if self._is_unchanged(parameters[keys[0]], keys) for key in keys]

    def _is_unchanged(self, parameter: Any, keys: list[str]) -> bool:
        names, shape = [base_name(key.removeprefix(_PREFIX)) for key in keys], parameter.shape
        shape = torch.Size(getattr(parameter, "ds_shape", shape))
        for name in names:
            read, place = self.stored.parameters.get(name), (name, parameter.dtype, shape)
            if read is not None and isinstance(parameter, Unread):
                return True
            if read is not None and place not in self._checksums:
                self._checksums[place] = int(_checksum(read(), parameter.dtype))
            if place in self._checksums:
                return _whole_checksum(parameter) == self._checksums[place]
        return False


def _is_quantized(layer: nn.Module) -> bool:
    weights = layer.parameters(recurse=False)
    return any(type(w) not in (nn.Parameter, Unread) or w.element_size() == 1 for w in weights) or (
        "qweight" in dict(layer.named_buffers(recurse=False))
    )


def _checksum(values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The sum of the numbers' bit patterns, so that the checksums of shards add up to that of the whole."""
    dtype, total = dtype or values.dtype, torch.zeros((), dtype=torch.int64, device=values.device)
    for part in values.detach().reshape(-1).split(_NUMBERS_AT_ONCE):
        total += part.to(dtype).view(_BITS[dtype.itemsize]).sum(dtype=torch.int64)
    return total


def _whole_checksum(parameter: Any) -> int:
    if isinstance(parameter, DTensor):
        mesh = parameter.device_mesh
        copied = [dim for dim, placement in enumerate(parameter.placements) if placement.is_replicate()]
        total = _checksum(parameter.to_local())
        for dim in sorted(set(range(mesh.ndim)) - set(copied)):
            dist.all_reduce(total, group=mesh.get_group(dim))
    elif hasattr(parameter, "ds_tensor"):
        total = _checksum(parameter.ds_tensor).to(parameter.device)  # ZeRO-3 pads with zeros
        dist.all_reduce(total, group=parameter.ds_process_group)
    else:
        total = _checksum(parameter)
    return int(total)
